"""Scores ABForge's first task as its paper reports it, which is not by its reward."""

import re
from statistics import fmean

from judgeloop_common.recipe.abforge import AbforgeTask1
from judgeloop_common.recipe.tasks import AbforgeBenchmarkTask, Criterion
from judgeloop_judge.graders.abforge_task1 import judge_model, parse_candidates, parse_pairs
from judgeloop_judge.graders.base import GraderContext
from judgeloop_judge.graders.coverage import Matcher, credits
from judgeloop_judge.graders.prompting import required
from judgeloop_judge.grading import Grade, GraderInput, JudgeRow

_SUBJECT = "The references and the items are ablation objectives: a component to ablate, and the question."
_SPECIFICITY_BASELINE = 0.7
_RESULT = re.compile(r"<Result>(.*?)(?:</Result>|\Z)", re.DOTALL)
_BARE_LABEL = re.compile(
    r"^[ \t]*(?=(?:\*\*)?(?:Target Module|Research Question))", re.IGNORECASE | re.MULTILINE
)


def published_score(recall: float, specificity: float) -> float:
    return 100 * (recall + 0.5 * (specificity - _SPECIFICITY_BASELINE))


class AbforgeBenchmarkGrader:
    """Unlike the reward, it forgives a missing tag or bullet, weighs references alike, and shows no paper."""

    def __init__(self, config: AbforgeBenchmarkTask, context: GraderContext) -> None:
        self._matcher = Matcher(judge_model(config, context))
        self._reading = AbforgeTask1(grader="abforge_task1")
        self.fingerprint = [self._matcher.fingerprint, _SUBJECT]

    def score_range(self, row: JudgeRow) -> tuple[float, float]:
        self._references(row)
        return published_score(0, 0), published_score(1, 1)

    async def grade(self, inputs: GraderInput) -> Grade:
        result = _RESULT.search(inputs.response.text)
        pairs = parse_pairs(_BARE_LABEL.sub("- ", result[1] if result else inputs.response.text))
        items = [pair.shown() for pair in pairs]
        judged = await self._matcher.grade(
            self._references(inputs.row), items, {"Subject": _SUBJECT}, inputs, every_item=True
        )
        matches = [(entry["item"] or 0, entry["match"]) for entry in judged.rationale]
        recall = fmean(credits(matches, [1.0] * len(items)) or [0])
        specificity = judged.components.get("specificity", 0)
        score = published_score(recall, specificity)
        arithmetic = (
            f"100 x ({recall:.4g} + 0.5 x ({specificity:.4g} - {_SPECIFICITY_BASELINE})) = {score:.4g}"
        )
        components = {"recall": recall, "specificity": specificity, "n_pairs": len(pairs)}
        return Grade(score, components, judged.rationale, arithmetic)

    def _references(self, row: JudgeRow) -> list[Criterion]:
        return parse_candidates(required(row, "candidates", "gt_candidates"), self._reading)
