"""Grades against a weighted rubric, which is the task's or the row's own."""

import re
from dataclasses import replace
from typing import Any

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.tasks import Criterion, RubricTask
from judgeloop_judge.graders.base import GraderContext
from judgeloop_judge.graders.checklist import Checklist
from judgeloop_judge.graders.criteria import (
    decoded,
    parse_rubric,
    require_gradable,
    with_points_column,
    with_written_points,
)
from judgeloop_judge.graders.prompting import background
from judgeloop_judge.graders.rubric_score import dropped_criteria, rubric_score, tag_scores, without
from judgeloop_judge.grading import Grade, GraderInput, JudgeRow
from judgeloop_judge.text import select

RUBRIC_FIELDS = ("rubric", "rubrics")
_OTHER_FIELDS = (
    *("rubric_items", "rubric_list", "score_rubric", "checklist", "criteria", "requirements"),
    *("reward_model.rubrics", "prompt_metadata.rubrics"),
)
"""Public data sets keep a rubric in these. They could hold other things, so they never replace `criteria`."""
_MAX_PARSED = 256


class RubricGrader:
    """Finds the rubric that applies to a row, and scores the response against it with a `Checklist`."""

    def __init__(self, config: RubricTask, context: GraderContext) -> None:
        self._config = config
        self._criteria = _named(with_written_points(config.criteria, "The task's `criteria`"), "criterion")
        self._extra = _named(
            with_written_points(config.extra_criteria, "The task's `extra_criteria`"), "extra_criterion"
        )
        if self._criteria:
            require_gradable([*self._criteria, *self._extra], "The task's rubric")
        self._fields = _fields_to_try(config)
        self._parsed: dict[str, list[Criterion]] = {}
        self._checklist = Checklist(
            context.model(), partial_credit=config.partial_credit, reasons=config.reasons
        )
        self.fingerprint = self._checklist.fingerprint

    def score_range(self, row: JudgeRow) -> tuple[float, float]:
        background(self._config, row, self._config.context)
        criteria = self.criteria(row)
        criteria = without(criteria, self._dropped(criteria, row))
        only_faults_hold = [float(criterion.weight < 0) for criterion in criteria]
        return rubric_score(criteria, only_faults_hold), 1

    def criteria(self, row: JudgeRow) -> list[Criterion]:
        """Return the rubric that applies to the row. Only the recipe's own criteria have names."""
        return self._with_tag_rules(self._rows_own(row) or [*self._criteria, *self._extra])

    async def grade(self, inputs: GraderInput) -> Grade:
        config, criteria = self._config, self.criteria(inputs.row)
        text = select(inputs.response.text, config.read)
        grade = await self._checklist.grade(
            criteria,
            text,
            background(config, inputs.row, config.context),
            inputs,
            self._dropped(criteria, inputs.row),
        )
        # One row's third criterion has nothing to do with another's, so only the task's are components.
        marks = [result["score"] for result in grade.rationale]
        named = {each.name: mark for each, mark in zip(criteria, marks, strict=True) if each.name}
        return replace(grade, components=named, tag_scores=tag_scores(criteria, marks))

    def _with_tag_rules(self, criteria: list[Criterion]) -> list[Criterion]:
        """Apply `required_tags` and `group_by`. A criterion's own `group` wins over its tags."""
        required_tags, prefix = set(self._config.required_tags), self._config.group_by
        if not (required_tags or prefix):
            return criteria
        changed = []
        for criterion in criteria:
            groups = (tag for tag in criterion.tags if prefix and tag.startswith(f"{prefix}:"))
            required = criterion.required or not required_tags.isdisjoint(criterion.tags)
            group = criterion.group or next(groups, None)
            changed.append(criterion.model_copy(update={"required": required, "group": group}))
        return changed

    def _dropped(self, criteria: list[Criterion], row: JudgeRow) -> set[int]:
        """The mask depends on the row and not on the response, so a group has one however it is sent."""
        if not self._config.dropout or row.dropout_seed is None:
            return set()
        seed = f"{row.dropout_seed} {row.prompt}"
        return dropped_criteria(criteria, self._config.dropout, seed, exempt=len(self._extra))

    def _rows_own(self, row: JudgeRow) -> list[Criterion] | None:
        """Return the row's rubric followed by the extra criteria, or None if the task's `criteria` apply."""
        for field in self._fields:
            if (rubric := _look_up(row, field)) is not None:
                return self._parse(_with_points(rubric, row, field), field)
        if not self._criteria:
            raise InputError(
                f"The row has no `{self._fields[0]}`, and its task has no `criteria`. Give one of them, "
                "or name the field that holds the row's rubric in `rubric_field`."
            )
        return None

    def _parse(self, rubric: Any, field: str) -> list[Criterion]:
        """Parse a row's rubric once for its whole group. That takes longer than all else a sample needs."""
        key = repr(rubric)
        if key not in self._parsed:
            if len(self._parsed) == _MAX_PARSED:
                del self._parsed[next(iter(self._parsed))]
            self._parsed[key] = parse_rubric(rubric, field, self._extra)
        return list(self._parsed[key])


def _fields_to_try(config: RubricTask) -> tuple[str, ...]:
    match config.rubric_field:
        case "none":
            return ()
        case "auto" if not config.criteria:
            return (*RUBRIC_FIELDS, *_OTHER_FIELDS)
        case "auto" | "rubric":
            return RUBRIC_FIELDS
        case field:  # the trainer folds spaces and hyphens in a column's name
            return field, re.sub(r"[\s-]+", "_", field)


def _look_up(row: JudgeRow, path: str) -> Any:
    """Return a field of the row, or one inside it such as `info.rubric`. The outer one may be JSON text."""
    outer, _, inner = path.partition(".")
    if (value := row.get(path)) is not None or not inner:
        return value
    nested = decoded(row.get(outer), f"The row's `{outer}`")
    return _look_up(JudgeRow("", None, nested), inner) if isinstance(nested, dict) else None


def _with_points(rubric: Any, row: JudgeRow, field: str) -> Any:
    """Join the rubric with a parallel column of points.

    One called just `points` could be about something else.
    """
    where = f"The row's `{field}`"
    names = [f"{stem}_{word}" for stem in (field, field.removesuffix("s")) for word in ("weights", "points")]
    if (points := row.get(*names)) is not None:
        return with_points_column(rubric, points, where)
    if field in (*RUBRIC_FIELDS, *_OTHER_FIELDS) and (points := row.get("weights", "points")) is not None:
        return with_points_column(rubric, points, where, only_if_it_fits=True)
    return rubric


def _named(criteria: list[Criterion], stem: str) -> list[Criterion]:
    return [
        criterion.model_copy(update={"name": criterion.name or f"{stem}_{number}"})
        for number, criterion in enumerate(criteria, 1)
    ]
