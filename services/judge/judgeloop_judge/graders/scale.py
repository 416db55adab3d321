"""A rating from 1 to N, under the user's own prompt."""

from judgeloop_common.errors import InputError, summarize
from judgeloop_common.recipe.tasks import ScaleTask
from judgeloop_common.templates import Sandbox
from judgeloop_judge import schemas
from judgeloop_judge.backends.base import Query
from judgeloop_judge.case import Case, Grade, Row
from judgeloop_judge.graders.base import Kit
from judgeloop_judge.graders.prompting import GROUND_RULES
from judgeloop_judge.text import defuse, fence, select

_INSTRUCTIONS = "You rate a response from 1 (worst) to {levels} (best), as the user describes. Reason first."


class Scale:
    def __init__(self, config: ScaleTask, kit: Kit) -> None:
        self._config = config
        self._model = kit.model()
        self._template = Sandbox().from_string(config.template)
        self._instructions = f"{_INSTRUCTIONS.format(levels=config.levels)} {GROUND_RULES}"
        ratings = schemas.one_of(range(1, config.levels + 1))
        self._schema = schemas.record({"reason": schemas.TEXT, "rating": ratings})
        self.fingerprint = [self._model.identity, self._instructions]

    def score_range(self, row: Row) -> tuple[float, float]:
        self._render(row, "")
        return 0, 1

    async def grade(self, case: Case) -> Grade:
        text = select(case.response.text, self._config.read)
        if not text.strip():
            return Grade(0.0, {"rating": 1}, "There is no answer.")
        fenced = fence("response", text)
        before, found, after = self._render(case.row, fenced).partition(fenced)
        query = Query(self._instructions, before.rstrip(), found + after, self._schema)
        bare = Query(self._instructions, before.rstrip(), after.replace(fenced, ""), self._schema)
        verdict = await self._model.write(query, case, bare)
        rating = verdict["rating"]
        return Grade((rating - 1) / (self._config.levels - 1), {"rating": rating}, verdict["reason"])

    def _render(self, row: Row, response: str) -> str:
        reference = {} if row.reference is None else {"reference": row.reference}
        try:
            return defuse(
                self._template.render(reference, prompt=row.prompt, response=response, extra=row.extra)
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(
                f"The task's template does not render for this row: {summarize(error)}"
            ) from None
