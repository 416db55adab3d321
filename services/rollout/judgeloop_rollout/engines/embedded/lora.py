"""Applies several LoRA adapters in one pass, each to its own tokens, so a swap disturbs no request."""

import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from judgeloop_common.errors import InputError, summarize
from judgeloop_common.model.experts import (
    PROJECTIONS,
    adapted_experts,
    adapter_shapes,
    factors,
    fused_experts,
)
from judgeloop_common.model.peft_files import CONFIG_FILE, WEIGHTS_FILE
from judgeloop_common.model.pretrained import layer_shape, linear_layers

LoraWeights = dict[str, tuple[Tensor, Tensor]]
"""Maps each adapted layer's name to its matrices (inputs, rank) and (rank, outputs), already scaled.

Those of fused experts have a first axis more, for the experts.
"""


class LoraHooks:
    """Hooks a model's linear layers and experts, to add the selected adapters' output to their own."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._spans: list[tuple[LoraWeights, slice]] = []
        experts = fused_experts(model)
        self._expert_shapes = adapter_shapes(experts)
        for name, module in experts.items():
            module.forward = partial(self._run_experts, name, module, module.forward)
        self._shapes: dict[str, tuple[int, int, int]] = {}
        for name, module in linear_layers(model).items():
            self._shapes[name] = (*layer_shape(module), 1)
            module.register_forward_hook(partial(self._add_lora, name))

    def select(self, segments: list[tuple[LoraWeights, int]]) -> None:
        """Set the adapters of the next forward pass, as (adapter, token count) for each of its segments."""
        self._spans = []
        end = 0
        for weights, length in segments:
            start, end = end, end + length
            if self._spans and self._spans[-1][0] is weights:  # neighbours with one adapter share a product
                _, previous = self._spans.pop()
                start = previous.start
            self._spans.append((weights, slice(start, end)))

    def read(self, folder: Path) -> LoraWeights:
        """Load a PEFT adapter onto the model's device. All of its tensors must fit layers of this model."""
        config = json.loads((folder / CONFIG_FILE).read_text())
        scale = config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"])
        try:
            tensors = safetensors.torch.load((folder / WEIGHTS_FILE).read_bytes())
        except safetensors.SafetensorError as error:
            raise InputError(f"The adapter is not a safetensors file: {summarize(error)}") from None
        weights = {}
        for name, (inputs, outputs, copies) in (self._shapes | self._expert_shapes).items():
            keys = [f"base_model.model.{name}.lora_{side}.weight" for side in "AB"]
            shapes = [tuple(tensors[key].shape) for key in keys if key in tensors]
            if shapes == [(copies * config["r"], inputs), (outputs, copies * config["r"])]:
                down, up = (tensors.pop(key).to(self._model.device, self._model.dtype) for key in keys)
                on_experts = name in self._expert_shapes
                weights[name] = factors(down, up, copies, scale) if on_experts else (down.T, up.T * scale)
        if 0 < len(weights.keys() & self._expert_shapes) < len(self._expert_shapes):
            raise InputError("The adapter must cover both projections of all experts, or none.")
        if tensors or not weights:
            raise InputError(
                f"The adapter does not fit this model, starting at {min(tensors, default='nothing')}."
            )
        return weights

    def _run_experts(self, name: str, experts: Any, plain: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return the experts' output (tokens, hidden size). Each of their `inputs` is (tokens, ...)."""
        if not any(name in weights for weights, _ in self._spans):
            return plain(*inputs)
        outputs = []
        for weights, span in self._spans:
            own = [each[span] for each in inputs]
            adapter = [weights[name + suffix] for suffix in PROJECTIONS.values() if name in weights]
            outputs.append(adapted_experts(experts, adapter, *own) if adapter else plain(*own))
        return torch.cat(outputs)

    def _add_lora(self, name: str, _: torch.nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        """Add to `output` (batch, tokens, outputs) in place. The layer's input is (batch, tokens, inputs)."""
        for weights, span in self._spans:
            if name in weights:
                down, up = weights[name]
                tokens = inputs[0].reshape(-1, len(down))[span]
                output.view(-1, output.shape[-1])[span].addmm_(tokens @ down, up)
