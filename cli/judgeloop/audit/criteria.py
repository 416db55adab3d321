"""Criteria that never tell the answers to a prompt apart, and so never reach the gradient."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from judgeloop.audit.asking import Marks
from judgeloop.audit.findings import Finding
from judgeloop.audit.intervals import Estimate

_ALIKE = 0.02
"""An embedded judge's marks are probabilities, which are never quite equal."""
_ENOUGH = 30
"""After so many prompts without a change, it changes on under a tenth of all prompts, at 95%."""


def constant_criteria(groups: Sequence[Marks]) -> Finding:
    seen: dict[str, list[list[float]]] = defaultdict(list)
    for marks in groups:
        in_group = defaultdict(list)
        for verdict in marks.verdicts.get("first", {}).values():
            for text, score in _marks(verdict.rationale):
                in_group[text].append(score)
        for text, scores in in_group.items():
            seen[text].append(scores)
    if not seen:
        return Finding("criteria", None, "the verdicts list no criteria")
    shared = {
        text: _comparable(scores) for text, scores in seen.items() if len(scores) >= min(2, len(groups))
    }
    if 2 * len(shared) < len(seen) and max(map(len, seen.values())) < _ENOUGH:
        return Finding("criteria", None, _describe_own([scores[0] for scores in seen.values()]))
    constant = {text: scores for text, scores in shared.items() if all(map(_alike, scores))}
    proven = sum(len(seen[text]) >= _ENOUGH for text in constant)
    details = [
        f"{text[:100]!r} averages {fmean(map(fmean, scores)):.2f} on {len(seen[text]):,} prompts"
        for text, scores in constant.items()
    ]
    estimate = Estimate(len(constant), (proven, len(constant)), len(groups))
    return Finding(
        "criteria", estimate, f"of the criteria ({len(shared):,}) never tell answers apart", details
    )


def _marks(rationale: Any) -> Iterator[tuple[str, float]]:
    """At any depth of `weighted` graders. A fault that nobody commits is a guard, and is left out."""
    if isinstance(rationale, dict):
        match rationale:
            case {"criterion": str(text), "score": int(score) | float(score), "weight": int(w) | float(w)}:
                yield from [(text, score)] if w > 0 else []
            case _:
                yield from _marks(list(rationale.values()))
    elif isinstance(rationale, list):
        for part in rationale:
            yield from _marks(part)


def _comparable(scores: list[list[float]]) -> list[list[float]]:
    """Where prompts have one answer each, the answers to all of them are set side by side."""
    several = [some for some in scores if len(some) > 1]
    return several if 2 * len(several) > len(scores) else [[score for some in scores for score in some]]


def _alike(scores: Sequence[float]) -> bool:
    return max(scores) - min(scores) < _ALIKE


def _describe_own(criteria: Sequence[Sequence[float]]) -> str:
    alike = [_alike(scores) for scores in criteria if len(scores) > 1]
    seen = f"; {fmean(alike):.0%} of them mark all of its answers alike" if alike else ""
    return f"each prompt has its own{seen}"
