"""Causal attention as today's models vary it: with a sliding window, capped scores or attention sinks."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

_QUERIES_PER_BLOCK = 256
"""Where no kernel has the mask or the scores built in, they exist for only this many queries at a time."""


@dataclass(frozen=True)
class AttentionOptions:
    """How one layer attends."""

    scale: float
    window: int | None = None
    """How many tokens each one sees, counting itself."""
    softcap: float | None = None
    """The scores are squashed to within plus and minus this, as in Gemma 2."""
    sinks: Tensor | None = None
    """For each head, a score that takes part in the softmax and has no value, as in gpt-oss. (heads,)"""

    @classmethod
    def of(cls, query: Tensor, arguments: dict[str, Any]) -> Self:
        """Read them from the keyword arguments with which transformers calls an attention function."""
        scale = arguments.get("scaling") or query.shape[-1] ** -0.5
        return cls(scale, arguments.get("sliding_window"), arguments.get("softcap"), arguments.get("s_aux"))

    @property
    def plain_softmax(self) -> bool:
        return self.softcap is None and self.sinks is None

    def weights(self, scores: Tensor, visible: Tensor | None = None) -> Tensor:
        """Turn scaled `scores` (..., heads, queries, keys) into float32 weights of that shape.

        `visible` is a mask of (queries, keys).
        """
        scores = scores.float()
        if self.softcap:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        if visible is not None:
            scores = scores.masked_fill(~visible, -torch.inf)
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


def causal_attention(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """Attend from the last tokens of a sequence, and return (1, heads, queries, head size).

    `query` has that shape, and `key` and `value` are (1, key-value heads, keys, head size).
    """
    queries, keys = query.shape[2], key.shape[2]
    if query.is_cuda or not options.plain_softmax:
        # With fewer key-value heads, SDPA on CUDA holds all scores at once unless FlashAttention can run.
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    sdpa = partial(
        scaled_dot_product_attention, scale=options.scale, enable_gqa=key.shape[1] != query.shape[1]
    )
    window = options.window or keys
    if options.plain_softmax and keys <= window:
        if keys == queries:
            return sdpa(query, key, value, is_causal=True)
        # CUDA's kernels have this mask built in.
        mask = causal_lower_right(queries, keys) if query.is_cuda else _visible(query, keys, window)
        return sdpa(query, key, value, mask)

    outputs, end = [], keys - queries
    for block in query.split(_QUERIES_PER_BLOCK, 2):
        start, end = max(end - window + 1, 0), end + block.shape[2]
        seen = key[:, :, start:end], value[:, :, start:end]
        if options.plain_softmax:
            outputs.append(sdpa(block, *seen, _visible(block, end - start, window)))
        else:  # the scores are computed again in the backward pass, so memory stays linear in the length
            outputs.append(checkpoint(_written_out, block, *seen, options, window, use_reentrant=False))
    return torch.cat(outputs, 2)


def _written_out(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, window: int) -> Tensor:
    """Attend without a kernel. The shapes are those of `causal_attention`, with a key for each head."""
    weights = options.weights((query * options.scale) @ key.mT, _visible(query, key.shape[2], window))
    return weights.to(value.dtype) @ value


def _visible(query: Tensor, keys: int, window: int) -> Tensor:
    """Return the mask (queries, keys) for `query` (..., queries, head size), which ends where the keys do."""
    earlier = keys - query.shape[-2]
    return query.new_ones(query.shape[-2], keys, dtype=torch.bool).tril(earlier).triu(earlier - window + 1)
