"""Packs a micro-batch into one row without padding: [prompt | completion | completion | next prompt | ...].

The row is a forest of segments. Each segment continues a prefix that is made of earlier segments, so what
sequences have in common is computed once. A prompt of 3 tokens with completions of 5 and 2 tokens becomes:

    segment 0   3 tokens   continues nothing
    segment 1   4 tokens   continues [(0, 3)]
    segment 2   1 token    continues [(0, 3)]

A sequence's last token is left out, because its output predicts nothing. An episode's turns extend one
segment for as long as each context keeps all of the last. Where one keeps less, a new segment branches off.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from judgeloop_store.tokens import Tokens, Turn
from judgeloop_trainer.algorithm.batch import Completion, Image, PromptGroup

SegmentPath = list[tuple[int, int]]
"""A sequence of tokens, as pairs of a segment's number and how many of its first tokens are taken."""
Layout = list[tuple[int, SegmentPath]]
"""For each segment of a row, its length and the prefix that it continues."""


@dataclass(frozen=True)
class PackedRow:
    """A micro-batch as the model takes it. The targets are the sampled tokens, which carry the loss."""

    input_ids: Tensor
    """The shape is (1, tokens). Where an image stands, the ids are its negative placeholder id."""
    position_ids: Tensor
    """Each token's position in its own sequence, as (1, tokens)."""
    layout: Layout
    sequences: list[SegmentPath]
    """The whole sequences in the row. Between them they hold every predictor."""
    predictors: Tensor
    """For each target, the index in the row of the token whose output predicts it, as (targets,)."""
    targets: Tensor
    """The tokens of all completions, one completion after the other, as (targets,)."""
    completions: list[Completion]
    images: list[Mapping[int, Image]]
    """For each sequence, its images by placeholder id."""
    checkpointing: bool = False
    """Whether its activations are computed again in the backward pass, and not kept."""
    dummy_passes: int = 0
    """If each sequence takes a pass of its own, how many more passes another rank makes for its row."""


def row_indices(layout: Layout, path: SegmentPath) -> NDArray[np.int64]:
    """Return the indices in the row of a sequence's tokens, as (sequence tokens,)."""
    starts = np.cumsum([0, *(length for length, _ in layout)])
    return np.concatenate([starts[segment] + np.arange(count) for segment, count in path])


def path_length(path: SegmentPath) -> int:
    return sum(count for _, count in path)


def pack(groups: list[PromptGroup], device: torch.device) -> PackedRow:
    """Pack the groups into one row on `device`, in which each group's prompt stands once."""
    row = _RowBuilder()
    images: list[Mapping[int, Image]] = []
    for group in groups:
        prompt = row.add_segment([], group.prompt)
        for completion in group.completions:
            row.add_completion(prompt, completion)
        new_sequences = len(row.sequences) - len(images)
        images += [group.images] * new_sequences
    completions = [completion for group in groups for completion in group.completions]

    def joined(arrays: list[Tokens] | list[NDArray[np.int64]]) -> Tensor:
        return torch.from_numpy(np.concatenate(arrays, dtype=np.int64)).to(device)

    return PackedRow(
        input_ids=joined(row.inputs)[None],
        position_ids=joined(row.positions)[None],
        layout=row.layout,
        sequences=row.sequences,
        predictors=joined(row.predictors),
        targets=joined([completion.tokens for completion in completions]),
        completions=completions,
        images=images,
    )


@dataclass
class _RowBuilder:
    """Collects a row's segments. `inputs`, `positions` and `layout` have one entry for each."""

    inputs: list[Tokens] = field(default_factory=list)
    positions: list[NDArray[np.int64]] = field(default_factory=list)
    predictors: list[NDArray[np.int64]] = field(default_factory=list)
    layout: Layout = field(default_factory=list)
    sequences: list[SegmentPath] = field(default_factory=list)
    starts: list[int] = field(default_factory=lambda: [0])
    """The index in the row at which each segment starts, and last that at which the next one will."""

    def add_segment(self, prefix: SegmentPath, tokens: Tokens) -> SegmentPath:
        """Append `tokens` as a segment that continues `prefix`, and return the path through both."""
        if not len(tokens):
            return prefix
        self.inputs.append(tokens)
        self.positions.append(path_length(prefix) + np.arange(len(tokens)))
        self.layout.append((len(tokens), prefix))
        self.starts.append(self.starts[-1] + len(tokens))
        return [*prefix, (len(self.layout) - 1, len(tokens))]

    def add_completion(self, prompt: SegmentPath, completion: Completion) -> None:
        """Append all of a completion's turns, and note which tokens predict its sampled ones."""
        only_turn = Turn(
            keep=path_length(prompt), given=completion.tokens[:0], sampled=len(completion.tokens)
        )
        turns = completion.turns or [only_turn]
        replies = np.split(completion.tokens, np.cumsum([turn.sampled for turn in turns[:-1]], dtype=int))
        prefix = _truncate(prompt, turns[0].keep)
        pending: list[Tokens] = []  # the tokens that extend `prefix`, which will be the row's next segment
        for turn, reply, next_turn in zip(turns, replies, [*turns[1:], None], strict=True):
            context_length = turn.keep + len(turn.given)
            pending += [turn.given, reply]
            self.predictors.append(self._reply_predictors(prefix, context_length, len(reply)))
            ends_sequence = next_turn is None or next_turn.keep < context_length + len(reply)
            if ends_sequence:
                sequence = self.add_segment(prefix, np.concatenate(pending)[:-1])  # the last predicts nothing
                self.sequences.append(sequence)
                prefix = _truncate(sequence, next_turn.keep if next_turn else 0)
                pending = []

    def _reply_predictors(
        self, prefix: SegmentPath, context_length: int, reply_length: int
    ) -> NDArray[np.int64]:
        """Return the index in the row of the token before each of a reply's, as (reply tokens,).

        The reply will stand in the row's next segment, which continues `prefix`.
        """
        positions = np.arange(context_length - 1, context_length + reply_length - 1)
        indices = self.starts[-1] + positions - path_length(prefix)
        if context_length == path_length(prefix):  # the reply opens the segment, straight after the prefix
            last_segment, count = prefix[-1]
            indices[0] = self.starts[last_segment] + count - 1
        return indices


def _truncate(path: SegmentPath, length: int) -> SegmentPath:
    """Return the path of a sequence's first `length` tokens."""
    kept = []
    for segment, count in path:
        if length > 0:
            kept.append((segment, min(count, length)))
        length -= count
    return kept
