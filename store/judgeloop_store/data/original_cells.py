"""What reading a row takes or changes, and a reward function written for TRL or verl still expects."""

import json
from collections.abc import Mapping
from typing import Any

from judgeloop_store.data.cells import as_object, as_text, plain
from judgeloop_store.data.columns import column_name
from judgeloop_store.data.prompts import Prompt

_TASK_COLUMNS = ("task", "data_source")
_ABSENT = object()


def original_cells(record: Mapping[str, Any], prompt: Prompt) -> dict[str, Any]:
    """Return the record's cells, as they are written, that `prompt.extra` lacks or has in another form.

    Three keys are shortened, so that long texts are not kept twice:

    prompt             Absent if the row's is plain text. Else the messages, or [] for a lone user message.
    extra_info         Only the fields that `prompt.extra` lacks or has in another form.
    reference_is_json  The reference was a number, a list or an object, and `prompt.reference` spells it.
    """
    cells: dict[str, Any] = {}
    for name, cell in record.items():
        if (key := column_name(name)) == "extra_info":
            fields = cell if isinstance(cell, dict) else as_object(key, plain(cell) or {})
            cells[key] = {name: each for name, each in fields.items() if _is_lost(name, each, prompt)}
        elif key in ("reference", "reward_model") and plain(cell) is not None:
            answer = plain(cell) if key == "reference" else as_object(key, plain(cell)).get("ground_truth")
            if not isinstance(answer, str | None) and as_text(answer) == prompt.reference:
                cells["reference_is_json"] = True
        elif (key in _TASK_COLUMNS or key in prompt.extra or cell is None) and _is_lost(name, cell, prompt):
            cells[name] = cell
    if not prompt.is_text:
        is_lone = prompt.messages == [{"role": "user", "content": prompt.text}]
        cells["prompt"] = [] if is_lone else prompt.messages
    return cells


def _is_lost(name: str, cell: Any, prompt: Prompt) -> bool:
    """Return whether only the original has this value. One that JSON cannot hold is left as it was read."""
    if prompt.extra.get(name, _ABSENT) == cell:
        return False
    try:
        json.dumps(cell, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True
