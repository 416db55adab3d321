"""Fits the weights of a task's parts, and of its rubrics' own criteria, to labelled pairs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from judgeloop.audit.statistics import Table
from judgeloop.task_edits import standalone_parts
from judgeloop.tune.labels import pairs_of
from judgeloop.tune.trials import JudgedPair, Trials
from judgeloop_common.recipe.tasks import Criterion, RubricTask, TaskConfig, WeightedTask
from judgeloop_judge.api import earned_points, rubric_criteria
from judgeloop_store.records import Verdict

_PENALTY = 0.5
"""How strongly a fit is drawn to the present weights."""
_SINGLE_CHANGES = 2
_PARTIAL_CHANGES = (1 / 2, 1 / 4, 1 / 8)
"""Shares of the way to the fitted penalties. Too large a penalty pays an answer for saying less."""
_LEAST_PAIRS = 3
"""A weight stays as it is unless its term differs within this many pairs."""
_DIFFERENT = 0.02
_NEGLIGIBLE = 0.01
_LARGEST = 4
"""No weight ends up above this multiple of the positive weights' sum."""
_ITERATIONS = 1000


@dataclass(frozen=True)
class _Part:
    """A part's terms in the task's score: one for each criterion if those are fitted, or else just one."""

    coefficients: list[float]
    differences: Table
    """The better answer's terms minus the worse one's, [pairs, terms]. NaN where one has no verdict."""
    fits_criteria: bool


def has_weights(config: TaskConfig) -> bool:
    parts = standalone_parts(config).values()
    return len(parts) > 1 or any(len(_own_criteria(part)) > 1 for part in parts)


async def propose_weights(trials: Trials, config: TaskConfig) -> list[TaskConfig]:
    """Return the task with all weights fitted, and then smaller changes in case that fails a probe."""
    blocks, parts = trials.labels.fitting, {}
    for name, part in standalone_parts(config).items():
        weight = config.parts[name].weight if isinstance(config, WeightedTask) else 1
        parts[name] = _terms(part, weight, await trials.score(part, pairs_of(blocks)))
    differences = np.hstack([part.differences for part in parts.values()])
    importance = np.array([1 / len(block) for block in blocks for _ in block])
    complete = np.isfinite(differences).all(axis=1)
    present = np.array([coefficient for part in parts.values() for coefficient in part.coefficients])
    proposals = [config]
    differences, importance = differences[complete], importance[complete]
    best = fit_weights(differences, importance, present)
    for fitted in [
        best,
        *_single_changes(differences, importance, present),
        *(present + share * (best - present) * (best < 0) for share in _PARTIAL_CHANGES),
    ]:
        if (fitted != present).any() and (proposal := _with_weights(config, parts, fitted)) not in proposals:
            proposals.append(proposal)
    return proposals[1:]


def _single_changes(differences: Table, importance: Table, present: Table) -> list[Table]:
    """Fit each weight against all others taken as one, and return the fits that order most pairs rightly."""
    fits = []
    for term in range(len(present)):
        others = np.where(np.arange(len(present)) == term, 0, present)
        if total := others.clip(min=0).sum():
            two = np.column_stack([differences @ others / total, differences[:, term]])
            rest, own = fit_weights(two, importance, np.array([total, present[term]]))
            fits.append(others * (rest / total))
            fits[-1][term] = own
    return sorted(fits, key=lambda fit: -importance @ np.sign(differences @ fit))[:_SINGLE_CHANGES]


def fit_weights(differences: Table, importance: Table, present: Table) -> Table:
    """Fit a Bradley-Terry model to pairs, whose terms differ by `differences`, [pairs, terms].

    No weight changes its sign, though one of 0 may take either. The positive weights keep their sum, and so
    the score keeps its range.
    """
    free = (np.abs(differences) >= _DIFFERENT).sum(axis=0) >= _LEAST_PAIRS
    if free.sum() < 2:
        return present
    spread = np.sqrt(np.average(differences[:, free] ** 2, axis=0, weights=importance))
    fitted = _logistic(differences[:, free] / spread, importance, present[free] * spread) / spread
    old, new = present[free].clip(min=0).sum(), fitted.clip(min=0).sum()
    if not (old and fitted.any()):
        return present
    weights = present.copy()
    if new:
        weights[free] = (fitted / new).clip(min=-_LARGEST) * old
    else:  # the labels ask only for penalties, and say nothing of how the positive weights should differ
        weights[free] = present[free].clip(min=0) - _LARGEST * old * fitted / fitted.min()
    weights[free & (np.abs(weights) < _NEGLIGIBLE * old)] = 0
    return weights


def _logistic(x: Table, importance: Table, present: Table) -> Table:
    """Minimise the log loss by accelerated projected gradient descent (FISTA).

    Only the order of scores matters, so the penalty is on the distance from any multiple of `present`.
    A tenth as much on the distance from 0 keeps the weights finite where the labels can be met perfectly.
    """
    direction = present / (np.linalg.norm(present) or 1)
    low, high = np.where(present > 0, 0, -np.inf), np.where(present < 0, 0, np.inf)
    curvature = np.linalg.eigvalsh((x.T * importance) @ x)[-1] / 4 + 1.1 * _PENALTY
    weights = ahead = np.zeros_like(present)
    for iteration in range(_ITERATIONS):
        wrong = (1 - np.tanh(x @ ahead / 2)) / 2  # the modelled chance that the worse answer wins
        pull = 1.1 * ahead - max(ahead @ direction, 0) * direction
        stepped = (ahead - (_PENALTY * pull - x.T @ (importance * wrong)) / curvature).clip(low, high)
        weights, ahead = stepped, stepped + iteration / (iteration + 3) * (stepped - weights)
    return weights


def _own_criteria(part: TaskConfig) -> list[Criterion]:
    if not (isinstance(part, RubricTask) and part.criteria):
        return []
    return rubric_criteria(part.model_copy(update={"rubric_field": "none"}), None, {})


def _terms(part: TaskConfig, weight: float, judged: Sequence[JudgedPair]) -> _Part:
    """Criteria are fitted only where every row is graded on the recipe's own."""
    criteria = _own_criteria(part)
    scored = [each for pair in judged for each in (pair.better, pair.worse) if each.status == "scored"]
    on_own = all(criterion.name in verdict.components for verdict in scored for criterion in criteria)
    fits_criteria = len(criteria) > 1 and weight > 0 and on_own
    coefficients = [weight]
    if fits_criteria:
        coefficients = [weight * criterion.weight / _positive_points(criteria) for criterion in criteria]
    # What a criterion earns is in proportion to its weight, even if it is required or in a group.
    units = [each.model_copy(update={"weight": -1 if each.weight < 0 else 1}) for each in criteria]

    def terms(verdict: Verdict) -> list[float]:
        if verdict.status != "scored" or verdict.score is None:
            return [math.nan] * len(coefficients)
        if not fits_criteria:
            return [verdict.score]
        return list(map(abs, earned_points(units, [verdict.components[str(each.name)] for each in units])))

    better, worse = np.array([[terms(pair.better), terms(pair.worse)] for pair in judged]).transpose(1, 0, 2)
    return _Part(coefficients, better - worse, fits_criteria)


def _with_weights(config: TaskConfig, parts: dict[str, _Part], fitted: Table) -> TaskConfig:
    remaining: Iterator[float] = iter(fitted.tolist())
    changed = {}
    for name, terms in parts.items():
        part = config.parts[name] if isinstance(config, WeightedTask) else config
        coefficients = [next(remaining) for _ in terms.coefficients]
        weight = sum(max(each, 0) for each in coefficients) if terms.fits_criteria else coefficients[0]
        if not np.allclose(coefficients, terms.coefficients):
            if isinstance(part, RubricTask) and terms.fits_criteria and weight:
                part = _with_shares(part, [each / weight for each in coefficients])
            part = part.model_copy(update={"weight": _rounded(weight)})
        changed[name] = part
    return config.model_copy(update={"parts": changed}) if isinstance(config, WeightedTask) else changed[""]


def _with_shares(rubric: RubricTask, shares: list[float]) -> RubricTask:
    """Give each criterion its share of the points that the rubric had."""
    graded, criteria = _own_criteria(rubric), []
    points = _positive_points(graded)
    for written, criterion, share in zip(
        [*rubric.criteria, *rubric.extra_criteria], graded, shares, strict=True
    ):
        if criterion.weight < 0 and (criterion.required or criterion.group):
            share = min(share, -_NEGLIGIBLE)  # at 0 it would turn from a fault into a condition
        criteria.append(
            written.model_copy(update={"weight": _rounded(share * points), "text": criterion.text})
        )
    count = len(rubric.criteria)
    return rubric.model_copy(update={"criteria": criteria[:count], "extra_criteria": criteria[count:]})


def _positive_points(criteria: Sequence[Criterion]) -> float:
    return sum(max(criterion.weight, 0) for criterion in criteria)


def _rounded(weight: float) -> float:
    return float(f"{weight:z.2g}")
