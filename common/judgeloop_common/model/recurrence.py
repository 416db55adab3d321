"""Lets a forward pass say where convolutional and linear-attention layers take their state from.

transformers has an interface for replacing attention, and none for these layers. Each mixes tokens in only
two functions of its model's module, which are given the forward pass's keyword arguments. Here those two hand
over to a `recurrence` argument if there is one. All else, the projections included, stays the model's own.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor

RECURRENT_ARCHITECTURES = {"lfm2", "lfm2_moe", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"}
"""The text decoders whose `conv` and `linear_attention` layers mix tokens in those two functions alone."""

Convolution = Callable[[Tensor], Tensor]
"""A layer's causal convolution of (sequences, channels, tokens), which pads with zeros at the start."""
DeltaRule = Callable[[Sequence[Tensor], Tensor | None], tuple[Tensor, Tensor]]
"""The gated delta rule, from its inputs and a first state to its output and the last state.

The inputs are queries, keys, values, log decays and write strengths. They and the output are (sequences,
tokens, heads, ...), and a state is (sequences, heads, key size, value size). Zeros keep the state.
"""


class Recurrence(Protocol):
    """Knows which of a packed row's tokens continue which."""

    def convolve(self, layer: int, states: Tensor, width: int, convolution: Convolution) -> Tensor:
        """Return the convolution, over `width` tokens, of the row's `states` (1, channels, tokens)."""

    def scan(self, inputs: Sequence[Tensor], rule: DeltaRule) -> Tensor:
        """Return the rule's output for the row's `inputs`, in the layer that was last convolved."""


def accept_recurrence(decoder: Any) -> bool:
    """Have a text decoder's forward pass heed `recurrence`. Return whether it has layers that need one."""
    if is_recurrent := decoder.config.model_type in RECURRENT_ARCHITECTURES:
        _hand_over(sys.modules[type(decoder).__module__])
    return is_recurrent


@cache
def _hand_over(module: ModuleType) -> None:
    functions = vars(module)
    functions["causal_conv1d_forward"] = partial(_convolve, functions["causal_conv1d_forward"])
    if chunked := functions.get("torch_chunk_gated_delta_rule"):
        stepwise = functions["torch_recurrent_gated_delta_rule"]
        functions["torch_chunk_gated_delta_rule"] = partial(_scan, chunked, stepwise)


def _convolve(
    own: Callable[..., Tensor],
    convolution: torch.nn.Conv1d,
    states: Tensor,
    cache: Any,
    layer: int,
    *,
    recurrence: Recurrence | None = None,
    **options: Any,
) -> Tensor:
    if recurrence is None:
        return own(convolution, states, cache, layer, **options)

    def apply(sequences: Tensor) -> Tensor:
        return own(convolution, sequences, None, layer, activation=options.get("activation"))

    return recurrence.convolve(layer, states, convolution.kernel_size[0], apply)


def _scan(
    chunked: Callable[..., tuple[Tensor, Any]],
    stepwise: Callable[..., tuple[Tensor, Any]],
    *query_key_value: Tensor,
    recurrence: Recurrence | None = None,
    **options: Any,
) -> tuple[Tensor, Any]:
    if recurrence is None:
        return chunked(*query_key_value, **options)

    def rule(inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        query, key, value, decay, strength = inputs
        is_decoding = query.shape[1] == 1 and not torch.is_grad_enabled()  # that kernel has no backward pass
        return (stepwise if is_decoding else chunked)(
            query,
            key,
            value,
            g=decay,
            beta=strength,
            initial_state=state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=options["use_qk_l2norm_in_kernel"],
        )

    return recurrence.scan([*query_key_value, options["g"], options["beta"]], rule), None
