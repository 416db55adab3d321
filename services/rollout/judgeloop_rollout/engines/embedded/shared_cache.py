"""In this cache a group's samples share the prompt's keys, values and states, computed only once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from judgeloop_common.model.attention import AttentionOptions, causal_attention
from judgeloop_common.model.recurrence import Convolution, DeltaRule

SHARED_CACHE = "judgeloop_shared_cache"


class SharedCache:
    """One group's keys and values in every layer: the prompt's, and beside them each sample's own."""

    def __init__(self, max_new_tokens: int) -> None:
        self.length = 0
        """How many tokens of its own each sample has, counting the one that is now going in."""
        self._capacity = max_new_tokens
        self._prompt: dict[int, tuple[Tensor, Tensor]] = {}  # (key-value heads, tokens, head size)
        self._own: dict[int, tuple[Tensor, Tensor]] = {}  # (key-value heads, samples, capacity, head size)
        # These have one entry for each sample, or after the prompt a single one for all.
        self._last_inputs: dict[int, Tensor] = {}  # of a convolution: (samples, channels, its width - 1)
        self._states: dict[int, Tensor] = {}  # of linear attention: (samples, heads, key size, value size)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Store the new keys and values, and return the attention's output as (tokens, heads, head size).

        `query` is (heads, tokens, head size), and `key` and `value` are (key-value heads, tokens, head size).
        The tokens are the prompt while `length` is 0, and after that one token for each sample.
        """
        if self.length:
            return self._decode(layer, query, key, value, options)
        kept = slice(-options.window if options.window else None, None)
        self._prompt[layer] = (key[:, kept].clone(), value[:, kept].clone())
        return causal_attention(query[None], key[None], value[None], options)[0].transpose(0, 1)

    def convolve(self, layer: int, states: Tensor, width: int, convolution: Convolution) -> Tensor:
        """Convolve the group's `states` (1, channels, tokens), which follow those that are stored."""
        if self.length:
            states = states.transpose(0, 2)  # a sequence of one token for each sample
            earlier = self._last_inputs[layer].expand(len(states), -1, -1)
        else:
            earlier = states.new_zeros(1, states.shape[1], width - 1)
        seen = torch.cat([earlier, states], 2)
        self._last_inputs[layer] = seen[:, :, states.shape[2] :].clone()
        output = convolution(seen)[:, :, width - 1 :]
        return output.transpose(0, 2) if self.length else output

    def scan(self, layer: int, inputs: Sequence[Tensor], rule: DeltaRule) -> Tensor:
        """Run the delta rule on the group's `inputs`, each (1, tokens, heads, ...), from the stored state."""
        if not self.length:
            output, self._states[layer] = rule(inputs, None)
            return output
        states = self._states[layer].expand(inputs[0].shape[1], -1, -1, -1).contiguous()
        output, self._states[layer] = rule([each.transpose(0, 1) for each in inputs], states)
        return output.transpose(0, 1)

    def keep(self, indices: list[int]) -> None:
        """Keep only the samples at `indices`, by moving their keys and values up over the others'."""
        for layer, (keys, values) in self._own.items():
            for states in (keys, values):
                states[:, : len(indices), : self.length] = states[:, indices, : self.length]
            self._own[layer] = (keys[:, : len(indices)], values[:, : len(indices)])
        for by_layer in (self._last_inputs, self._states):
            by_layer.update({layer: states[indices] for layer, states in by_layer.items()})

    def _decode(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Attend from one new token for each sample. The shapes are those of `attend`."""
        kv_heads, samples, size = key.shape
        if layer not in self._own:
            self._own[layer] = (
                key.new_empty(kv_heads, samples, self._capacity, size),
                value.new_empty(kv_heads, samples, self._capacity, value.shape[-1]),
            )
        prompt_keys, prompt_values = self._prompt[layer]
        own_keys, own_values = (states[:, :, : self.length] for states in self._own[layer])
        own_keys[:, :, -1], own_values[:, :, -1] = key, value
        if options.window:
            unseen = max(prompt_keys.shape[1] + self.length - options.window, 0)
            prompt_keys, prompt_values = prompt_keys[:, unseen:], prompt_values[:, unseen:]
            own_keys, own_values = own_keys[:, :, -options.window :], own_values[:, :, -options.window :]

        # Until the last line, tensors are (key-value heads, samples, query heads for each, ...).
        # With the middle two axes flattened, all samples meet the prompt in one product.
        query = (query * options.scale).unflatten(0, (kv_heads, -1)).transpose(1, 2)
        prompt_scores = (query.flatten(1, 2) @ prompt_keys.mT).unflatten(1, (samples, -1))
        own_scores = query @ own_keys.mT
        scores = torch.cat([prompt_scores, own_scores], -1).transpose(1, 2)  # the options want heads first
        weights = options.weights(scores.flatten(0, 1)).view(scores.shape).transpose(1, 2).to(value.dtype)
        prompt_weights, own_weights = weights.split([prompt_keys.shape[1], own_keys.shape[2]], -1)
        from_prompt = (prompt_weights.flatten(1, 2) @ prompt_values).unflatten(1, (samples, -1))
        output: Tensor = from_prompt + own_weights @ own_values
        return output.transpose(0, 1).flatten(1, 2)


class CachedRecurrence:
    """The `Recurrence` of a packed row, whose `segments` are each group's cache and number of tokens."""

    def __init__(self, segments: list[tuple[SharedCache, int]]) -> None:
        self._caches, self._lengths = zip(*segments, strict=True)
        self._layer = 0

    def convolve(self, layer: int, states: Tensor, width: int, convolution: Convolution) -> Tensor:
        self._layer = layer
        groups = zip(self._caches, states.split(self._lengths, 2), strict=True)
        return torch.cat([cache.convolve(layer, own, width, convolution) for cache, own in groups], 2)

    def scan(self, inputs: Sequence[Tensor], rule: DeltaRule) -> Tensor:
        groups = zip(self._caches, *(each.split(self._lengths, 1) for each in inputs), strict=True)
        return torch.cat([cache.scan(self._layer, own, rule) for cache, *own in groups], 1)


def shared_cache_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    segments: list[tuple[SharedCache, int]],
    **arguments: Any,
) -> tuple[Tensor, None]:
    """Attend over one packed row, in which `segments` gives each group's cache and number of tokens.

    This is an attention function of transformers. `query` is (1, heads, tokens, head size), `key` and `value`
    are (1, key-value heads, tokens, head size), and the output is (1, tokens, heads, head size).
    """
    caches, lengths = zip(*segments, strict=True)
    queries, keys, values = (states[0].split(lengths, 1) for states in (query, key, value))
    options = AttentionOptions.of(query, arguments)
    outputs = [
        cache.attend(module.layer_idx, q, k, v, options)
        for cache, q, k, v in zip(caches, queries, keys, values, strict=True)
    ]
    return torch.cat(outputs)[None], None


AttentionInterface.register(SHARED_CACHE, shared_cache_attention)
