"""Attends over a whole packed row in one call of FlashAttention's variable-length kernel (CUDA, 16 bits)."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from judgeloop_common.errors import summarize
from judgeloop_common.model.attention import AttentionOptions
from judgeloop_trainer.algorithm.batch import Completion, PromptGroup
from judgeloop_trainer.learner.attention import Attend, segmented_sdpa
from judgeloop_trainer.learner.packing import Layout, PackedRow, pack, row_indices

_TOLERANCE = 0.05
_TRIAL_WINDOW = 7


def varlen_attention(layout: Layout, device: torch.device) -> Attend:
    """Return attention for a row with this layout that calls the kernel once. `Attend` has the shapes.

    To the kernel each segment is a sequence, whose keys are those that it sees of its prefix and then its
    own. With fewer queries than keys, it lines up the last of each. It has neither capped scores nor sinks.
    """
    lengths = [length for length, _ in layout]
    query_bounds = _bounds(lengths, device)
    shares_prefixes = any(prefix for _, prefix in layout)
    without_kernel = segmented_sdpa(layout, device)

    @cache
    def keys_under(window: int | None) -> tuple[Tensor, Tensor, int]:
        """Return the indices in the row of all segments' keys, their bounds, and the most that one has."""
        seen = []
        for segment, (length, prefix) in enumerate(layout):
            indices = row_indices(layout, [*prefix, (segment, length)])
            seen.append(indices[-(length + window - 1) :] if window else indices)
        counts = [len(indices) for indices in seen]
        return torch.from_numpy(np.concatenate(seen)).to(device), _bounds(counts, device), max(counts)

    def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if not options.plain_softmax:
            return without_kernel(query, key, value, options)
        key_indices, key_bounds, most_keys = keys_under(options.window)
        # The kernel takes (tokens, heads, head size).
        query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
        if shares_prefixes:
            key, value = key.index_select(0, key_indices), value.index_select(0, key_indices)
        earlier_tokens = options.window - 1 if options.window else -1  # -1 is all of them
        output = varlen_attn(
            *(query, key, value, query_bounds, key_bounds, max(lengths), most_keys),
            scale=options.scale,
            window_size=(earlier_tokens, 0),
            enable_gqa=True,
        )
        return cast(Tensor, output)[None]

    return attend


def _bounds(lengths: list[int], device: torch.device) -> Tensor:
    """Return where each sequence starts and where the last one ends, as (sequences + 1,)."""
    return torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32)).to(device)


def unsupported_reason(forward: Callable[[PackedRow, Attend], object], device: torch.device) -> str | None:
    """Return why this GPU, torch and model cannot use the kernel, or None if they can.

    The kernel is compared with `segmented_sdpa` in each layer of one `forward` pass over a small row.
    """
    tokens = np.arange(200, dtype=np.int32) % 50
    completions = [Completion(tokens[:length], np.zeros(length, np.float32), 0) for length in (2, 9, 150)]
    row = pack([PromptGroup(tokens, completions), PromptGroup(tokens[:5], completions[:2])], device)
    reference, candidate = segmented_sdpa(row.layout, device), varlen_attention(row.layout, device)
    reasons: list[str] = []

    def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        # A model's own window is mostly longer than this row, and would go untried.
        tried = replace(options, window=options.window and _TRIAL_WINDOW)
        try:
            if options.plain_softmax and not _agree(reference, candidate, (query, key, value), tried):
                reasons.append("it differs from plain attention")
        except (RuntimeError, TypeError, ValueError) as error:
            # The pass must go on. After one that is cut short, FSDP would load a checkpoint into copies.
            reasons.append(summarize(error))
        return reference(query, key, value, options)

    with torch.no_grad():
        forward(row, attend)
    return next(iter(reasons), None)


@torch.enable_grad()
def _agree(reference: Attend, candidate: Attend, like: tuple[Tensor, ...], options: AttentionOptions) -> bool:
    """Return whether both give the same output and gradients, on states shaped `like` those of `Attend`.

    The states are random, because real ones can have gradients that are all rounding.
    """
    query, key, value = states = [torch.randn_like(each).requires_grad_() for each in like]
    outputs = [attend(query, key, value, options) for attend in (reference, candidate)]
    grad_output = torch.randn_like(outputs[0])
    expected, found = ([output, *torch.autograd.grad(output, states, grad_output)] for output in outputs)
    pairs = zip(expected, found, strict=True)
    return all((actual - wanted).norm() < _TOLERANCE * wanted.norm() for wanted, actual in pairs)
