"""How well a list of items covers weighted references."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.tasks import CoverageTask, Criterion
from judgeloop_judge import schemas
from judgeloop_judge.backends.base import Query
from judgeloop_judge.case import Case, Grade, Rejected, Row
from judgeloop_judge.graders.base import Kit
from judgeloop_judge.graders.criteria import parse_rubric
from judgeloop_judge.graders.prompting import GROUND_RULES, MARKS, background, required, sections
from judgeloop_judge.model import Model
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
_BULLET = re.compile(r"^(?:[-*\u2022]|\d{1,3}[.)])[ \t]+", re.MULTILINE)


def credits(matches: Sequence[tuple[int, float]], specificity: Sequence[float]) -> list[float]:
    """What each reference earns, given the item that it cites (from 1; 0 is none) and how well it matches.

    An item counts for one reference only: the best match keeps it, and the earlier on a tie.
    """
    keeper: dict[int, int] = {}
    for index, (item, match) in enumerate(matches):
        if item and (item not in keeper or match > matches[keeper[item]][1]):
            keeper[item] = index
    return [
        match * specificity[item - 1] if keeper.get(item) == index else 0.0
        for index, (item, match) in enumerate(matches)
    ]


class Matcher:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.fingerprint = [model.identity, _INSTRUCTIONS]

    async def grade(
        self, references: Sequence[Criterion], items: Sequence[str], background: Mapping[str, Any], case: Case
    ) -> Grade:
        """The rationale has an entry for each reference."""
        if len(items) > MAX_LISTED:
            raise Rejected("too_many_items")
        if not items:
            return Grade(0.0, rationale=[])
        verdict = await self._model.write(_query(references, items, background), case)
        cited = [verdict[f"reference_{i + 1}"] for i in range(len(references))]
        specificity = [MARKS[verdict[f"item_{i + 1}"]["specific"]] for i in range(len(items))]
        earned = credits([(entry["item"], MARKS[entry["match"]]) for entry in cited], specificity)
        rationale = [
            {
                "reference": reference.text,
                "weight": reference.weight,
                "item": entry["item"] or None,
                "match": MARKS[entry["match"]],
                "specificity": specificity[entry["item"] - 1] if entry["item"] else None,
                "score": score,
                "reason": entry["reason"],
            }
            for reference, entry, score in zip(references, cited, earned, strict=True)
        ]
        total = math.fsum(entry["weight"] * entry["score"] for entry in rationale)
        return Grade(total / math.fsum(reference.weight for reference in references), rationale=rationale)


def _query(references: Sequence[Criterion], items: Sequence[str], background: Mapping[str, Any]) -> Query:
    listed = "\n".join(f"reference_{i}: {reference.text}" for i, reference in enumerate(references, 1))
    # Each on one line, so that an item cannot pose as several.
    numbered = "\n".join(f"item_{i}: {' '.join(item.split())}" for i, item in enumerate(items, 1))
    mark, item_number = schemas.one_of(MARKS), schemas.one_of(range(len(items) + 1))
    return Query(
        _INSTRUCTIONS,
        sections({**background, "References": listed}),
        f"# Items\n{fence('items', numbered)}",
        schemas.numbered(
            reference=(
                len(references),
                schemas.record({"reason": schemas.TEXT, "item": item_number, "match": mark}),
            ),
            item=(len(items), schemas.record({"specific": mark})),
        ),
    )


class Coverage:
    def __init__(self, config: CoverageTask, kit: Kit) -> None:
        self._config = config
        self._matcher = Matcher(kit.model())
        self.fingerprint = self._matcher.fingerprint

    def score_range(self, row: Row) -> tuple[float, float]:
        background(self._config, row, self._config.context)
        self._references(row)
        return 0, 1

    async def grade(self, case: Case) -> Grade:
        text = select(case.response.text, self._config.read)
        items = [item for item in _BULLET.split(text)[1:] or text.splitlines() if item.strip()]
        about_row = background(self._config, case.row, self._config.context)
        return await self._matcher.grade(self._references(case.row), items, about_row, case)

    def _references(self, row: Row) -> list[Criterion]:
        references = parse_rubric(required(row, "references"), "references")
        if len(references) > MAX_REFERENCES or min(reference.weight for reference in references) <= 0:
            raise InputError(f"The row needs 1 to {MAX_REFERENCES} references, each with a positive weight.")
        return references
