"""From scored groups to rounds: a micro-batch for each rank, under a token budget, and all of like size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from judgeloop_common.model.activations import ROUND_TOKENS
from judgeloop_store.records import Group
from judgeloop_store.tokens import Tokens, Turn, common_length
from judgeloop_trainer.algorithm.base import Algorithm
from judgeloop_trainer.algorithm.batch import Completion, Image, MicroBatch, PromptGroup, Round


@dataclass(frozen=True)
class ScoredGroup:
    """A group with its advantages, ready for the learner."""

    id: int
    advantages: list[float | None]
    """One for each sample. None is a sample outside the loss."""
    lengths: list[int]
    """The lengths of the samples that have an advantage, which all count in the denominator."""
    to_compute: PromptGroup
    """The samples that need a forward pass."""


def with_advantages(groups: Sequence[Group], algorithm: Algorithm) -> list[ScoredGroup]:
    """Ask the algorithm for the groups' advantages, and pick out the samples that it needs computed."""
    scored = []
    computes_zeros = algorithm.needs.zero_advantage_samples
    for group, advantages in zip(groups, algorithm.advantages(groups), strict=True):
        completions, lengths = [], []
        for sample, advantage in zip(group.in_order(), advantages, strict=True):
            if advantage is None:
                continue
            lengths.append(len(sample.tokens))
            if advantage or computes_zeros:
                completion = Completion(
                    tokens=sample.tokens,
                    sampler_logprobs=sample.logprobs,
                    advantage=advantage,
                    weight=algorithm.token_weight(len(sample.tokens)),
                    turns=sample.turns,
                    token_values=algorithm.token_values(group, sample),
                )
                completions.append(completion)
        scored.append(ScoredGroup(group.id, advantages, lengths, prompt_group(group, completions)))
    return scored


def prompt_group(group: Group, completions: list[Completion]) -> PromptGroup:
    """Put the completions under the longest prompt that they share, with the images that they show."""
    if not completions:
        return PromptGroup(group.prompt_ids, [])
    shared = _under_shared_prompt(group.prompt_ids, completions)
    contexts = [shared.prompt, *(turn.given for each in shared.completions for turn in each.turns)]
    shown = {image for tokens in contexts for image in group.image_table.shown_in(tokens)}
    return replace(shared, images={each.placeholder_id: Image(each.read(), each.tokens) for each in shown})


def _under_shared_prompt(prompt: Tokens, completions: list[Completion]) -> PromptGroup:
    """Episodes share more than the row's prompt, or less: the tools, and mostly the first observation."""
    if not completions[0].turns:
        return PromptGroup(prompt, completions)
    firsts = [completion.turns[0] for completion in completions]
    contexts = [np.concatenate([prompt[: first.keep], first.given]) for first in firsts]
    shared = min(common_length(contexts[0], context) for context in contexts)
    rebased = [
        replace(completion, turns=[Turn(shared, context[shared:], first.sampled), *completion.turns[1:]])
        for completion, first, context in zip(completions, firsts, contexts, strict=True)
    ]
    return PromptGroup(contexts[0][:shared], rebased)


class RoundPacker:
    """Fills a micro-batch of at most `budget` tokens for each rank, as groups arrive.

    Without a budget no group is cut, however large. The learner then cuts what does not fit its memory.
    """

    def __init__(self, budget: int | None, ranks: int) -> None:
        self._budget = budget or ROUND_TOKENS
        self._cuts_groups = budget is not None
        self._open: Round = [[] for _ in range(ranks)]

    def add(self, group: PromptGroup) -> list[Round]:
        """Return the rounds that are now full. One is full when another group like this would not fit."""
        full = []
        for part in self._split(group):
            if not self._fits(part):
                full += self.flush()
            min(self._open, key=_size).append(part)
            if not self._fits(part):
                full += self.flush()
        return full

    def flush(self) -> list[Round]:
        """Close the open round, evened out over the ranks, and return it unless it is empty."""
        closed, self._open = self._open, [[] for _ in self._open]
        while _even_out(max(closed, key=_size), min(closed, key=_size)):
            pass
        return [closed] if any(closed) else []

    def _fits(self, part: PromptGroup) -> bool:
        has_idle_rank = not all(self._open)
        return has_idle_rank or min(map(_size, self._open)) + part.size <= self._budget

    def _split(self, group: PromptGroup) -> list[PromptGroup]:
        """Cut a group over the budget into parts, each of which pays for the prompt again."""
        parts: list[PromptGroup] = []
        for completion in group.completions:
            if not parts or (self._cuts_groups and parts[-1].size + completion.size > self._budget):
                parts.append(replace(group, completions=[]))
            parts[-1].completions.append(completion)
        return parts


def imbalance(round: Round) -> float:
    """Return the share of the ranks' time that goes to waiting for the one with the most tokens."""
    sizes = [_size(micro_batch) for micro_batch in round]
    return 1 - sum(sizes) / (len(sizes) * max(sizes))


def _even_out(heavy: MicroBatch, light: MicroBatch) -> bool:
    """Move the one sample that shortens the round most, and return whether any does."""
    heavy_size, light_size = _size(heavy), _size(light)
    in_light = {id(group.prompt): group for group in light}

    def longest_after(group: PromptGroup, completion: Completion) -> int:
        freed = completion.size + (len(group.prompt) if len(group.completions) == 1 else 0)
        added = completion.size + (0 if id(group.prompt) in in_light else len(group.prompt))
        return max(heavy_size - freed, light_size + added)

    moves = [(group, completion) for group in heavy for completion in group.completions]
    best = min(moves, key=lambda move: longest_after(*move), default=None)
    if best is None or longest_after(*best) >= heavy_size:
        return False
    group, completion = best
    group.completions = [other for other in group.completions if other is not completion]
    heavy[:] = [other for other in heavy if other.completions]
    if same_prompt := in_light.get(id(group.prompt)):
        same_prompt.completions.append(completion)
    else:
        light.append(replace(group, completions=[completion]))
    return True


def _size(micro_batch: MicroBatch) -> int:
    return sum(group.size for group in micro_batch)
