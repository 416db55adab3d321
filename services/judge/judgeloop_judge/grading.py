"""Defines what a grader is given, and the three ways in which it can end: a Grade, Rejected or Failed."""

import asyncio
import math
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from judgeloop_common.v1 import judge_pb2 as pb

T = TypeVar("T")

_FAILURES_MILDEST_FIRST = (pb.FAILURE_NO_VERDICT, pb.FAILURE_UNAVAILABLE, pb.FAILURE_PERMANENT)


def is_absent(value: Any) -> bool:
    """Return whether a cell is empty, however its export spells that. pandas has NaN for it."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value in (None, [], {}) or (isinstance(value, float) and math.isnan(value))


@dataclass(frozen=True)
class JudgeRow:
    """A row of data as the judge receives it. `extra` holds the fields besides its prompt and reference."""

    prompt: str
    reference: str | None
    extra: Mapping[str, Any]
    images: Sequence[bytes] = ()
    dropout_seed: int | None = 0
    """With the row, this decides which criteria a rubric's dropout leaves out. None keeps them all."""
    original: Mapping[str, Any] = field(default_factory=dict)
    """The row's cells that the other fields lack or have in another form. See `original_json`."""

    def __post_init__(self) -> None:
        if is_absent(self.reference):
            object.__setattr__(self, "reference", None)

    def get(self, *names: str) -> Any:
        """Return the first of these fields that is not empty. Exports differ in their keys' letter case."""
        fields = {key.lower(): value for key, value in self.extra.items() if not is_absent(value)}
        if self.reference is not None:
            fields["reference"] = self.reference
        return next((fields[name.lower()] for name in names if name.lower() in fields), None)


@dataclass(frozen=True)
class ResponseGroup:
    """The responses of one request, which all answer the same row."""

    row: JudgeRow
    responses: Sequence[pb.Response]
    fresh: bool = False
    """If set, the model is asked again even if its output is cached."""
    keep_order: bool = False
    """If set, a grader that compares the responses shows them in this order, and not shuffled."""
    explain: bool = False
    """If set, the model is asked again, and each call is noted in its input's `explanation`."""
    needed_at: float | None = None
    """Up to this reading of `clock.now()` the caller loses nothing by waiting. None if it did not say."""
    shared_work: dict[object, Any] = field(default_factory=dict)
    """A grader that compares the responses keeps its one call here."""


@dataclass(frozen=True)
class GraderInput:
    """One response to grade, with its row and its group. Whatever is spent on it is added to `usage`."""

    group: ResponseGroup
    index: int
    usage: pb.Usage = field(default_factory=pb.Usage)
    explanation: pb.Explanation = field(default_factory=pb.Explanation)
    vote: int = 0
    """A grader with `votes` grades the response once for each, and each has its own place in the cache."""

    @property
    def row(self) -> JudgeRow:
        return self.group.row

    @property
    def response(self) -> pb.Response:
        return self.group.responses[self.index]


@dataclass(frozen=True)
class Grade:
    """A grader's score, its named components and its reasons. `Judge` makes a `scored` verdict of it."""

    score: float
    components: Mapping[str, float] = field(default_factory=dict)
    rationale: Any = None
    arithmetic: str = ""
    """Lines that show how the score was computed, for `judgeloop ask`."""
    tag_scores: Mapping[str, float] = field(default_factory=dict)
    """A rubric's score by tag. These are components too, which a `weighted` grader passes on."""


class Rejected(Exception):
    """The sample itself cannot be judged. The message is one word, such as content_filter or too_long."""

    def __init__(self, reason: str, said: str = "") -> None:
        super().__init__(reason)
        self.said = said
        """What the provider said about it, if anything."""


class Failed(Exception):
    """There is no score, and `failure` tells the caller whether asking again can help."""

    def __init__(self, failure: pb.Failure.ValueType, reason: str, *, was_answered: bool = False) -> None:
        super().__init__(reason)
        self.failure = failure
        self.was_answered = was_answered
        """The model took the prompt, and only its output was of no use."""


async def gather_to_the_end(work: Iterable[Awaitable[T]]) -> list[T]:
    """Await all of `work` even if some fails, so that a second try finds the others' outputs cached.

    It then raises the most severe of the errors, if there are any.
    """
    results = await asyncio.gather(*work, return_exceptions=True)
    if errors := [result for result in results if isinstance(result, BaseException)]:
        raise max(errors, key=_severity)
    return [result for result in results if not isinstance(result, BaseException)]


def _severity(error: BaseException) -> int:
    """Rank errors: a rejection is the mildest, then each kind of failure, then anything else."""
    if isinstance(error, Rejected):
        return 0
    if isinstance(error, Failed):
        return 1 + _FAILURES_MILDEST_FIRST.index(error.failure)
    return 1 + len(_FAILURES_MILDEST_FIRST)


def add_usage(total: pb.Usage, more: pb.Usage) -> None:
    for descriptor, value in more.ListFields():
        setattr(total, descriptor.name, getattr(total, descriptor.name) + value)
