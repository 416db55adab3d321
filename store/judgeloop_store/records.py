"""What flows through a run: a row becomes a group of samples, and each sample gets a verdict."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, Self

import numpy as np

from judgeloop_common.v1 import judge_pb2
from judgeloop_store.images import ContextImage, ImageTable
from judgeloop_store.tokens import Logprobs, Tokens, Turn

VALIDATION_EPOCH = -1
"""Every validation has the same seeds, so that its changes come from the policy and not from chance."""

Usage = dict[str, float]
Ending = Literal["answer", "done", "turns", "tokens", "context", "time", "failed"]
"""The policy gave its answer, the environment was done, a limit was reached, or there is no reward."""


def usage_from_proto(usage: judge_pb2.Usage) -> Usage:
    return {descriptor.name: value for descriptor, value in usage.ListFields()}


@dataclass(frozen=True)
class Verdict:
    """The result of grading one sample. For an episode it includes the environment's reward."""

    status: str
    """One of `scored`, `rejected` (the sample's own fault) and `failed` (there is no score)."""
    score: float | None
    """None when the sample is masked: it failed, or it was rejected under a task that masks those."""
    components: dict[str, float] = field(default_factory=dict)
    rationale: Any = None
    reason: str = ""
    usage: Usage = field(default_factory=dict)

    @classmethod
    def from_proto(cls, verdict: judge_pb2.Verdict, *, mask_rejected: bool) -> Self:
        status = judge_pb2.VerdictStatus.Name(verdict.status).removeprefix("VERDICT_STATUS_").lower()
        counts = status == "scored" or (status == "rejected" and not mask_rejected)
        return cls(
            status=status,
            score=verdict.score if counts else None,
            components=dict(verdict.components),
            rationale=json.loads(verdict.rationale_json or "null"),
            reason=verdict.reason,
            usage=usage_from_proto(verdict.usage),
        )


@dataclass(frozen=True)
class Outcome:
    """How an episode in an environment went."""

    ending: Ending
    reward: float = 0
    components: dict[str, float] = field(default_factory=dict)
    messages: list[dict[str, Any]] = field(default_factory=list)
    """All the messages that followed the row's prompt."""
    reason: str = ""
    """Why the episode failed, if it did."""
    images_judged: int = 0
    """How many of the sample's images, the last ones, its transcript numbers."""


@dataclass
class Sample:
    """One answer of the policy to a row, or one episode. In supervised tuning it is the row's own answer."""

    index: int
    version: int
    """The policy version that sampled its oldest token."""
    tokens: Tokens
    """The tokens that the policy sampled, over all turns."""
    logprobs: Logprobs
    """The engine's logprob of each token. It is empty for a row's own answer."""
    truncated: bool
    text: str
    """The answer, or an episode's transcript."""
    turns: Sequence[Turn] = ()
    outcome: Outcome | None = None
    """How its episode went. A single-turn sample has no outcome, and no `turns`."""
    verdict: Verdict | None = None
    images: Sequence[ContextImage] = ()
    """The images in an episode's observations."""

    @property
    def judged_images(self) -> Sequence[ContextImage]:
        return self.images[len(self.images) - self.outcome.images_judged :] if self.outcome else ()

    @property
    def lacks_episode(self) -> bool:
        """Whether the environment failed to play it, so that it has no tokens."""
        return self.outcome is not None and self.outcome.ending == "failed"

    @property
    def reward(self) -> float | None:
        return self.verdict.score if self.verdict else None

    @property
    def judge_score(self) -> float | None:
        """What another judge can be compared with: of an episode's reward, the judge's part if it has one."""
        components = self.verdict.components if self.verdict and self.outcome else {}
        return components.get("judge", self.reward)

    @property
    def repetition(self) -> float:
        """The share of its pairs of tokens that have come before in it."""
        pairs = self.tokens[:-1].astype(np.int64) << 32 | self.tokens[1:]
        return 1 - len(np.unique(pairs)) / len(pairs) if len(pairs) else 0.0


@dataclass
class Group:
    """A row and its samples, whose rewards are compared with each other."""

    id: int
    """In training, how many rows were drawn before this one. In validation, the row's index."""
    slot: int
    """Its place in the step. A filtered group's replacement has the same."""
    epoch: int
    row: int
    origin: str
    task: str
    prompt: str
    prompt_ids: Tokens
    reference: str | None
    extra: dict[str, Any]
    messages: list[dict[str, Any]] | None = None
    """The prompt as messages, which an episode goes on from. A single-turn task has none."""
    images: Sequence[ContextImage] = ()
    """The images in the prompt."""
    samples: dict[int, Sample] = field(default_factory=dict)
    original: dict[str, Any] = field(default_factory=dict)
    """The row's cells that reading has taken or changed, for reward functions written for TRL or verl."""

    def __post_init__(self) -> None:
        self.image_table = ImageTable(self.images)
        """The images of the prompt and of the group's episodes, by their placeholder ids."""

    @property
    def has_environment(self) -> bool:
        return self.messages is not None

    @property
    def source(self) -> str:
        """The file or data set that its row came from."""
        return self.origin.rpartition(", row ")[0]

    def sample_id(self, index: int) -> str:
        """Return the name that one of its samples has in the logs of all services."""
        return f"{'val' if self.epoch == VALIDATION_EPOCH else 'train'}-{self.id}-{index}"

    def in_order(self) -> list[Sample]:
        return [self.samples[index] for index in sorted(self.samples)]


class GroupLog(Protocol):
    """Where the collector records each result at once: a rollout log, or a file of `infer` or `eval`."""

    @property
    def path(self) -> Path: ...

    def store_images(self, images: Sequence[ContextImage], /) -> None:
        """Write the files of a sample that is about to be added. A thread calls this, to spare the loop."""

    def add_sample(self, group: Group, sample: Sample, /) -> Sample:
        """Record the sample and add it to the group. Return it as the group now holds it."""

    def add_verdicts(self, group: Group, verdicts: dict[int, Verdict], /) -> None:
        """Record these verdicts, which are keyed by their samples' indices, and give them to the samples."""

    def add_usage(self, usage: Usage, /) -> None:
        """Record what was spent on an attempt that gave no verdict to keep."""
