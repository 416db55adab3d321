"""A row's own list of weighted criteria, in XML, JSON or plain lines."""

import html
import re
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.tasks import MAX_CRITERIA, Criterion
from judgeloop_judge.text import blocks, count_openings
from judgeloop_judge.untrusted import parse_json

_LEVELS = {"critical": 3, "major": 2, "minor": 1}
_SERIAL_NUMBERS = {"num", "number", "no", "n", "id", "index"}
_ATTRIBUTE = re.compile(r"""\b(\w+)\s*=\s*["']?\s*([^\s"']*)""")
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?")
_MARKUP_LINE = re.compile(r"```|~~~|</?[A-Za-z?!].*>$|\|.*\|$")
_POINTS_IN_TEXT = re.compile(
    r"<(weight|points|level)>|^\[[-+]\d|(^|[(\[])(weight|points?) ?[:=] ?[-+]?\d"
    r"|[(\[][-+]?[\d.]{1,9} ?(points?|pts?)[)\]]",
    re.IGNORECASE,
)
_FORMS = 'Write <item weight="3">...</item> elements, a JSON list, or one plain criterion on each line.'


def parse_rubric(rubric: Any, field: str = "rubric") -> list[Criterion]:
    where = f"The row's `{field}`"
    items = _items(rubric, where)
    if not 0 < len(items) <= MAX_CRITERIA:
        raise InputError(f"{where} has {len(items)} items. It needs 1 to {MAX_CRITERIA}.")
    criteria = [_criterion(item, f"{where}: item {number}") for number, item in enumerate(items, 1)]
    if max(criterion.weight for criterion in criteria) < 1e-6:
        raise InputError(f"{where} needs at least one item with positive points.")
    return criteria


def decoded(value: Any, where: str) -> Any:
    """What a text holds if it is JSON. A plain line may begin with [Essential]."""
    is_json = isinstance(value, str) and re.match(r"""\s*(\{|\[\s*[{\["'\]])""", value)
    return parse_json(value, where) if is_json else value


def joined_elements(value: Any) -> Any:
    """A list of XML elements as one text. Anything else as it is."""
    is_xml = isinstance(value, list) and value and all(_is_markup(item) for item in value)
    return "\n".join(value) if is_xml else value


def require_closed(xml: str, tags: Iterable[str], where: str) -> None:
    """An element that lacks one of its tags would otherwise be left out without a word."""
    for tag in tags:
        if not count_openings(xml, tag) == xml.lower().count(f"</{tag.lower()}>") == len([*blocks(xml, tag)]):
            raise InputError(f"{where} has a tag <{tag}> that is not closed, or not opened.")


def _is_markup(item: Any) -> bool:
    return isinstance(item, str) and item.lstrip().startswith("<") and item.rstrip().endswith(">")


def _items(rubric: Any, where: str) -> list[Any]:
    rubric = decoded(rubric, where)
    if isinstance(rubric, dict):
        rubric = rubric.get("criteria") or rubric.get("rubrics") or rubric.get("items") or [rubric]
    rubric = joined_elements(rubric)
    if isinstance(rubric, str):
        if count_openings(rubric, "item") or re.search(r"<rubric[\s>]", rubric, re.IGNORECASE):
            return _xml_items(rubric, where)
        return [line for line in rubric.splitlines() if line.strip()]
    if not isinstance(rubric, list):
        raise InputError(f"{where} must be a list, or a string of <item> elements or of lines.")
    return rubric


def _xml_items(rubric: str, where: str) -> list[Any]:
    """Not with an XML parser: models write these rubrics, and leave `<` and `&` unescaped."""
    require_closed(rubric, ["item"], where)
    return [
        dict(_ATTRIBUTE.findall(attributes), text=html.unescape(text))
        for attributes, text in blocks(rubric, "item")
    ]


def _criterion(item: Any, where: str) -> Criterion:
    if isinstance(item, str) and _MARKUP_LINE.match(item.strip()):
        raise InputError(f"{where} is markup, not a criterion: {item.strip()[:40]!r}. {_FORMS}")
    fields = item if isinstance(item, dict) else {"text": item}
    fields = {key.lower(): value for key, value in fields.items() if value is not None}
    text = next((fields.pop(key) for key in ("text", "criterion", "description") if fields.get(key)), "")
    text = text.strip() if isinstance(text, str) else text
    weight = fields.get("weight", fields.get("points", _LEVELS.get(str(fields.get("level")).lower())))
    try:
        criterion = Criterion(text=text, weight=1 if weight is None else weight)
    except ValidationError:
        raise InputError(
            f"{where} needs a `text` (or `criterion`), and a `weight` (or `points`) between -1e6 and 1e6."
        ) from None
    if weight is None and (hint := _unread_weight(text, fields)):
        raise InputError(f"{where} has {hint}, but no `weight` (or `points`). Give it one.")
    return criterion


def _unread_weight(text: str, fields: dict[str, Any]) -> str | None:
    """What may be meant as an item's points. Taking it to be worth 1 could make a penalty a reward."""
    for key, value in fields.items():
        if key == "level" or (key not in _SERIAL_NUMBERS and _NUMBER.fullmatch(str(value))):
            return f"`{key[:40]}` {str(value)[:40]}"
    return "points in its text" if _POINTS_IN_TEXT.search(text) else None
