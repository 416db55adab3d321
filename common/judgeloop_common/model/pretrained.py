"""Loads Hugging Face models, with errors that name the model. It needs the `train` extra, but no pydantic."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D
from transformers.utils.quantization_config import Mxfp4Config

from judgeloop_common.errors import InputError, require_extra, summarize
from judgeloop_common.model.config import VISION_PROCESSORS, loading, size_in
from judgeloop_common.model.cpu_linear import speed_up_on_cpu
from judgeloop_common.model.experts import EXPERTS
from judgeloop_common.model.recurrence import RECURRENT_ARCHITECTURES

log = logging.getLogger(__name__)

transformers.utils.logging.disable_progress_bar()
# As PEFT imports it, it warns that it lacks an optional kernel, and advises trusting remote code.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)

_TEXT_OF_VISION_MODELS = {"mistral3"}
"""These train on text alone, and transformers has no causal class for them."""
_MAMBA_ARCHITECTURES = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}
"""Their fused kernel reads the weight of `out_proj` itself, so PEFT refuses an adapter there."""
WINDOWED_ARCHITECTURES = {
    *("cohere2", "exaone4", "gemma2", "gemma3_text", "gemma4_text", "gpt_oss", "ministral", "ministral3"),
    *("mistral", "mixtral", "olmo3", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3", "starcoder2"),
}
"""The text decoders that tell their attention function of a window, capped scores and sinks. Others may have
them only in a mask or in their own function, where sharing a prompt would lose them."""


def pick_device(name: str) -> torch.device:
    """Return the device that `model.device` names. `auto` is CUDA if torch can use it, and else the CPU."""
    if name == "auto":
        has_gpu = Path("/dev/nvidiactl").exists() and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
        if has_gpu and not torch.cuda.is_available():
            log.warning("Using the CPU: torch %s cannot use this machine's GPU.", torch.__version__)
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device  # with this rank's index, which other threads do not know
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"Cannot use the device `{name}`: {summarize(error)}") from None


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """Return the dtype that `model.dtype` names. `auto` is bfloat16 on CUDA, and float32 elsewhere."""
    if name == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]


def model_class(config: Any) -> Any:
    """Return the Auto class that builds all of the model, with the names that its checkpoint and vLLM use."""
    if config.model_type in {*VISION_PROCESSORS, *_TEXT_OF_VISION_MODELS}:
        return transformers.AutoModelForImageTextToText
    writes_text = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "auto_map")
    if hasattr(config, "vision_config") and not writes_text:
        raise InputError(
            f"{config.name_or_path} is a vision model of the architecture {config.model_type}, which is not "
            f"supported. These are: {', '.join(VISION_PROCESSORS)}."
        )
    return transformers.AutoModelForCausalLM


def load_causal_lm(
    name: str, *, dtype: str, device: str, trust_remote_code: bool, quantization: str | None = None
) -> Any:
    """Load a text or vision model with frozen weights, in evaluation mode.

    `quantization` applies to the text decoder's linear layers. Embeddings, the output layer, the image
    encoder and fused experts stay in `dtype`. A checkpoint that is already quantised is loaded as it is,
    except that MXFP4 is unpacked.
    """
    torch_device = pick_device(device)
    options: dict[str, Any] = {
        "dtype": pick_dtype(dtype, torch_device),
        "trust_remote_code": trust_remote_code,
    }
    with loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    stored = stored_quantization(config)
    if quantization and stored not in (None, quantization):
        raise InputError(f"model.quantization: {name} is already quantised, as {stored}. Remove the key.")
    if "nf4" in (quantization, stored):
        require_extra("quantize", "bitsandbytes", f"Holding {name} in 4 bits")
    if stored == "mxfp4":  # its kernels have no backward pass
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    try:
        with loading(name):
            if quantization and not stored:
                options["quantization_config"] = _nf4_config(config, **options)
            # Kernels from the Hub would replace whole layers, with ones that are chosen for inference.
            model = model_class(config).from_pretrained(
                name, device_map=torch_device, use_kernels=False, **options
            )
    except ImportError as error:
        raise InputError(f"The model {name} needs a package that is missing: {summarize(error)}") from None
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            # bitsandbytes would repack the weight for a kernel that has no backward pass, without a word.
            layer.support_avx512bf16_for_cpu = False
    speed_up_on_cpu(model.eval().requires_grad_(False))
    return model


def stored_quantization(config: Any) -> str | None:
    """Return how a checkpoint or a loaded model is quantised, such as `nf4`, `awq` or `fp8`, or None."""
    stored = config.to_dict().get("quantization_config")
    if not stored:
        return None
    if stored.get("load_in_4bit"):
        return str(stored.get("bnb_4bit_quant_type", "fp4"))
    method = stored.get("quant_method", "bitsandbytes")
    return str(getattr(method, "value", method))


def _nf4_config(config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """Return the settings with which bitsandbytes quantises only the text decoder's linear layers."""
    with torch.device("meta"):
        model = model_class(config).from_config(config, trust_remote_code=trust_remote_code)
    others = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=sorted(others - linear_layers(model).keys()),
    )


def language_model(model: Any) -> Any:
    """Return the text decoder: embeddings, layers and final norm, without output layer or image encoder."""
    return without_head(model) if model.config.get_text_config() is model.config else model.get_decoder()


def without_head(model: Any) -> Any:
    """Return all of the model but its output layer. Llama 4 gives a wrong name for that part."""
    return model.model if model.base_model is model else model.base_model


def use_attention(model: Any, name: str) -> None:
    """Set the text decoder's attention function. An image encoder keeps its own."""
    language_model(model).set_attn_implementation(name)


def why_prompts_cannot_be_shared(model: Any) -> str | None:
    """Return why a group's samples cannot share the work on their prompt, or None if they can.

    Sharing replaces each function that mixes tokens, so it is exact only where all of those are known.
    """
    config, parts = model.config.get_text_config(), (model, language_model(model))
    tells_of_windows = config.model_type in WINDOWED_ARCHITECTURES
    is_recurrent = config.model_type in RECURRENT_ARCHITECTURES
    known = {"full_attention"}
    known |= {"sliding_attention"} if tells_of_windows else set()
    known |= {"conv", "linear_attention"} if is_recurrent else set()
    if kinds := set(getattr(config, "layer_types", None) or ()) - known:
        return f"it has {' and '.join(sorted(kinds))} layers"
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        return "its attention is not causal"
    if tells_of_windows or is_recurrent:
        return None
    if size_in(config, "sliding_window") or size_in(config, "attention_chunk_size"):
        return "its attention has a window"
    if getattr(config, "attn_logit_softcapping", None) or getattr(config, "alibi", None):
        return "it alters its attention scores"
    if any(getattr(part, "_is_stateful", False) for part in parts):
        return "it has recurrent layers"
    if not all(part._supports_attention_backend and part._supports_sdpa for part in parts):
        return "its attention function cannot be replaced"
    return None


def linear_layers(model: Any) -> dict[str, Any]:
    """Return the layers that can take an adapter, by full name. They are the text decoder's linear layers."""
    own = set(language_model(model).modules()) - {model.get_output_embeddings()}
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module in own
    }


def lora_layers(model: Any, target_modules: list[str] | None) -> dict[str, Any]:
    """Return the linear layers that a new adapter covers, by full name. By default it covers all."""
    layers, kind = linear_layers(model), "linear"
    if any(parameter.ndim == 3 and ".experts." in name for name, parameter in model.named_parameters()):
        # PEFT takes the name of a dense MLP's layer to mean the fused experts too, at another rank.
        layers = {name: layer for name, layer in layers.items() if _is_in_attention(model, name)}
        kind = "attention"
    elif model.config.model_type in _MAMBA_ARCHITECTURES:
        layers = {name: layer for name, layer in layers.items() if not name.endswith(".out_proj")}
    short_names = {name: name.rpartition(".")[2] for name in layers}
    if unknown := set(target_modules or ()) - {*short_names.values(), EXPERTS}:
        raise InputError(
            f"model.lora.target_modules: the model has no {kind} layer `{min(unknown)}`. "
            f"An adapter can go on: {', '.join(sorted(set(short_names.values())))}."
        )
    if not target_modules:
        return layers
    return {name: layer for name, layer in layers.items() if short_names[name] in target_modules}


def _is_in_attention(model: Any, layer: str) -> bool:
    owner = model.get_submodule(layer.rpartition(".")[0])
    return "attn." in layer or "attention." in layer or type(owner).__name__.endswith("Attention")


def lora_targets(model: Any, layers: Iterable[str]) -> list[str] | str:
    """Return `layers` as PEFT's `target_modules`.

    These are short names, or for a vision model a pattern, since its image encoder has those names too.
    """
    short_names = sorted({name.rpartition(".")[2] for name in layers})
    if model.config.get_text_config() is model.config or not short_names:
        return short_names
    decoder = next(name for name, module in model.named_modules() if module is language_model(model))
    return rf"{re.escape(decoder)}\..*\.({'|'.join(short_names)})"


def layer_shape(layer: Any) -> tuple[int, int]:
    """Return a linear layer's numbers of inputs and outputs. A quantised weight's own shape says neither."""
    return (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)


def language_parameters(model: Any) -> "set[torch.nn.Parameter]":
    """Return the weights of the text decoder and the output layer, which leaves out any image encoder."""
    return {*language_model(model).parameters(), *model.get_output_embeddings().parameters()}
