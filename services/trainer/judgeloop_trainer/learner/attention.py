"""Attention over a packed row: each completion sees its prompt and itself. The model's code is unchanged."""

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
    lengths = [length for bundle in layout for length in bundle]
    # One split has one backward pass, where a slice per piece would each fill a row-sized gradient.
    pieces = zip(*(states.to(value.dtype).split(lengths, 2) for states in (query, key, value)), strict=True)
    outputs = []
    for prompt_length, *branch_lengths in layout:
        prompt_query, prompt_key, prompt_value = next(pieces)
        outputs.append(attend(prompt_query, prompt_key, prompt_value, is_causal=True))
        for length in branch_lengths:
            own_query, own_key, own_value = next(pieces)
            keys, values = torch.cat([prompt_key, own_key], 2), torch.cat([prompt_value, own_value], 2)
            outputs.append(
                attend(own_query, keys, values, causal_lower_right(length, prompt_length + length))
            )
    return torch.cat([output.transpose(1, 2) for output in outputs], 1), None


AttentionInterface.register(SHARED_PROMPTS, shared_prompt_attention)
