"""In a packed row, each segment attends causally to itself, and to the prefix that it continues.

This is registered with transformers as an attention function, so the model's own code is unchanged.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from judgeloop_common.model.attention import AttentionOptions, causal_attention
from judgeloop_trainer.learner.packing import Layout, SegmentPath, path_length

SHARED_PROMPTS = "judgeloop_shared_prompts"

Attend = Callable[[Tensor, Tensor, Tensor, AttentionOptions], Tensor]
"""Attention over one packed row, called as `attend(query, key, value, options)`.

`query` is (1, heads, tokens, head size), `key` and `value` are (1, key-value heads, tokens, head size), and
the result is (1, tokens, heads, head size).
"""


def segmented_sdpa(layout: Layout, device: torch.device) -> Attend:
    """Return attention for a row with this layout that calls SDPA once for each segment, on any device."""
    lengths = [length for length, _ in layout]

    def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        # One split has one backward pass, where a slice per segment would each fill a row-sized gradient.
        queries, keys, values = (states.split(lengths, 2) for states in (query, key, value))
        outputs = []
        for segment, (_, prefix) in enumerate(layout):
            seen_keys = _with_prefix(keys, segment, prefix, options.window)
            seen_values = _with_prefix(values, segment, prefix, options.window)
            outputs.append(causal_attention(queries[segment], seen_keys, seen_values, options))
        return torch.cat([output.transpose(1, 2) for output in outputs], 1)

    return attend


def _with_prefix(segments: Sequence[Tensor], segment: int, prefix: SegmentPath, window: int | None) -> Tensor:
    """Join a segment's keys or values to those that it sees of its prefix: (1, heads, tokens, head size)."""
    hidden = max(path_length(prefix) - (window - 1), 0) if window else 0
    parts = []
    for number, count in prefix:
        if hidden < count:
            parts.append(_tokens(segments[number], max(hidden, 0), count))
        hidden -= count
    return torch.cat([*parts, segments[segment]], 2) if parts else segments[segment]


def _tokens(states: Tensor, start: int, end: int) -> Tensor:
    """Return some of the tokens of `states`, which is (1, heads, tokens, head size)."""
    return (
        states if end - start == states.shape[2] else states[:, :, start:end]
    )  # a slice's gradient is a copy


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attend: Attend,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """Run the `attend` that the forward pass was given. `Attend` has the shapes."""
    options = AttentionOptions.of(query, arguments)
    return attend(query.to(value.dtype), key.to(value.dtype), value, options), None


AttentionInterface.register(SHARED_PROMPTS, _attention)
