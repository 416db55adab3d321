"""A weighted rubric, the task's or the row's own."""

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.tasks import Criterion, RubricTask
from judgeloop_judge.case import Case, Grade, Row
from judgeloop_judge.graders.base import Kit
from judgeloop_judge.graders.checklist import Checklist, rubric_score
from judgeloop_judge.graders.criteria import parse_rubric
from judgeloop_judge.graders.prompting import background
from judgeloop_judge.text import select


class Rubric:
    def __init__(self, config: RubricTask, kit: Kit) -> None:
        self._config = config
        self._checklist = Checklist(kit.model(), partial_credit=config.partial_credit, reasons=config.reasons)
        self.fingerprint = self._checklist.fingerprint

    def score_range(self, row: Row) -> tuple[float, float]:
        background(self._config, row, self._config.context)
        criteria = self._criteria(row)
        return rubric_score(criteria, [criterion.weight < 0 for criterion in criteria]), 1

    async def grade(self, case: Case) -> Grade:
        config, criteria = self._config, self._criteria(case.row)
        text = select(case.response.text, config.read)
        grade = await self._checklist.grade(
            criteria, text, background(config, case.row, config.context), case
        )
        if criteria is not config.criteria:  # one row's third criterion has nothing to do with another's
            return grade
        components = {
            criterion.name or f"criterion_{i + 1}": grade.rationale[i]["score"]
            for i, criterion in enumerate(criteria)
        }
        return Grade(grade.score, components, grade.rationale)

    def _criteria(self, row: Row) -> list[Criterion]:
        if (own := row.get("rubric", "rubrics")) is not None:
            return parse_rubric(own)
        if not self._config.criteria:
            raise InputError("The row has no `rubric`, and its task has no `criteria`. Give one of them.")
        return self._config.criteria
