"""`judgeloop merge`: a base model and an adapter as one plain Hugging Face model."""

import shutil
import warnings
from pathlib import Path
from typing import Any

import peft
import safetensors
import torch
import transformers

from judgeloop_common.errors import InputError, summarize
from judgeloop_common.pretrained import loading
from judgeloop_common.recipe.model import ModelConfig
from judgeloop_trainer.research.adapters import SavedAdapter
from judgeloop_trainer.research.runs import run_model
from judgeloop_trainer.research.staging import staging
from judgeloop_trainer.tokenizer import PolicyTokenizer


def base_model(adapter: SavedAdapter, name: str | None, trust_remote_code: bool) -> ModelConfig:
    """The model that the adapter belongs on, with the tokenizer that it was trained with."""
    settings = run_model(adapter.run).model_dump() if adapter.run else {"name": adapter.base}
    settings["name"] = name or settings["name"]
    if not settings["name"]:
        raise InputError(f"{adapter.folder} does not name its base model. Give it with --base.")
    if not name and Path(settings["name"]).is_absolute() and not Path(settings["name"]).is_dir():
        raise InputError(f"The base model is no longer in {settings['name']}. Say where it is with --base.")
    if (adapter.folder / "tokenizer_config.json").is_file():
        settings |= {"tokenizer": str(adapter.folder), "chat_template": None}
    return ModelConfig.model_validate(settings | ({"trust_remote_code": True} if trust_remote_code else {}))


def merge(adapter: SavedAdapter, base: ModelConfig, out: Path, dtype: str) -> None:
    """Runs on the CPU. A `dtype` of auto keeps the base model's own."""
    with staging(out) as folder:
        tokenizer = PolicyTokenizer(base)
        with loading(base.name):
            model: Any = transformers.AutoModelForCausalLM.from_pretrained(
                base.name, dtype=dtype, trust_remote_code=base.trust_remote_code
            )
        try:
            merged = _adapted(model, adapter, base.name).merge_and_unload(safe_merge=True)
        except ValueError as error:
            raise InputError(f"Cannot merge {adapter.folder}: {summarize(error)}") from None
        try:
            _save(merged, tokenizer, folder / out.name)
        except safetensors.SafetensorError as error:
            raise InputError(f"Cannot write {out}: {summarize(error)}") from None


def _save(model: Any, tokenizer: PolicyTokenizer, folder: Path) -> None:
    # transformers loads generation settings that it refuses to save, such as a temperature without do_sample.
    generation, model.generation_config = model.generation_config, transformers.GenerationConfig()
    model.save_pretrained(folder)
    generation.eos_token_id = tokenizer.stop_token_ids  # it must stop where its training samples stopped
    generation.to_json_file(folder / "generation_config.json")
    tokenizer.save(folder)
    for weights in folder.glob("*.safetensors"):  # safetensors writes them for their owner alone
        shutil.copymode(folder / "config.json", weights)


def _adapted(model: Any, adapter: SavedAdapter, name: str) -> Any:
    """PEFT skips weights whose names do not match, and the merge would then be the base model."""
    try:
        with warnings.catch_warnings(action="ignore"):
            adapted = peft.get_peft_model(model, peft.LoraConfig.from_pretrained(str(adapter.folder)))
            loaded = adapted.load_adapter(str(adapter.folder), "default", torch_device="cpu")
    except (RuntimeError, safetensors.SafetensorError) as error:
        detail = " ".join(str(error).split())[:300]
        raise InputError(f"The adapter in {adapter.folder} cannot be put on {name}: {detail}") from None
    if strays := [*loaded.unexpected_keys, *loaded.missing_keys]:
        raise InputError(f"The adapter in {adapter.folder} does not fit {name}, starting at {strays[0]}.")
    _untie_if_adapted(model)
    return adapted


def _untie_if_adapted(model: Any) -> None:
    """Merging into one use of a tied matrix would change the other use too."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, head = (getattr(layer, "base_layer", layer) for layer in layers)
    if head.weight is embedding.weight and (embedding, head) != layers:
        head.weight = torch.nn.Parameter(embedding.weight.clone())
        model.config.tie_word_embeddings = False
