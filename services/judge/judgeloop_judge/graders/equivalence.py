"""Whether an answer says the same as the reference."""

from judgeloop_common.recipe.tasks import Criterion, EquivalenceTask
from judgeloop_judge.case import Case, Grade, Row
from judgeloop_judge.graders.base import Kit
from judgeloop_judge.graders.checklist import Checklist
from judgeloop_judge.graders.prompting import as_text, background, required
from judgeloop_judge.text import select

_SAME = "The reply commits to one final answer, and that answer means the same as the reference."


class Equivalence:
    def __init__(self, config: EquivalenceTask, kit: Kit) -> None:
        self._config = config
        self._checklist = Checklist(kit.model())
        self.fingerprint = [self._checklist.fingerprint, _SAME]

    def score_range(self, row: Row) -> tuple[float, float]:
        required(row, "reference")
        return 0, 1

    async def grade(self, case: Case) -> Grade:
        text, reference = select(case.response.text, self._config.read), required(case.row, "reference")
        if text.split() == as_text(reference).split():
            return Grade(1.0, rationale="The answer is the reference, word for word.")
        if not any(map(str.isalnum, text)) and any(map(str.isalnum, as_text(reference))):
            return Grade(0.0, rationale="There is no answer.")  # judges are known to pass ":" and "."
        about_row = background(self._config, case.row, ["reference"])
        grade = await self._checklist.grade([Criterion(text=_SAME)], text, about_row, case)
        return Grade(grade.score, rationale=grade.rationale[0]["reason"])
