"""Holds a group's state inside the embedded engine, and draws its samples' next tokens."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from judgeloop_common.model.image_encoder import ImageEncoder, PlacedImages, sequence_positions
from judgeloop_common.model.nucleus import outside_nucleus
from judgeloop_rollout.engines import GroupRequest, Sample
from judgeloop_rollout.engines.embedded.lora import LoraWeights


@dataclass(eq=False)
class DecodingGroup:
    """A request that the engine is decoding: its unfinished samples, their cache and their adapter."""

    request: GroupRequest
    lora: LoraWeights
    deliver: Callable[[Sample | Exception], object]
    every_token: bool = False
    """Whether to also deliver a copy of each unfinished sample as it grows."""
    image_indices: Sequence[Tensor] = ()
    """For each of the request's images, the indices of its tokens in the prompt, as (image tokens,)."""
    cancelled: bool = False
    cache: Any = None
    """The decoder's keys and values. It is None until the prompt has been read."""
    unfinished: list[Sample] = field(init=False)

    def __post_init__(self) -> None:
        self.unfinished = [Sample(index, [], []) for index in range(len(self.request.seeds))]
        # A random stream of its own makes a sample independent of what else is in the batch.
        self._rngs = [random.Random(seed) for seed in self.request.seeds]
        self._first_new_position = 0

    @property
    def generated(self) -> int:
        """The number of tokens that each unfinished sample has."""
        return len(self.unfinished[0].token_ids)

    def next_inputs(self, encoder: ImageEncoder | None) -> tuple[list[int], Tensor, PlacedImages]:
        """Return the tokens of the next forward pass, their positions as (axes, tokens), and their images.

        The tokens are the whole prompt at first, and after that the last token of each unfinished sample.
        """
        if self.generated:
            tokens = [sample.token_ids[-1] for sample in self.unfinished]
            position = self._first_new_position + self.generated - 1
            return tokens, torch.full((1, len(tokens)), position), []
        encoded = map(encoder.encode, self.request.images) if encoder else ()
        placed = list(zip(self.image_indices, encoded, strict=True))
        token_positions = sequence_positions(len(self.request.prompt_ids), placed)
        self._first_new_position = int(token_positions.max()) + 1
        return self.request.prompt_ids, token_positions, placed

    def advance(self, logits: Tensor) -> list[int]:
        """Draw a token for each sample, deliver the samples that end, and return the others' indices.

        `logits` is (unfinished samples, vocabulary), or (1, vocabulary) straight after the prompt.
        """
        request = self.request
        draws = [self._rngs[sample.index].random() for sample in self.unfinished]
        tokens, logprobs = draw_tokens(logits, draws, request.temperature, request.top_p)
        continuing = []
        for index, sample in enumerate(self.unfinished):
            sample.token_ids.append(tokens[index])
            sample.logprobs.append(logprobs[index])
            if request.has_ended(sample.token_ids):
                self.deliver(sample)
            else:
                continuing.append(index)
                if self.every_token:
                    self.deliver(Sample(sample.index, [*sample.token_ids], [*sample.logprobs]))
        self.unfinished = [self.unfinished[index] for index in continuing]
        return continuing


def draw_tokens(
    logits: Tensor, draws: list[float], temperature: float, top_p: float
) -> tuple[list[int], list[float]]:
    """Return a token for each uniform draw in [0, 1), and its logprob after temperature and top-p.

    `logits` is (draws, vocabulary), or (1, vocabulary) if all draws share it. Temperature 0 is greedy.
    The work is done on the logits' device, and only the results leave it.
    """
    logprobs = (logits.float() / (temperature or 1)).log_softmax(-1)
    if temperature and top_p < 1:
        logprobs = logprobs.masked_fill(outside_nucleus(logprobs.exp(), top_p), -torch.inf).log_softmax(-1)
    if logprobs.is_mps:  # it has no float64
        logprobs = logprobs.cpu()
    logprobs = logprobs.expand(len(draws), -1)
    if temperature:
        # Inverse transform sampling: take the first token whose cumulative probability exceeds the draw.
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        points = cumulative.new_tensor(draws)[:, None] * cumulative[:, -1:]  # (draws, 1)
        tokens = torch.searchsorted(cumulative, points, right=True)
    else:
        tokens = logprobs.argmax(-1, keepdim=True)
    return tokens[:, 0].tolist(), logprobs.gather(-1, tokens)[:, 0].tolist()
