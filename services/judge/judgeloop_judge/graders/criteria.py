"""A row's own rubric, in XML, JSON or plain lines."""

import html
import re
from typing import Any

from pydantic import ValidationError

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.tasks import MAX_CRITERIA, Criterion
from judgeloop_judge.text import blocks
from judgeloop_judge.untrusted import parse_json

_LEVELS = {"critical": 3, "major": 2, "minor": 1}
_ATTRIBUTE = re.compile(r"""\b(weight|points|level)\s*=\s*["']?([^\s"']*)""", re.IGNORECASE)


def parse_rubric(rubric: Any) -> list[Criterion]:
    items = _items(rubric)
    if not 0 < len(items) <= MAX_CRITERIA:
        raise InputError(f"The row's rubric has {len(items)} criteria. It needs 1 to {MAX_CRITERIA}.")
    criteria = [_criterion(number, item) for number, item in enumerate(items, 1)]
    if max(criterion.weight for criterion in criteria) < 1e-6:
        raise InputError("The row's rubric needs at least one criterion with positive points.")
    return criteria


def _items(rubric: Any) -> list[Any]:
    if isinstance(rubric, str):
        if rubric.lstrip().startswith(("[", "{")):
            rubric = parse_json(rubric, "The row's rubric")
        elif re.search(r"<(rubric|item)[\s>]", rubric, re.IGNORECASE):
            return _xml_items(rubric)
        else:
            return [line.strip() for line in rubric.splitlines() if line.strip()]
    if isinstance(rubric, dict):
        rubric = rubric.get("criteria") or rubric.get("rubrics") or rubric.get("items") or [rubric]
    if not isinstance(rubric, list):
        raise InputError("The row's rubric must be a list of criteria, or <item> elements in a string.")
    return rubric


def _xml_items(rubric: str) -> list[Any]:
    """Not with an XML parser: models write these rubrics, and leave `<` and `&` unescaped."""
    items = [
        {name.lower(): value for name, value in _ATTRIBUTE.findall(attributes)}
        | {"text": html.unescape(text)}
        for attributes, text in blocks(rubric, "item")
    ]
    if len(items) != len(re.findall(r"<item[\s>]", rubric, re.IGNORECASE)):
        raise InputError("The row's rubric has an <item> that is not closed.")
    return items


def _criterion(number: int, item: Any) -> Criterion:
    fields = item if isinstance(item, dict) else {"text": item}
    fields = {key.lower(): value for key, value in fields.items() if value is not None}
    text = fields.get("text") or fields.get("criterion") or fields.get("description") or ""
    weight = fields.get("weight", fields.get("points", _LEVELS.get(str(fields.get("level")).lower(), 1)))
    try:
        return Criterion(text=text, weight=weight)
    except ValidationError:
        raise InputError(
            f"Criterion {number} of the row's rubric needs a `text` (or `criterion`), "
            "and a `weight` (or `points`) between -1e6 and 1e6."
        ) from None
