"""What a grader is given, and the three ways in which it can end: a Grade, Rejected or Failed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from judgeloop_common.v1 import judge_pb2 as pb


def is_absent(value: Any) -> bool:
    """However an export spells an empty cell. pandas has NaN for it."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value in (None, [], {}) or (isinstance(value, float) and math.isnan(value))


@dataclass(frozen=True)
class Row:
    prompt: str
    reference: str | None
    extra: Mapping[str, Any]
    images: Sequence[bytes] = ()

    def __post_init__(self) -> None:
        if is_absent(self.reference):
            object.__setattr__(self, "reference", None)

    def get(self, *names: str) -> Any:
        """The first of these fields that is not empty. Exports differ in the letter case of their keys."""
        fields = {key.lower(): value for key, value in self.extra.items() if not is_absent(value)}
        if self.reference is not None:
            fields["reference"] = self.reference
        return next((fields[name.lower()] for name in names if name.lower() in fields), None)


@dataclass(frozen=True)
class Group:
    """What the responses of one request have in common."""

    row: Row
    responses: Sequence[pb.Response]
    fresh: bool = False
    keep_order: bool = False
    shared_work: dict[object, Any] = field(default_factory=dict)
    """Where a grader that compares the responses keeps its one call."""


@dataclass(frozen=True)
class Case:
    """One response to grade. Whatever is spent on it is added to `usage`."""

    group: Group
    index: int
    usage: pb.Usage = field(default_factory=pb.Usage)

    @property
    def row(self) -> Row:
        return self.group.row

    @property
    def response(self) -> pb.Response:
        return self.group.responses[self.index]


@dataclass(frozen=True)
class Grade:
    score: float
    components: Mapping[str, float] = field(default_factory=dict)
    rationale: Any = None


class Rejected(Exception):
    """The sample itself cannot be judged. The message is one word, such as content_filter or too_long."""


class Failed(Exception):
    """There is no score, and `failure` tells the caller whether asking again can help."""

    def __init__(self, failure: pb.Failure.ValueType, reason: str) -> None:
        super().__init__(reason)
        self.failure = failure


def add_usage(total: pb.Usage, more: pb.Usage) -> None:
    for descriptor, value in more.ListFields():
        setattr(total, descriptor.name, getattr(total, descriptor.name) + value)
