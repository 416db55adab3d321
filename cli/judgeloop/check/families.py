"""Refuses the model families and the formats of weights that cannot be trained, or served once trained."""

from typing import Any

from transformers.quantizers.auto import AutoHfQuantizer

from judgeloop_common.errors import InputError, summarize
from judgeloop_common.model.experts import EXPERTS
from judgeloop_common.model.pretrained import stored_quantization
from judgeloop_common.recipe import Recipe

VLLM_ADAPTS_EXPERTS = {"gpt_oss", "qwen3_moe", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_vl_moe"}
"""The architectures in which vLLM takes an adapter on experts under transformers' names."""


def require_trainable(recipe: Recipe, config: Any) -> None:
    """Raise unless the learner can train the model of this config, and the engine can serve the result."""
    _require_backward_pass(recipe.model.name, config)
    if recipe.rollout.engine != "vllm" or recipe.algorithm.is_supervised:
        return
    if config.model_type == "llama4":
        raise InputError(
            f"{recipe.model.name} is a Llama 4, of which the learner holds only the text decoder, under "
            "other names than vLLM's. vLLM would ignore what is trained. Set rollout.engine to embedded."
        )
    if recipe.model.tuning == "lora" and EXPERTS in (recipe.model.lora.target_modules or ()):
        _require_adaptable_experts(recipe, config)


def _require_backward_pass(name: str, config: Any) -> None:
    if (stored := stored_quantization(config)) in (None, "nf4", "fp4", "mxfp4"):  # the last is unpacked
        return
    try:
        if AutoHfQuantizer.from_config(
            config.to_dict()["quantization_config"], pre_quantized=True
        ).is_trainable:
            return
        reason = "which has no backward pass"
    except (ImportError, ValueError, TypeError) as error:
        reason = f"which transformers cannot load here ({summarize(error)})"
    raise InputError(f"{name} is quantised as {stored}, {reason}. Train its unquantised model.")


def _require_adaptable_experts(recipe: Recipe, config: Any) -> None:
    if config.model_type not in VLLM_ADAPTS_EXPERTS:
        raise InputError(
            f"model.lora.target_modules: vLLM is not known to serve an adapter on the experts of "
            f"{config.model_type}. Remove `{EXPERTS}`, or set rollout.engine to embedded."
        )
    if recipe.rollout.vllm.flag("lora-target-modules") and EXPERTS not in " ".join(recipe.rollout.vllm.args):
        raise InputError(
            "vLLM would ignore an adapter on experts. Remove --lora-target-modules from rollout.vllm.args."
        )
