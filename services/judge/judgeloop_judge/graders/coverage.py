"""Grades how well a list of items covers weighted references."""

import math
import re
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.tasks import CoverageTask, Criterion
from judgeloop_judge import schemas
from judgeloop_judge.backends.base import JudgePrompt
from judgeloop_judge.graders.base import GraderContext
from judgeloop_judge.graders.criteria import parse_rubric
from judgeloop_judge.graders.prompting import GROUND_RULES, LABEL_SCORES, background, required, sections
from judgeloop_judge.grading import Grade, GraderInput, JudgeRow, Rejected
from judgeloop_judge.model import JudgeModel
from judgeloop_judge.text import fence, select

MAX_REFERENCES = 32
MAX_LISTED = 64
"""With the references, this fills the 100 properties that Azure allows a schema."""

_INSTRUCTIONS = (
    "You check how well a numbered list of items covers some references. For each reference, give a "
    "one-sentence reason, the number of the one item that matches it best (0 if none does), and whether "
    'it matches: "yes" if it names the same specific thing, "partly" if it overlaps and is anchored in '
    'this particular case, "no" if it is generic or unrelated. Then say whether each item is specific: '
    '"yes" if it names one concrete thing, "partly" if it is broad, "no" if it would fit any case or '
    f"is an umbrella over several things. {GROUND_RULES}"
)
_CITED_ONLY = "Only cited items count, so in each reference's entry `specific` is about the item it cites."
_BULLET = re.compile(r"^(?:[-*\u2022]|\d{1,3}[.)])[ \t]+", re.MULTILINE)


def credits(matches: Sequence[tuple[int, float]], specificity: Sequence[float]) -> list[float]:
    """Return what each reference earns, given the item that it cites (from 1; 0 is none), how well that
    matches, and how specific it is.

    An item counts for one reference only: the best match keeps it, and the earlier on a tie.
    """
    keeper: dict[int, int] = {}
    for index, (item, match) in enumerate(matches):
        if item and (item not in keeper or match > matches[keeper[item]][1]):
            keeper[item] = index
    return [
        match * specificity[index] if keeper.get(item) == index else 0.0
        for index, (item, match) in enumerate(matches)
    ]


class Matcher:
    """Asks a model to match items to references. `coverage` and ABForge's first task are built on it."""

    def __init__(self, model: JudgeModel) -> None:
        self._model = model
        self.fingerprint = [model.identity, _INSTRUCTIONS]

    async def grade(
        self,
        references: Sequence[Criterion],
        items: Sequence[str],
        background: Mapping[str, Any],
        inputs: GraderInput,
        *,
        every_item: bool = False,
    ) -> Grade:
        """Return the weighted mean of the references' credits.

        The rationale has an entry for each reference. With `every_item`, those that no reference cites are
        rated too, and the component `specificity` is their mean. The schema then varies with the response.
        """
        if len(items) > MAX_LISTED:
            raise Rejected("too_many_items")
        if not items:
            return Grade(0.0, rationale=[])
        listed = "\n".join(f"reference_{i}: {reference.text}" for i, reference in enumerate(references, 1))
        # Each on one line, so that an item cannot pose as several.
        numbered = "\n".join(f"item_{i}: {' '.join(item.split())}" for i, item in enumerate(items, 1))
        response = fence("items", numbered)
        prompt = JudgePrompt(
            _INSTRUCTIONS if every_item else f"{_INSTRUCTIONS} {_CITED_ONLY}",
            sections({**background, "References": listed}),
            f"# Items\n{response}",
            _schema(len(references), len(items), every_item),
        )
        output = await self._model.write(prompt, inputs, response=response, criteria=listed)
        cited = [output[f"reference_{i + 1}"] for i in range(len(references))]
        rated = [output.get(f"item_{entry['item']}", entry) for entry in cited]
        specificity = [LABEL_SCORES[entry.get("specific", "no")] for entry in rated]
        earned = credits([(entry["item"], LABEL_SCORES[entry["match"]]) for entry in cited], specificity)
        rationale = [
            {
                "reference": reference.text,
                "weight": reference.weight,
                "item": entry["item"] or None,
                "match": LABEL_SCORES[entry["match"]],
                "specificity": specific if entry["item"] else None,
                "score": score,
                "reason": entry["reason"],
            }
            for reference, entry, specific, score in zip(references, cited, specificity, earned, strict=True)
        ]
        total = math.fsum(entry["weight"] * entry["score"] for entry in rationale)
        possible = math.fsum(reference.weight for reference in references)
        lines = [*map(_describe, rationale), f"{total:.4g} of {possible:g} points = {total / possible:.4g}"]
        components = {}
        if every_item:
            labels = (output[f"item_{i + 1}"]["specific"] for i in range(len(items)))
            components["specificity"] = fmean(LABEL_SCORES[label] for label in labels)
        return Grade(total / possible, components, rationale, "\n".join(lines))


def _schema(references: int, items: int, every_item: bool) -> schemas.Schema:
    """Describe the verdict. Without `every_item`, what is sent is the same for any number of items."""
    label = schemas.one_of(LABEL_SCORES)
    match = {"reason": schemas.TEXT, "item": schemas.whole_number(0, items), "match": label}
    if not every_item:
        return schemas.numbered(reference=(references, schemas.record(match | {"specific": label})))
    rating = schemas.record({"specific": label})
    return schemas.numbered(reference=(references, schemas.record(match)), item=(items, rating))


def _describe(entry: Mapping[str, Any]) -> str:
    credit = "no item"
    if entry["item"]:
        credit = f"item {entry['item']}, match {entry['match']:g}, specificity {entry['specificity']:g}"
    return f"{entry['weight']:g} x {entry['score']:g} ({credit}): {entry['reference'][:70]!r}"


class CoverageGrader:
    """Scores how well the response's bullets, or else its lines, cover the row's `references`."""

    def __init__(self, config: CoverageTask, context: GraderContext) -> None:
        self._config = config
        self._matcher = Matcher(context.model())
        self.fingerprint = self._matcher.fingerprint

    def score_range(self, row: JudgeRow) -> tuple[float, float]:
        background(self._config, row, self._config.context)
        self._references(row)
        return 0, 1

    async def grade(self, inputs: GraderInput) -> Grade:
        text = select(inputs.response.text, self._config.read)
        bullets = _BULLET.split(text)[1:]
        items = [item for item in bullets or text.splitlines() if item.strip()]
        about_row = background(self._config, inputs.row, self._config.context)
        return await self._matcher.grade(self._references(inputs.row), items, about_row, inputs)

    def _references(self, row: JudgeRow) -> list[Criterion]:
        references = parse_rubric(required(row, "references"), "references")
        if len(references) > MAX_REFERENCES or min(reference.weight for reference in references) <= 0:
            raise InputError(f"The row needs 1 to {MAX_REFERENCES} references, each with a positive weight.")
        return references
