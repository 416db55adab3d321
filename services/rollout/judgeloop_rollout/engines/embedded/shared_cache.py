"""A group's keys and values: the prompt's stored and read once, and each sample's own beside them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

SHARED_CACHE = "judgeloop_shared_cache"


class SharedCache:
    def __init__(self, max_new_tokens: int) -> None:
        self.length = 0
        """How many tokens of its own each sample has, with the one now going in."""
        self._capacity = max_new_tokens
        self._prompt: dict[int, tuple[Tensor, Tensor]] = {}  # (key-value heads, tokens, size)
        self._own: dict[int, tuple[Tensor, Tensor]] = {}  # (key-value heads, samples, capacity, size)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """From (heads, tokens, size), of the prompt or of one token a sample, to (tokens, heads, size)."""
        if self.length:
            return self._decode(layer, query, key, value, scale)
        self._prompt[layer] = (key.clone(), value.clone())
        output = scaled_dot_product_attention(
            query[None], key[None], value[None], is_causal=True, scale=scale, enable_gqa=True
        )
        return output[0].transpose(0, 1)

    def keep(self, places: list[int]) -> None:
        """Drop the samples that have ended, by moving the others' tokens up."""
        for layer, (keys, values) in self._own.items():
            for states in (keys, values):
                states[:, : len(places), : self.length] = states[:, places, : self.length]
            self._own[layer] = (keys[:, : len(places)], values[:, : len(places)])

    def _decode(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        kv_heads, samples, size = key.shape
        if layer not in self._own:
            self._own[layer] = (
                key.new_empty(kv_heads, samples, self._capacity, size),
                value.new_empty(kv_heads, samples, self._capacity, value.shape[-1]),
            )
        prompt_keys, prompt_values = self._prompt[layer]
        own_keys, own_values = (states[:, :, : self.length] for states in self._own[layer])
        own_keys[:, :, -1], own_values[:, :, -1] = key, value

        # As (key-value heads, samples, their heads, size), all samples meet the prompt in one product.
        query = (query * scale).unflatten(0, (kv_heads, -1)).transpose(1, 2)
        on_prompt = (query.flatten(1, 2) @ prompt_keys.mT).unflatten(1, (samples, -1))
        weights = torch.cat([on_prompt, query @ own_keys.mT], -1).softmax(-1, dtype=torch.float32)
        on_prompt, on_own = weights.to(value.dtype).split([prompt_keys.shape[1], self.length], -1)
        output: Tensor = (on_prompt.flatten(1, 2) @ prompt_values).unflatten(
            1, (samples, -1)
        ) + on_own @ own_values
        return output.transpose(0, 1).flatten(1, 2)


def shared_cache_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    segments: list[tuple[SharedCache, int]],
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attention over one row that holds each group's next tokens, as `segments` of (cache, tokens)."""
    caches, lengths = zip(*segments, strict=True)
    pieces = zip(caches, *(states[0].split(lengths, 1) for states in (query, key, value)), strict=True)
    scale = scaling or query.shape[-1] ** -0.5
    return torch.cat([cache.attend(module.layer_idx, q, k, v, scale) for cache, q, k, v in pieces])[
        None
    ], None


AttentionInterface.register(SHARED_CACHE, shared_cache_attention)
