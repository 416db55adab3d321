"""Checks the policy's model against the recipe, and that the rollout engine can serve it.

The model is built without weights, on the meta device.
"""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from judgeloop.check.families import require_trainable
from judgeloop.check.memory import ModelShape
from judgeloop.check.report import Report
from judgeloop_client.replicas import ReplicaSet
from judgeloop_client.rollout_rpc import RolloutRpc
from judgeloop_common.errors import InputError, StillStartingError
from judgeloop_common.model.config import layer_configs, loading, size_in
from judgeloop_common.model.experts import adapter_shapes, fused_experts, targeted_experts
from judgeloop_common.model.peft_files import require_plain_lora
from judgeloop_common.model.pretrained import (
    language_parameters,
    layer_shape,
    linear_layers,
    lora_layers,
    model_class,
    stored_quantization,
    why_prompts_cannot_be_shared,
)
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.backends import OpenAIBackend
from judgeloop_common.recipe.model import ModelConfig
from judgeloop_store.data import Dataset
from judgeloop_store.run.saved import read_adapter

_VLLM_MAX_RANK = 512

# Measured on SmolLM2-135M. docs/scale.md has the method.
_GAP_FLOAT32, _GAP_16_BITS, _GAP_UNQUANTISED = "under 0.0001", "about 0.04", "about 0.5"


def measure(recipe: Recipe, config: Any, report: Report) -> ModelShape:
    """Count the model's parameters and report them. Raises if it cannot be trained or served."""
    model = _build(recipe.model, config)
    require_trainable(recipe, config)
    rank, trained = _trained(recipe.model, model)
    shape = ModelShape(
        config.get_text_config(),
        parameters=model.num_parameters(),
        trained=trained,
        experts=sum(each.numel() for name, each in model.named_parameters() if ".experts." in name),
        in_4_bits=_in_4_bits(recipe.model, model),
    )
    is_sampled = not recipe.algorithm.is_supervised
    if is_sampled:
        _require_servable(recipe, shape.config, rank)
    method = f"LoRA of rank {rank}" if rank else "full tuning"
    counts = f"{shape.parameters / 1e6:,.1f} M parameters; {method} trains {trained / 1e6:,.2f} M"
    report.add("Model", f"{recipe.model.name}: {counts}")
    if is_sampled:
        _describe_gap(recipe, bool(shape.experts), report)
    if is_sampled and (reason := why_prompts_cannot_be_shared(model)):
        report.warnings.append(
            f"A group cannot share its prompt in this model, so it trains slower: {reason}."
        )
    if shape.in_4_bits and shape.in_4_bits < shape.experts:
        report.warnings.append("Fused experts are not quantised, so 4 bits save little in this model.")
    return shape


def _build(settings: ModelConfig, config: Any) -> Any:
    try:  # only its spelling: a check may run where there is no GPU, and must take no memory on one
        torch.device(settings.device.replace("auto", "cpu"))
    except RuntimeError:
        raise InputError(f"model.device: `{settings.device}` is no device. Give auto, cpu or cuda.") from None
    folder = Path(settings.name)
    if folder.is_absolute() and not any(file.suffix in (".safetensors", ".bin") for file in folder.iterdir()):
        raise InputError(f"The model {folder} has a config but no weights. Download or copy it again.")
    if (stored := stored_quantization(config)) and settings.tuning == "full":
        raise InputError(
            f"{settings.name} is quantised, as {stored}, so only an adapter can be trained on it."
        )
    with loading(settings.name), torch.device("meta"):
        return model_class(config).from_config(config, trust_remote_code=settings.trust_remote_code)


def _trained(settings: ModelConfig, model: Any) -> tuple[int | None, int]:
    """Return the adapter's rank, if there is one, and how many parameters are trained."""
    if settings.tuning == "full":
        return None, sum(each.numel() for each in language_parameters(model))
    if settings.adapter:
        adapter = read_adapter(settings.adapter)
        require_plain_lora(adapter.config_json)
        head = {
            name: layer for name, layer in model.named_modules() if layer is model.get_output_embeddings()
        }
        adaptable = linear_layers(model) | head
        shapes = {name: (*layer_shape(layer), 1) for name, layer in adaptable.items()}
        adapter.require_fit(shapes | adapter_shapes(fused_experts(model)), settings.name)
        return adapter.rank, adapter.count_parameters()
    targets = settings.lora.target_modules
    per_rank = sum(sum(layer_shape(layer)) for layer in lora_layers(model, targets).values())
    for inputs, outputs, experts in adapter_shapes(targeted_experts(model, targets)).values():
        per_rank += experts * (inputs + outputs)
    return settings.lora.rank, settings.lora.rank * per_rank


def _in_4_bits(settings: ModelConfig, model: Any) -> int:
    if not (settings.quantization or stored_quantization(model.config) in ("nf4", "fp4")):
        return 0
    return sum(layer.weight.numel() for layer in linear_layers(model).values())


def _require_servable(recipe: Recipe, config: Any, rank: int | None) -> None:
    """`config` is the text decoder's, and `rank` the adapter's if there is one."""
    if recipe.rollout.engine != "vllm":
        return
    if rank and rank > (limit := recipe.rollout.vllm.number("max-lora-rank") or _VLLM_MAX_RANK):
        raise InputError(
            f"The adapter has rank {rank}, and vLLM will serve {limit} at most (--max-lora-rank)."
        )
    parts = recipe.rollout.vllm.tensor_parts
    for layer in layer_configs(config):
        if (heads := size_in(layer, "num_attention_heads")) % parts:
            raise InputError(
                f"rollout.vllm.tensor_parallel: {parts} does not divide the model's {heads} heads."
            )
    if recipe.model.tuning == "full" and recipe.rollout.vllm.flag("quantization"):
        raise InputError(
            "vLLM would have to quantise each new version of the weights. Remove --quantization."
        )
    if recipe.model.quantization and recipe.train.max_probe_gap is None:
        raise InputError(
            "vLLM cannot serve the learner's 4-bit weights, and would sample from the unquantised model. "
            f"Expect a logprob gap of {_GAP_UNQUANTISED} in a small model. Set rollout.engine to embedded, "
            "which has no such gap, or accept it with train.max_probe_gap=1."
        )


def _describe_gap(recipe: Recipe, has_experts: bool, report: Report) -> None:
    on_vllm, model = recipe.rollout.engine == "vllm", recipe.model
    if on_vllm and (model.quantization or recipe.rollout.vllm.flag("quantization")):
        gap = f"{_GAP_UNQUANTISED} with 4 bits, since the learner and vLLM hold different weights"
        report.warnings.append("Samples are off-policy. Watch logprob_gap and clipped_share.")
    elif model.dtype == "float32" or (model.dtype, model.device, on_vllm) == ("auto", "cpu", False):
        gap = _GAP_FLOAT32
    else:
        gap = f"{_GAP_16_BITS} in bfloat16"
        gap += ", and far more on tokens that rounding sends to other experts" if has_experts else ""
        gap += f"; {_GAP_FLOAT32} in float32 on a CPU" if model.dtype == "auto" and not on_vllm else ""
    report.add("Logprob gap", f"between sampler and learner, at staleness 0: {gap}")


def require_judge_models(recipe: Recipe) -> None:
    """Check the names of the models that the judge will load, although their trial call is deferred."""
    for backend in () if recipe.judge_addresses else recipe.judge.backends:
        if not isinstance(backend, OpenAIBackend):
            with loading(backend.model):
                transformers.PreTrainedConfig.get_config_dict(backend.model)


def require_context(recipe: Recipe, model_context: int, datasets: Sequence[Dataset]) -> None:
    """Refuse a context that would cut samples short, which would be judged as the policy's own failure."""
    if recipe.algorithm.is_supervised:
        _require_rows_fit(model_context, datasets)
        return
    context, new_tokens = _served_context(recipe, model_context), recipe.rollout.max_new_tokens
    for name, environment in recipe.environments.items():
        if min(environment.max_tokens, model_context) > context:
            raise InputError(
                f"The engine's context holds {context:,} tokens. Lower environments.{name}.max_tokens."
            )
    for dataset in datasets:
        longest = dataset[int(dataset.prompt_lengths.argmax())]
        if len(longest.prompt_ids) + new_tokens > context:
            raise InputError(
                f"{longest.origin} has {len(longest.prompt_ids):,} tokens and an answer may have "
                f"{new_tokens:,}, but the context holds {context:,}. "
                "Lower data.max_prompt_tokens or rollout.max_new_tokens."
            )


def _require_rows_fit(context: int, datasets: Sequence[Dataset]) -> None:
    for dataset in datasets:
        if (length := int(dataset.prompt_lengths.max())) > context:
            raise InputError(
                f"{dataset[int(dataset.prompt_lengths.argmax())].origin} has {length:,} tokens, but the "
                f"model's context holds {context:,}. Set data.max_row_tokens={context} to leave it out."
            )


def _served_context(recipe: Recipe, model_context: int) -> int:
    rollout = recipe.rollout
    if rollout.url:
        return asyncio.run(_ask_rollout(recipe.rollout_addresses)) or model_context
    if rollout.engine != "vllm" or rollout.vllm.url:
        return model_context
    served = rollout.vllm.number("max-model-len") or rollout.vllm.max_model_len
    if served is None and recipe.data.max_prompt_tokens + rollout.max_new_tokens > model_context:
        raise InputError(
            f"data.max_prompt_tokens plus rollout.max_new_tokens is more than the model's context of "
            f"{model_context:,}, so vLLM would not start. Lower one of them."
        )
    return served or model_context


async def _ask_rollout(addresses: list[str]) -> int | None:
    rollout = ReplicaSet("rollout", addresses, RolloutRpc, RolloutRpc.get_engine)
    try:
        await rollout.wait_for_health_checks()
        if not rollout.up:
            raise rollout.no_replica_error("No rollout service answers.")
        return min(replica.info.context_length for replica in rollout.up if replica.info)
    except StillStartingError:
        return None
    finally:
        await rollout.close()
