"""Two sets of scores for the same answers: two judges', or this judge's and a past run's."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

from judgeloop.audit import intervals
from judgeloop.audit.groups import Group
from judgeloop.audit.intervals import Estimate
from judgeloop.audit.pairs import Scores, credits, known, means

_EXAMPLES = 3
_STAGES = 3


@dataclass(frozen=True)
class Stage:
    """Mean scores over some of the groups. `steps` is None unless they are from a run."""

    steps: tuple[int, int] | None
    ours: float
    theirs: float
    difference: Estimate


@dataclass(frozen=True)
class Gap:
    origin: str
    text: str
    ours: float
    theirs: float


@dataclass(frozen=True)
class Comparison:
    same_order: Estimate | None
    """Of the pairs of answers that either side tells apart. One that the other side ties counts half."""
    agreement_lead: Estimate | None
    """Our agreement with the labels less theirs, paired by prompt."""
    overall: Stage
    stages: list[Stage]
    widest: list[Gap]


Paired = tuple[Group, Scores, Scores]


def compare(groups: Sequence[Group], ours: Sequence[Scores], theirs: Sequence[Scores]) -> Comparison | None:
    """On the answers that both have scored. None if there is none."""
    paired: list[Paired] = [
        (group, _where_both(a, b), _where_both(b, a))
        for group, a, b in zip(groups, ours, theirs, strict=True)
    ]
    if not (paired := [(group, a, b) for group, a, b in paired if known(a)]):
        return None
    alike = means(_same_order(a, b) for _, a, b in paired)
    leads = means(
        [x - y for x, y in zip(credits(a, group.preferences), credits(b, group.preferences), strict=True)]
        for group, a, b in paired
    )
    gaps = [
        Gap(answer.origin, answer.text, x, y)
        for group, a, b in paired
        for answer, x, y in zip(group.answers, a, b, strict=True)
        if x is not None and y is not None and abs(x - y) >= 0.005
    ]
    return Comparison(
        same_order=intervals.share(alike) if alike else None,
        agreement_lead=intervals.mean(leads) if leads else None,
        overall=_stage(paired),
        stages=_stages(paired),
        widest=sorted(gaps, key=lambda gap: -abs(gap.ours - gap.theirs))[:_EXAMPLES],
    )


def _where_both(scores: Scores, others: Scores) -> Scores:
    return [None if other is None else score for score, other in zip(scores, others, strict=True)]


def _same_order(a: Scores, b: Scores) -> list[float]:
    pairs = list(combinations(range(len(a)), 2))
    both = zip(credits(a, pairs), credits(b, pairs), strict=True)
    return [1 - abs(x - y) for x, y in both if (x, y) != (0.5, 0.5)]


def _stages(paired: Sequence[Paired]) -> list[Stage]:
    steps = sorted({group.step for group, _, _ in paired if group.step is not None})
    if len(steps) < _STAGES:
        return []
    parts = [steps[len(steps) * i // _STAGES : len(steps) * (i + 1) // _STAGES] for i in range(_STAGES)]
    return [_stage([each for each in paired if each[0].step in part]) for part in parts]


def _stage(paired: Sequence[Paired]) -> Stage:
    steps = [group.step for group, _, _ in paired if group.step is not None]
    ours, theirs = means(known(a) for _, a, _ in paired), means(known(b) for _, _, b in paired)
    difference = intervals.mean([a - b for a, b in zip(ours, theirs, strict=True)])
    return Stage((min(steps), max(steps)) if steps else None, fmean(ours), fmean(theirs), difference)
