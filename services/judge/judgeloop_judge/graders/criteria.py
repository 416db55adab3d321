"""A row's own list of weighted criteria, in XML, JSON or plain lines."""

import html
import re
from typing import Any

from pydantic import ValidationError

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.tasks import MAX_CRITERIA, Criterion
from judgeloop_judge.text import blocks
from judgeloop_judge.untrusted import parse_json

_LEVELS = {"critical": 3, "major": 2, "minor": 1}
_ATTRIBUTE = re.compile(r"""\b(weight|points|level)\s*=\s*["']?\s*([^\s"']*)""", re.IGNORECASE)


def parse_rubric(rubric: Any, field: str = "rubric") -> list[Criterion]:
    where = f"The row's `{field}`"
    items = _items(rubric, where)
    if not 0 < len(items) <= MAX_CRITERIA:
        raise InputError(f"{where} has {len(items)} items. It needs 1 to {MAX_CRITERIA}.")
    criteria = [_criterion(item, f"{where}: item {number}") for number, item in enumerate(items, 1)]
    if max(criterion.weight for criterion in criteria) < 1e-6:
        raise InputError(f"{where} needs at least one item with positive points.")
    return criteria


def _items(rubric: Any, where: str) -> list[Any]:
    if isinstance(rubric, str):
        if re.match(r"""\s*(\{|\[\s*[{\["'\]])""", rubric):  # a plain line may begin with [Essential]
            rubric = parse_json(rubric, where)
        elif re.search(r"<(rubric|item)[\s>]", rubric, re.IGNORECASE):
            return _xml_items(rubric, where)
        else:
            return [line for line in rubric.splitlines() if line.strip()]
    if isinstance(rubric, dict):
        rubric = rubric.get("criteria") or rubric.get("rubrics") or rubric.get("items") or [rubric]
    if not isinstance(rubric, list):
        raise InputError(f"{where} must be a list, or a string of <item> elements or of lines.")
    return rubric


def _xml_items(rubric: str, where: str) -> list[Any]:
    """Not with an XML parser: models write these rubrics, and leave `<` and `&` unescaped."""
    items = [
        dict(_ATTRIBUTE.findall(attributes), text=html.unescape(text))
        for attributes, text in blocks(rubric, "item")
    ]
    if len(items) != len(re.findall(r"<item[\s>]", rubric, re.IGNORECASE)):
        raise InputError(f"{where} has an <item> that is not closed.")
    return items


def _criterion(item: Any, where: str) -> Criterion:
    fields = item if isinstance(item, dict) else {"text": item}
    fields = {key.lower(): value for key, value in fields.items() if value is not None}
    text = fields.get("text") or fields.get("criterion") or fields.get("description") or ""
    weight = fields.get("weight", fields.get("points", _LEVELS.get(str(fields.get("level")).lower(), 1)))
    try:
        return Criterion(text=text.strip() if isinstance(text, str) else text, weight=weight)
    except ValidationError:
        raise InputError(
            f"{where} needs a `text` (or `criterion`), and a `weight` (or `points`) between -1e6 and 1e6."
        ) from None
