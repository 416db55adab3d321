"""A weighted rubric: the points of the criteria that are met, over the sum of the positive points."""

import math
from collections.abc import Sequence
from typing import Any

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.tasks import Criterion, RubricTask
from judgeloop_judge import schemas
from judgeloop_judge.backends.base import Query
from judgeloop_judge.case import Case, Grade, Row
from judgeloop_judge.graders.base import Kit
from judgeloop_judge.graders.criteria import parse_rubric
from judgeloop_judge.graders.prompting import GROUND_RULES, MARKS, background, sections
from judgeloop_judge.text import fence, select

_INSTRUCTIONS = (
    "You check a response against numbered criteria. Take each criterion on its own, and say whether it "
    "holds for the response. A criterion may describe a fault: say whether it holds, even if that is bad."
)
_PARTIAL = ' Say "partly" when the response does some of what a criterion asks, in specific terms.'
_REASONS = " Give a one-sentence reason before each mark."
_STATEMENT = "Reply: {response}\n\nIs this statement true? {criterion}"
_QUESTION = "Reply: {response}\n\n{criterion}"


def rubric_score(criteria: Sequence[Criterion], marks: Sequence[float]) -> float:
    earned = math.fsum(criterion.weight * mark for criterion, mark in zip(criteria, marks, strict=True))
    return earned / math.fsum(max(criterion.weight, 0) for criterion in criteria)


class Rubric:
    def __init__(self, config: RubricTask, kit: Kit) -> None:
        self._config = config
        self._model = kit.model()
        self._instructions = (
            f"{_INSTRUCTIONS}{_PARTIAL * config.partial_credit}{_REASONS * config.reasons} {GROUND_RULES}"
        )
        prompts = self._instructions if self._model.writes else [_STATEMENT, _QUESTION]
        self.fingerprint = [self._model.identity, prompts]

    def score_range(self, row: Row) -> tuple[float, float]:
        background(self._config, row, self._config.context)
        criteria = self._criteria(row)
        return rubric_score(criteria, [criterion.weight < 0 for criterion in criteria]), 1

    async def grade(self, case: Case) -> Grade:
        return await self.grade_text(select(case.response.text, self._config.read), case)

    async def grade_text(self, text: str, case: Case) -> Grade:
        criteria = self._criteria(case.row)
        if not text.strip():
            marks = [{"score": 0.0, "reason": "There is no answer."}] * len(criteria)
        elif self._model.writes:
            marks = await self._written_marks(criteria, text, case)
        else:
            marks = await self._estimated_marks(criteria, text, case)
        scores: list[Any] = [mark["score"] for mark in marks]
        # A row's own third criterion has nothing to do with another's, so only the task's are components.
        named = criteria if criteria is self._config.criteria else []
        return Grade(
            rubric_score(criteria, scores),
            {criterion.name or f"criterion_{i + 1}": scores[i] for i, criterion in enumerate(named)},
            [{"criterion": c.text, "weight": c.weight} | m for c, m in zip(criteria, marks, strict=True)],
        )

    def _criteria(self, row: Row) -> list[Criterion]:
        if (own := row.get("rubric", "rubrics")) is not None:
            return parse_rubric(own)
        if not self._config.criteria:
            raise InputError("The row has no `rubric`, and its task has no `criteria`. Give one of them.")
        return self._config.criteria

    async def _written_marks(self, criteria: list[Criterion], text: str, case: Case) -> list[dict[str, Any]]:
        config = self._config
        listed = {"Criteria": "\n".join(f"criterion_{i}: {c.text}" for i, c in enumerate(criteria, 1))}
        about_row = background(config, case.row, config.context)
        holds = schemas.one_of(mark for mark in MARKS if config.partial_credit or mark != "partly")
        mark = schemas.record(({"reason": schemas.TEXT} if config.reasons else {}) | {"holds": holds})
        query = Query(
            self._instructions,
            sections(listed | about_row),
            f"# Response\n{fence('response', text)}",
            schemas.numbered(criterion=(len(criteria), mark)),
        )
        verdict = await self._model.write(query, case)
        marks = [verdict[f"criterion_{i + 1}"] for i in range(len(criteria))]
        return [{"score": MARKS[mark["holds"]], "reason": mark.get("reason")} for mark in marks]

    async def _estimated_marks(
        self, criteria: list[Criterion], text: str, case: Case
    ) -> list[dict[str, Any]]:
        about_row = background(self._config, case.row, self._config.context)
        preamble = "".join(f"{title}: {part}\n\n" for title, part in about_row.items() if part != "")
        questions = [
            preamble
            + (_QUESTION if c.text.rstrip().endswith("?") else _STATEMENT).format(
                response=text, criterion=c.text
            )
            for c in criteria
        ]
        return [{"score": p, "reason": None} for p in await self._model.estimate(questions, case)]
