"""Attention over a packed row: each piece sees itself and what it continues. The model is unchanged."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from judgeloop_trainer.learner.packing import Layout

SHARED_PROMPTS = "judgeloop_shared_prompts"


def shared_prompt_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: Layout,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, size) and returns (1, tokens, heads, size), as transformers expects."""
    attend = partial(scaled_dot_product_attention, scale=scaling, enable_gqa=True)
    lengths = [length for length, _ in layout]
    # One split has one backward pass, where a slice per piece would each fill a row-sized gradient.
    queries, keys, values = (states.to(value.dtype).split(lengths, 2) for states in (query, key, value))
    outputs = []
    for piece, (length, before) in enumerate(layout):
        if before:
            seen_keys, seen_values = (
                torch.cat([*(_first(pieces[each], count) for each, count in before), pieces[piece]], 2)
                for pieces in (keys, values)
            )
            mask = causal_lower_right(length, seen_keys.shape[2])
            outputs.append(attend(queries[piece], seen_keys, seen_values, mask))
        else:
            outputs.append(attend(queries[piece], keys[piece], values[piece], is_causal=True))
    return torch.cat([output.transpose(1, 2) for output in outputs], 1), None


def _first(states: Tensor, count: int) -> Tensor:
    return states if count == states.shape[2] else states[:, :, :count]  # a slice's gradient is a copy


AttentionInterface.register(SHARED_PROMPTS, shared_prompt_attention)
