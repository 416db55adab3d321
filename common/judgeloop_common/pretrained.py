"""Loading Hugging Face models, with errors that name the model. Needs the `train` extra, but no pydantic."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from judgeloop_common.cpu_linear import speed_up_on_cpu
from judgeloop_common.errors import InputError, summarize

log = logging.getLogger(__name__)

transformers.utils.logging.disable_progress_bar()


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn the libraries' many ways of not finding or not knowing a model into one message."""
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise InputError(f"Cannot load the model {name}: there is no such folder.")
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load the model {name}: {summarize(error)} "
            "Give a folder or a Hugging Face Hub id, and set HF_TOKEN if the model is private."
        ) from None


def pick_device(name: str) -> torch.device:
    if name == "auto":
        has_gpu = Path("/dev/nvidiactl").exists() and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
        if has_gpu and not torch.cuda.is_available():
            log.warning("Using the CPU: torch %s cannot use this machine's GPU.", torch.__version__)
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"Cannot use the device `{name}`: {summarize(error)}") from None


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]


def load_causal_lm(name: str, *, dtype: str, device: str, trust_remote_code: bool) -> Any:
    """The model with frozen weights, in evaluation mode."""
    place = pick_device(device)
    with loading(name):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=pick_dtype(dtype, place), device_map=place, trust_remote_code=trust_remote_code
        )
    speed_up_on_cpu(model.eval().requires_grad_(False))
    return model


def context_length(config: Any) -> int:
    """The most tokens that the model takes. One without positions has no limit of its own."""
    return int(getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31 - 1)


def sharing_obstacle(model: Any) -> str | None:
    """Why a group's samples cannot share their prompt's keys and values in this model, if they cannot.

    Sharing replaces the attention function, so it is exact only where that function is plain causal
    attention and nothing else mixes tokens.
    """
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention"}
    if kinds:
        return f"it has {' and '.join(sorted(kinds))} layers"
    if getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None):
        return "its attention has a window"
    if getattr(config, "attn_logit_softcapping", None) or getattr(config, "alibi", None):
        return "it alters its attention scores"
    if getattr(model, "_is_stateful", False):
        return "it has recurrent layers"
    if not (model._supports_attention_backend and model._supports_sdpa):
        return "its attention function cannot be replaced"
    return None


def linear_layers(model: Any) -> dict[str, Any]:
    """Those that can take an adapter, which the output layer cannot, by their full names."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not model.get_output_embeddings()
    }


def lora_layers(model: Any, target_modules: list[str] | None) -> dict[str, Any]:
    """The layers that a new adapter covers."""
    layers, kind = linear_layers(model), "linear"
    if any(parameter.ndim == 3 and ".experts." in name for name, parameter in model.named_parameters()):
        # PEFT takes the name of a dense MLP's layer to mean the fused experts too, which no engine serves.
        layers = {name: layer for name, layer in layers.items() if "attn." in name or "attention." in name}
        kind = "attention"
    short_names = {name: name.rpartition(".")[2] for name in layers}
    if unknown := set(target_modules or ()) - set(short_names.values()):
        raise InputError(
            f"model.lora.target_modules: the model has no {kind} layer `{min(unknown)}`. "
            f"An adapter can go on: {', '.join(sorted(set(short_names.values())))}."
        )
    return {name: layers[name] for name, short in short_names.items() if short in (target_modules or [short])}
