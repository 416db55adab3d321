"""What flows through a run: a row becomes a group of samples, and each sample gets a verdict."""

import json
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from judgeloop_common.v1 import judge_pb2
from judgeloop_trainer.learner.messages import Logprobs, Tokens

Usage = dict[str, float]


def usage_from_proto(usage: judge_pb2.Usage) -> Usage:
    return {descriptor.name: value for descriptor, value in usage.ListFields()}


@dataclass(frozen=True)
class Verdict:
    status: str
    """scored, rejected or failed."""
    score: float | None
    """None when the sample is masked: it failed, or it was rejected under a task that masks those."""
    components: dict[str, float] = field(default_factory=dict)
    rationale: Any = None
    reason: str = ""
    usage: Usage = field(default_factory=dict)

    @classmethod
    def from_proto(cls, verdict: judge_pb2.Verdict, *, mask_rejected: bool) -> Self:
        status = judge_pb2.Outcome.Name(verdict.outcome).removeprefix("OUTCOME_").lower()
        counts = status == "scored" or (status == "rejected" and not mask_rejected)
        return cls(
            status=status,
            score=verdict.score if counts else None,
            components=dict(verdict.components),
            rationale=json.loads(verdict.rationale_json or "null"),
            reason=verdict.reason,
            usage=usage_from_proto(verdict.usage),
        )


@dataclass
class Sample:
    index: int
    version: int
    """Of the policy that sampled its oldest token."""
    tokens: Tokens
    logprobs: Logprobs
    truncated: bool
    text: str
    verdict: Verdict | None = None

    @property
    def reward(self) -> float | None:
        return self.verdict.score if self.verdict else None

    @property
    def repetition(self) -> float:
        """The share of its pairs of tokens that have come before in it."""
        pairs = self.tokens[:-1].astype(np.int64) << 32 | self.tokens[1:]
        return 1 - len(np.unique(pairs)) / len(pairs) if len(pairs) else 0.0


@dataclass
class Group:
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
    samples: dict[int, Sample] = field(default_factory=dict)

    def in_order(self) -> list[Sample]:
        return [self.samples[index] for index in sorted(self.samples)]
