"""LoRA on the fused experts of a mixture, in the layout of PEFT's `target_parameters`, which vLLM reads too.

PEFT adds the adapter to a copy of all the weights in each pass. Here it is added to the outputs, as on a
linear layer. That needs no copy, and does not round a small adapter away in 16 bits.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from judgeloop_common.errors import InputError

EXPERTS = "experts"
"""The name for them in `model.lora.target_modules`."""
PROJECTIONS = {"gate_up_proj": ".base_layer", "down_proj": ""}
"""The experts' two weights, each with what PEFT appends to the module's name for its adapter."""

Factors = tuple[Tensor, Tensor]
"""One projection's adapter as (experts, inputs, rank) and (experts, rank, outputs), already scaled."""


def fused_experts(model: Any) -> dict[str, Any]:
    """Return the modules of experts that can take an adapter, by full name."""
    return {
        name: module
        for name, module in model.named_modules()
        if name.endswith(f".{EXPERTS}")
        and getattr(module, "has_gate", False)
        and not module.has_post_expert_norm
    }


def targeted_experts(model: Any, target_modules: list[str] | None) -> dict[str, Any]:
    """Return the modules of experts that a new adapter covers, by full name."""
    if EXPERTS not in (target_modules or ()):
        return {}
    if not (modules := fused_experts(model)):
        raise InputError(f"model.lora.target_modules: the model has no `{EXPERTS}` that can take an adapter.")
    return modules


def adapter_shapes(modules: dict[str, Any]) -> dict[str, tuple[int, int, int]]:
    """Return the numbers of inputs, outputs and experts of each projection, by PEFT's name for it."""
    shapes = {}
    for name, experts in modules.items():
        for projection, suffix in PROJECTIONS.items():
            count, inputs, outputs = _weights(experts, projection).shape
            shapes[name + suffix] = (inputs, outputs, count)
    return shapes


def factors(lora_a: Tensor, lora_b: Tensor, experts: int, scale: float) -> Factors:
    """Read PEFT's (experts x rank, inputs) and (outputs, rank x experts)."""
    return lora_a.unflatten(0, (experts, -1)).mT, lora_b.unflatten(1, (-1, experts)).permute(2, 1, 0) * scale


def adapted_experts(
    experts: Any, adapter: Sequence[Factors], hidden: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """Do as the forward pass of `experts` does, with an `adapter` on each of its `PROJECTIONS`.

    `hidden` and the result are (tokens, hidden size). `chosen` and `weights` are (tokens, experts for each).
    """
    order = chosen.flatten().argsort()
    counts = chosen.flatten().bincount(minlength=experts.num_experts).tolist()

    def project(states: Tensor, projection: str, lora: Factors) -> Tensor:
        biases = getattr(experts, f"{projection}_bias") if experts.has_bias else [0] * len(counts)
        # Iterating over a tensor unbinds it, which has one backward pass for all experts.
        each_expert = zip(states.split(counts), _weights(experts, projection), biases, *lora, strict=True)
        return torch.cat(
            [own @ weight + bias + own @ down @ up for own, weight, bias, down, up in each_expert if len(own)]
        )

    states = hidden[order // chosen.shape[1]]
    states = experts._apply_gate(project(states, "gate_up_proj", adapter[0]))
    states = project(states, "down_proj", adapter[1])[order.argsort()].unflatten(0, chosen.shape)
    output: Tensor = (states * weights[..., None]).sum(1)
    return output.to(hidden.dtype)


def _weights(experts: Any, projection: str) -> Tensor:
    """Return a projection's weights as (experts, inputs, outputs)."""
    weights: Tensor = getattr(experts, projection)
    return weights if experts.is_transposed else weights.mT
