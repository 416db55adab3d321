"""Marks a text against criteria, with a model of either kind. Several graders are built on it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from judgeloop_common.recipe.tasks import Criterion
from judgeloop_judge import schemas
from judgeloop_judge.backends.base import Query
from judgeloop_judge.case import Case, Grade
from judgeloop_judge.graders.prompting import GROUND_RULES, MARKS, as_text, sections
from judgeloop_judge.model import Model
from judgeloop_judge.text import fence

_INSTRUCTIONS = (
    "You check a response against numbered criteria. Take each criterion on its own, and say whether it "
    "holds for the response. A criterion may describe a fault: say whether it holds, even if that is bad."
)
_PARTIAL = ' Say "partly" when the response does some of what a criterion asks, in specific terms.'
_REASONS = " Give a one-sentence reason before each mark."
_STATEMENT = "Reply: {response}\n\nIs this statement true? {criterion}"
_QUESTION = "Reply: {response}\n\n{criterion}"

Mark = tuple[float, str | None]
"""How far a criterion holds, from 0 to 1, and why."""


def rubric_score(criteria: Sequence[Criterion], marks: Sequence[float]) -> float:
    """The points of the criteria that are met, over the sum of the positive points."""
    earned = math.fsum(criterion.weight * mark for criterion, mark in zip(criteria, marks, strict=True))
    return earned / math.fsum(max(criterion.weight, 0) for criterion in criteria)


class Checklist:
    def __init__(self, model: Model, *, partial_credit: bool = False, reasons: bool = True) -> None:
        self._model = model
        self._instructions = f"{_INSTRUCTIONS}{_PARTIAL * partial_credit}{_REASONS * reasons} {GROUND_RULES}"
        holds = schemas.one_of(mark for mark in MARKS if partial_credit or mark != "partly")
        self._mark = schemas.record(({"reason": schemas.TEXT} if reasons else {}) | {"holds": holds})
        self.fingerprint = [model.identity, self._instructions if model.writes else [_STATEMENT, _QUESTION]]

    async def grade(
        self, criteria: Sequence[Criterion], text: str, background: Mapping[str, Any], case: Case
    ) -> Grade:
        """The rationale has an entry for each criterion."""
        marks: Sequence[Mark] = [(0.0, "There is no answer.")] * len(criteria)
        if text.strip():
            ask = self._written_marks if self._model.writes else self._estimated_marks
            marks = await ask(criteria, text, background, case)
        rationale = [
            {"criterion": criterion.text, "weight": criterion.weight, "score": score, "reason": reason}
            for criterion, (score, reason) in zip(criteria, marks, strict=True)
        ]
        return Grade(rubric_score(criteria, [score for score, _ in marks]), rationale=rationale)

    async def _written_marks(
        self, criteria: Sequence[Criterion], text: str, background: Mapping[str, Any], case: Case
    ) -> list[Mark]:
        listed = {f"criterion_{i}": criterion.text for i, criterion in enumerate(criteria, 1)}
        query = Query(
            self._instructions,
            sections({"Criteria": "\n".join(map(": ".join, listed.items())), **background}),
            f"# Response\n{fence('response', text)}",
            schemas.numbered(criterion=(len(criteria), self._mark)),
        )
        verdict = await self._model.write(query, case)
        return [(MARKS[verdict[key]["holds"]], verdict[key].get("reason")) for key in listed]

    async def _estimated_marks(
        self, criteria: Sequence[Criterion], text: str, background: Mapping[str, Any], case: Case
    ) -> list[Mark]:
        preamble = "".join(
            f"{title}: {as_text(part)}\n\n" for title, part in background.items() if part != ""
        )
        forms = [_QUESTION if criterion.text.rstrip().endswith("?") else _STATEMENT for criterion in criteria]

        def questions(response: str) -> list[str]:
            return [
                preamble + form.format(response=response, criterion=criterion.text)
                for form, criterion in zip(forms, criteria, strict=True)
            ]

        probabilities = await self._model.estimate(questions(text), case, bare=questions(""))
        return [(probability, None) for probability in probabilities]
