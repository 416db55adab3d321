"""The model against the recipe and the engine. It is built without weights, on the meta device."""

import asyncio
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from judgeloop.preflight.memory import Shape
from judgeloop.preflight.report import Report
from judgeloop_client.replicas import ReplicaSet
from judgeloop_client.rollout_rpc import RolloutRpc
from judgeloop_common.errors import InputError, UnavailableError
from judgeloop_common.peft_files import require_plain_lora
from judgeloop_common.pretrained import loading, lora_layers, sharing_obstacle
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.backends import OpenAIBackend
from judgeloop_common.rpc import STARTING
from judgeloop_trainer.data import Dataset
from judgeloop_trainer.research.adapters import read_adapter

_VLLM_MAX_RANK = 512


def measure(recipe: Recipe, config: Any, report: Report) -> Shape:
    settings = recipe.model
    try:  # only its spelling: a check may run where there is no GPU, and must take no memory on one
        torch.device(settings.device.replace("auto", "cpu"))
    except RuntimeError:
        raise InputError(f"model.device: `{settings.device}` is no device. Give auto, cpu or cuda.") from None
    folder = Path(settings.name)
    if folder.is_absolute() and not any(file.suffix in (".safetensors", ".bin") for file in folder.iterdir()):
        raise InputError(f"The model {folder} has a config but no weights. Download or copy it again.")
    with loading(settings.name), torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, trust_remote_code=settings.trust_remote_code
        )
    if settings.adapter:
        adapter = read_adapter(settings.adapter)
        require_plain_lora(adapter.config_json)
        rank, trained = adapter.rank, adapter.count_parameters()
    else:
        rank = settings.lora.rank
        layers = lora_layers(model, settings.lora.target_modules)
        trained = rank * sum(sum(layer.weight.shape) for layer in layers.values())
    _require_rank(recipe, rank)
    shape = Shape(config.get_text_config(), model.num_parameters(), trained)
    counts = f"{shape.parameters / 1e6:,.1f} M parameters; LoRA of rank {rank} trains {trained / 1e6:,.2f} M"
    report.add("Model", f"{settings.name}: {counts}")
    if obstacle := sharing_obstacle(model):
        report.warnings.append(
            f"A group cannot share its prompt in this model, so it trains slower: {obstacle}."
        )
    return shape


def require_judge_models(recipe: Recipe) -> None:
    """Their call is deferred, but a misspelt name need not be."""
    for backend in () if recipe.judge_addresses else recipe.judge.backends:
        if not isinstance(backend, OpenAIBackend):
            with loading(backend.model):
                transformers.PreTrainedConfig.get_config_dict(backend.model)


def _require_rank(recipe: Recipe, rank: int) -> None:
    limit = _vllm_flag(recipe, "max-lora-rank") or _VLLM_MAX_RANK
    if recipe.rollout.engine == "vllm" and rank > limit:
        raise InputError(
            f"The adapter has rank {rank}, and vLLM will serve {limit} at most (--max-lora-rank)."
        )


def _vllm_flag(recipe: Recipe, name: str) -> int | None:
    values = re.findall(rf"--{name}[ =](\d+)\b", " ".join(recipe.rollout.vllm.args).replace("_", "-"))
    return int(values[-1]) if values else None


def require_context(recipe: Recipe, model_context: int, datasets: Sequence[Dataset]) -> None:
    """An answer that the context cuts short would be judged as the policy's own failure."""
    context, answer = _served_context(recipe, model_context), recipe.rollout.max_new_tokens
    for name, environment in recipe.environments.items():
        if min(environment.max_tokens, model_context) > context:
            raise InputError(
                f"The engine's context holds {context:,} tokens. Lower environments.{name}.max_tokens."
            )
    for dataset in datasets:
        longest = dataset[int(dataset.prompt_lengths.argmax())]
        if len(longest.prompt_ids) + answer > context:
            raise InputError(
                f"{longest.origin} has {len(longest.prompt_ids):,} tokens and an answer may have {answer:,}, "
                f"but the context holds {context:,}. Lower data.max_prompt_tokens or rollout.max_new_tokens."
            )


def _served_context(recipe: Recipe, model_context: int) -> int:
    rollout = recipe.rollout
    if rollout.url:
        return asyncio.run(_ask_rollout(recipe.rollout_addresses)) or model_context
    if rollout.engine != "vllm" or rollout.vllm.url:
        return model_context
    served = _vllm_flag(recipe, "max-model-len") or rollout.vllm.max_model_len
    if served is None and recipe.data.max_prompt_tokens + rollout.max_new_tokens > model_context:
        raise InputError(
            f"data.max_prompt_tokens plus rollout.max_new_tokens is more than the model's context of "
            f"{model_context:,}, so vLLM would not start. Lower one of them."
        )
    return served or model_context


async def _ask_rollout(addresses: list[str]) -> int | None:
    rollout = ReplicaSet("rollout", addresses, RolloutRpc, RolloutRpc.get_engine)
    try:
        await rollout.look()
        if not rollout.up:
            raise rollout.why_none("No rollout service answers.")
        return min(replica.info.context_length for replica in rollout.up if replica.info)
    except UnavailableError as error:
        if str(error).endswith(STARTING):
            return None
        raise
    finally:
        await rollout.close()
