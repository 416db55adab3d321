"""Carries the state of convolutional and linear-attention layers from a prefix into what continues it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from judgeloop_common.model.recurrence import Convolution, DeltaRule
from judgeloop_trainer.learner.packing import Layout, row_indices

_CHUNK = 64
"""The delta rule pads to a multiple of this many tokens in any case."""


@dataclass(frozen=True)
class _Stretch:
    """Tokens of the row, from `start` up to `end`, inside which nothing branches off."""

    start: int
    end: int
    continues: int | None
    """The `end` of the stretch whose last state is this one's first."""

    def __len__(self) -> int:
        return self.end - self.start


class RowRecurrence:
    """The `Recurrence` of a packed row. Gradients flow back through the states that it carries."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout = layout
        self._device = device
        self._starts: list[int] = np.cumsum([0, *(length for length, _ in layout)]).tolist()
        self._zero = self._starts[-1]
        """The index of the token of zeros that `_take` puts after the row."""
        self._convolution_orders: dict[int, tuple[Tensor, Tensor]] = {}

    def convolve(self, layer: int, states: Tensor, width: int, convolution: Convolution) -> Tensor:
        """Convolve once, over a row in which each segment follows a copy of its prefix's last tokens."""
        if width not in self._convolution_orders:
            self._convolution_orders[width] = self._convolution_order(width - 1)
        order, own = self._convolution_orders[width]
        return convolution(_take(states.mT, order).mT).mT.index_select(1, own).mT

    def scan(self, inputs: Sequence[Tensor], rule: DeltaRule) -> Tensor:
        """Run the rule on one batch of stretches after another, each from the states of earlier ones."""
        batches, order, own = self._scan_order
        sizes = [len(batch) * len(batch[0]) for batch in batches]
        inputs_by_batch = zip(*(_take(each, order)[0].split(sizes) for each in inputs), strict=True)
        states: dict[int, Tensor] = {}
        outputs = []
        for batch, flat in zip(batches, inputs_by_batch, strict=True):
            earlier = [states[stretch.continues] for stretch in batch if stretch.continues is not None]
            padded = [each.unflatten(0, (len(batch), -1)) for each in flat]
            output, last = rule(padded, torch.stack(earlier) if earlier else None)
            states.update(zip((stretch.end for stretch in batch), last.unbind(), strict=True))
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs).index_select(0, own)[None]

    def _convolution_order(self, reach: int) -> tuple[Tensor, Tensor]:
        """Return the row's indices with `reach` more before each segment, and where its own then stand."""
        order, is_own = [], []
        for segment, (length, prefix) in enumerate(self._layout):
            seen = row_indices(self._layout, [*prefix, (segment, length)])[-(length + reach) :]
            order.append(np.pad(seen, (length + reach - len(seen), 0), constant_values=self._zero))
            is_own.append(np.arange(length + reach) >= reach)
        return self._tensor(np.concatenate(order)), self._tensor(np.flatnonzero(np.concatenate(is_own)))

    @cached_property
    def _scan_order(self) -> tuple[list[list[_Stretch]], Tensor, Tensor]:
        """The batches, the row's indices in their order and with their padding, and where each token is."""
        batches = [batch for level in self._stretches_by_depth() for batch in _of_like_length(level)]
        order = np.concatenate(
            [
                np.pad(
                    np.arange(each.start, each.end),
                    (0, len(batch[0]) - len(each)),
                    constant_values=self._zero,
                )
                for batch in batches
                for each in batch
            ]
        )
        return batches, self._tensor(order), self._tensor(np.argsort(order)[: self._zero])

    def _stretches_by_depth(self) -> list[list[_Stretch]]:
        """Cut the segments wherever another branches off, and sort them by how many stretches come before."""
        branches = {
            self._starts[segment]: self._starts[prefix[-1][0]] + prefix[-1][1] if prefix else None
            for segment, (_, prefix) in enumerate(self._layout)
        }
        cuts = sorted({*self._starts, *filter(None, branches.values())})
        depths: dict[int | None, int] = {None: -1}
        levels = defaultdict(list)
        for start, end in pairwise(cuts):
            stretch = _Stretch(start, end, continues=branches.get(start, start))
            depths[end] = depths[stretch.continues] + 1
            levels[depths[end]].append(stretch)
        return [levels[depth] for depth in sorted(levels)]

    def _tensor(self, indices: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(indices).to(self._device)


def _of_like_length(stretches: list[_Stretch]) -> Iterator[list[_Stretch]]:
    """Yield batches that begin with their longest stretch, and that padding to it at most doubles."""
    batch: list[_Stretch] = []
    for stretch in sorted(stretches, key=len, reverse=True):
        if batch and len(batch[0]) > max(2 * len(stretch), _CHUNK):
            yield batch
            batch = []
        batch.append(stretch)
    yield batch


def _take(states: Tensor, order: Tensor) -> Tensor:
    """Pick tokens of `states` (1, tokens, ...) by `order`, in which the index after the last gives zeros."""
    return torch.cat([states, torch.zeros_like(states[:, :1])], 1).index_select(1, order)
