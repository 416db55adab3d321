"""Frozen linear layers on an x86 CPU, through oneDNN. torch's default, MKL, is half as fast on AMD's."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

_LEAST_WEIGHTS = 2**16
"""Below this, a call costs more than it saves."""


def speed_up_on_cpu(model: torch.nn.Module) -> None:
    """Does nothing on other devices, or if torch lacks the operator, which its compiler uses."""
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (on_x86 and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and layer.weight.numel() >= _LEAST_WEIGHTS:
            weight = layer.weight
            if weight.is_cpu and weight.dtype == torch.float32 and not weight.requires_grad:
                layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: torch.nn.Linear, input: Tensor) -> Tensor:
    product = _FrozenProduct.apply if input.requires_grad else _product
    output: Tensor = product(input, layer.weight, layer.bias)
    return output


def _product(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    return output


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return _product(input, weight, bias)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        return _product(slope, context.weight.T, None), None, None
