"""Grades a whole group in one call. Side by side, a judge tells apart responses that it would rate alike."""

from typing import Any

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.tasks import MAX_CRITERIA, ListwiseTask
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge import schemas
from judgeloop_judge.backends.base import JudgePrompt
from judgeloop_judge.graders.base import GraderContext
from judgeloop_judge.graders.comparing import Shown, distinct_in_random_order, once_for_group, side_by_side
from judgeloop_judge.graders.prompting import GROUND_RULES, background, sections
from judgeloop_judge.grading import Failed, Grade, GraderInput, JudgeRow, Rejected, gather_to_the_end

_TOP = 10
_INSTRUCTIONS = (
    f"You compare responses to one prompt, and rate each from 0 to {_TOP} by how well it meets the goal. "
    "A better response must get a higher rating, and the gap should show how much better it is. Their "
    f"order means nothing. Give a one-sentence reason before each rating. {GROUND_RULES}"
)
_TOO_LONG = "The group is too long for the judge's model. Use smaller groups, or a longer context."
_RATING = schemas.record({"reason": schemas.TEXT, "rating": schemas.one_of(range(_TOP + 1))})


class ListwiseGrader:
    """Rates each response against the others. The first to be graded makes the call, and all await it."""

    def __init__(self, config: ListwiseTask, context: GraderContext) -> None:
        self._config = config
        self._model = context.model()
        self.fingerprint = [self._model.identity, _INSTRUCTIONS, config.goal]

    def score_range(self, row: JudgeRow) -> tuple[float, float]:
        background(self._config, row, self._config.context)
        return 0, 1

    async def grade(self, inputs: GraderInput) -> Grade:
        shown = self._shown(inputs.response)
        if not shown.text.strip():
            return Grade(0.0, rationale="There is no answer.")
        entry = (await once_for_group(self, inputs, self._compare))[shown]
        if isinstance(entry, Rejected):
            raise entry
        score = entry["rating"] / _TOP
        return Grade(score, rationale=entry["reason"], arithmetic=f"{entry['rating']} / {_TOP} = {score:g}")

    def _shown(self, response: pb.Response) -> Shown:
        return Shown.of(response, self._config, self._model)

    async def _compare(self, inputs: GraderInput) -> dict[Shown, Any]:
        """Return the rating or the rejection of each distinct response. Equal ones are shown once."""
        distinct = distinct_in_random_order(map(self._shown, inputs.group.responses), inputs)
        if len(distinct) > MAX_CRITERIA:
            raise InputError(f"A listwise grader compares at most {MAX_CRITERIA} responses.")
        try:
            return await self._rate(distinct, inputs)
        except Rejected as rejection:
            if len(distinct) == 1:
                raise
            if str(rejection) == "too_long":  # which is no one sample's fault
                raise Failed(pb.FAILURE_NO_VERDICT, _TOO_LONG) from None
        found = await gather_to_the_end(self._if_rejected_alone(each, inputs) for each in distinct)
        blocked = {each: rejection for one in found for each, rejection in one.items()}
        others = [each for each in distinct if each not in blocked]
        try:
            return (await self._rate(others, inputs) if others else {}) | blocked
        except Rejected as rejection:
            reason = f"The judge's model takes each response alone, but not all together: {rejection}."
            raise Failed(pb.FAILURE_NO_VERDICT, reason) from None

    async def _if_rejected_alone(self, response: Shown, inputs: GraderInput) -> dict[Shown, Rejected]:
        try:
            await self._rate([response], inputs)
        except Rejected as rejection:
            return {response: rejection}
        return {}

    async def _rate(self, distinct: list[Shown], inputs: GraderInput) -> dict[Shown, Any]:
        config = self._config
        text, images = side_by_side(distinct)
        prompt = JudgePrompt(
            _INSTRUCTIONS,
            sections({"Goal": config.goal} | background(config, inputs.row, config.context)),
            text,
            schemas.numbered(response=(len(distinct), _RATING)),
        )
        output = await self._model.write(prompt, inputs, images=images)
        return {each: output[f"response_{number}"] for number, each in enumerate(distinct, 1)}
