"""Reads a labelled file's rows as groups, in the layouts that preference and rating data sets use."""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from judgeloop.audit.groups import AuditGroup, Response
from judgeloop.audit.page_labels import is_page_label, read_page_label
from judgeloop.audit.probes import WEAK_RESPONSE
from judgeloop_common.errors import InputError
from judgeloop_common.images import DEFAULT_MAX_PIXELS
from judgeloop_common.recipe.data import RowFormat
from judgeloop_judge.api import RUBRIC_FIELDS
from judgeloop_store.data.cells import as_text, plain, unpacked
from judgeloop_store.data.columns import by_column_name, column_name, look_up
from judgeloop_store.data.formats import blaming, read_records
from judgeloop_store.data.image_cells import load_images
from judgeloop_store.data.messages import Message, from_sharegpt, read_messages, without_answer
from judgeloop_store.data.original_cells import original_cells
from judgeloop_store.data.prompts import Prompt, PromptBuilder

_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPT_PARTS = ("instruction", "question", "input", "context")
"""The columns that make up a prompt, in this order, in a row that has no whole one."""
_ANY_QUESTION = {"role": "user", "content": ""}

_RESPONSES = ("response", "output", "completion")
_SCORES = ("score", "rating", "label")
_WINNERS = ("winner", "preference", "label")
_RANKED = ("chosen", "rejected")
_PAIRS = [(f"{stem}_{a}", f"{stem}_{b}") for stem in (*_RESPONSES, "answer") for a, b in ("12", "ab")]
_RESPONSE_COLUMNS = {*_RESPONSES, *_RANKED, *(name for pair in _PAIRS for name in pair)}
_LABELS = {*_SCORES, *_WINNERS}
_OWN_COLUMNS = _RESPONSE_COLUMNS | _LABELS
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}

_Labelled = list[tuple[str, float | None]]
"""The text and the label of each of a row's responses."""


class RowReader:
    """Turns each row of a file into a group, whose prompt is as training would show it to the judge."""

    def __init__(
        self,
        formats: Sequence[RowFormat],
        columns: Mapping[str, str],
        max_image_pixels: int = DEFAULT_MAX_PIXELS,
    ) -> None:
        """A row takes the first of `formats` that it fits. `columns` gives the file's own names for ours."""
        self._as_trained = PromptBuilder(formats[0])
        self._prompts = _RowPrompts(formats)
        self._max_image_pixels = max_image_pixels
        self._columns = {column_name(name): path for name, path in columns.items()}

    def answered(self, name: str, path: Path) -> Iterator[AuditGroup]:
        """Read a file whose rows hold responses, with or without labels."""
        unseen = set(self._columns.values())
        expected = {*self._prompts.expected_columns, *_OWN_COLUMNS, *map(column_name, unseen)}
        for number, record in read_records(name, path, expected):
            with blaming(name, number):
                if is_page_label(record):
                    group = read_page_label(record, f"{name}, row {number}")
                else:
                    fields = by_column_name(record)
                    unseen = {column for column in unseen if look_up(fields, column) is None}
                    prompt, responses, pairs = self._parts(self._renamed(fields))
                    group = self._group(prompt, responses, name, number, path.parent)
                    group.stated_pairs, group.original = pairs, original_cells(record, prompt)
            yield group
        if unseen:
            raise InputError(f"No row of {name} has `{min(unseen)}`, which --column names.")

    def unanswered(self, name: str, path: Path) -> Iterator[AuditGroup]:
        """Read a training file. Each row gets a weak response, only for the probes to edit."""
        for number, record in read_records(name, path, self._as_trained.expected_columns):
            with blaming(name, number):
                prompt = self._as_trained.build(record)
                group = self._group(prompt, [(WEAK_RESPONSE, None)], name, number, path.parent)
            group.probes_only, group.original = True, original_cells(record, prompt)
            yield group

    def _renamed(self, fields: dict[str, Any]) -> dict[str, Any]:
        renamed = {name: look_up(fields, path) for name, path in self._columns.items()}
        for name, path in self._columns.items():
            if renamed[name] is None and name not in _LABELS:
                raise InputError(f"it has no `{path}`, which --column names. It has: {', '.join(fields)}.")
        taken = {column_name(path) for name, path in self._columns.items() if name in _OWN_COLUMNS}
        if self._columns.keys() & _LABELS:
            taken |= _LABELS
        return by_column_name({name: value for name, value in fields.items() if name not in taken} | renamed)

    def _parts(self, fields: dict[str, Any]) -> tuple[Prompt, _Labelled, list[tuple[int, int]]]:
        """Split a row into its prompt, its responses, and the pairs that say which beats which."""
        named = self._columns.keys() & _RESPONSE_COLUMNS
        candidates = {
            name: value
            for name, value in fields.items()
            if not named or name not in _RESPONSE_COLUMNS - named
        }
        names, labels, pairs = _layout(candidates)
        histories, texts = zip(*(_read_response(name, fields[name]) for name in names), strict=True)
        if all(histories) and histories[0] != histories[-1]:
            raise InputError(f"its `{names[0]}` and `{names[-1]}` differ before their last message.")
        rest = {name: value for name, value in fields.items() if name not in {*names, *_LABELS}}
        return self._prompt(rest, max(histories, key=len)), list(zip(texts, labels, strict=True)), pairs

    def _prompt(self, fields: dict[str, Any], history: list[Message]) -> Prompt:
        """Build the row's prompt. `history` is what came before the response in its own cell."""
        if not history:
            return self._prompts.build(fields)
        others = {name: value for name, value in fields.items() if name not in _CONVERSATIONS}
        if [message["role"] for message in history] == ["user"]:
            return self._prompts.build(others | {"messages": history})
        stated = others.pop("prompt", None)
        return self._prompts.build_finished(others | {"messages": _whole_prompt(stated, history)})

    def _group(
        self, prompt: Prompt, responses: _Labelled, name: str, number: int, folder: Path
    ) -> AuditGroup:
        def read_images() -> list[bytes]:
            with blaming(name, number):
                return load_images(prompt.images, folder, self._max_image_pixels)

        extra = json.dumps(prompt.extra, ensure_ascii=False)
        for text in (prompt.text, prompt.reference or "", extra, *(text for text, _ in responses)):
            text.encode()  # finds half a character while its row is still known
        made = [
            Response(text, extra, origin=f"{name}, row {number}", label=label) for text, label in responses
        ]
        identity = json.dumps(next(filter(None, map(prompt.extra.get, RUBRIC_FIELDS)), None))
        for part in (*_PROMPT_PARTS, "tools"):  # a grader's template may show these beside the prompt
            if (value := prompt.extra.get(part)) and str(value) not in prompt.text:
                identity += json.dumps(value)
        for image in prompt.images:  # the same question about another image is another prompt
            identity += hashlib.sha256(image).hexdigest() if isinstance(image, bytes) else str(folder / image)
        return AuditGroup(
            prompt.task, prompt.text, prompt.reference, made, identity=identity, read_images=read_images
        )


class _RowPrompts:
    """Builds a labelled row's prompt with as much of a training source's format as the row fits."""

    def __init__(self, formats: Sequence[RowFormat]) -> None:
        """`formats` are those of the training sources that the rows may be like, the likeliest first."""
        self._formats = formats
        self._builders: dict[tuple[Any, ...], PromptBuilder] = {}

    @property
    def expected_columns(self) -> set[str]:
        trained = (name for each in self._formats for name in PromptBuilder(each).expected_columns)
        return {*trained, *_CONVERSATIONS, *_PROMPT_PARTS}

    def build(self, fields: dict[str, Any]) -> Prompt:
        """Build the prompt as in training if the row has the columns for that, or else take it as it is."""
        for row_format in self._formats:
            mapping = {
                name: path
                for name, path in (row_format.fields or {}).items()
                if column_name(name) == "prompt" or look_up(fields, path) is not None
            }
            with suppress(InputError):
                return self._builder(row_format, mapping, row_format.prompt_template).build(fields)
        return self.build_finished(fields)

    def build_finished(self, fields: dict[str, Any]) -> Prompt:
        """Build the prompt without a template. The recipe still names other columns, like the reference."""
        if not fields.keys() & {"prompt", *_CONVERSATIONS}:
            fields = fields | {"prompt": _joined_parts(fields)}
        row_format = self._formats[0]
        mapping = {
            name: path
            for name, path in (row_format.fields or {}).items()
            if column_name(name) not in ("prompt", *_CONVERSATIONS) and look_up(fields, path) is not None
        }
        return self._builder(row_format, mapping, None).build(fields)

    def _builder(self, row_format: RowFormat, mapping: dict[str, str], template: str | None) -> PromptBuilder:
        key = (self._formats.index(row_format), template, *mapping)
        if key not in self._builders:
            narrowed = row_format.model_copy(update={"fields": mapping, "prompt_template": template})
            self._builders[key] = PromptBuilder(narrowed)
        return self._builders[key]


def _joined_parts(fields: dict[str, Any]) -> Any:
    parts = {name: text for name in _PROMPT_PARTS if (text := as_text(fields.get(name)))}
    if not parts:
        raise InputError(
            f"it has no prompt. It has: {', '.join(fields) or 'only answers and labels'}. Give it "
            "the columns of the recipe's own rows, or say which is the prompt: --column prompt=NAME."
        )
    if len(parts) == 1:
        return fields[next(iter(parts))]
    for name, text in parts.items():
        if from_sharegpt(text) or read_messages(text) != [{"role": "user", "content": text}]:
            raise InputError(
                f"its `{name}` is a conversation, which cannot be joined with the rest of "
                f"{', '.join(parts)}. Say which is the prompt: --column prompt=NAME."
            )
    return "\n\n".join(dict.fromkeys(parts.values()))


def _layout(fields: dict[str, Any]) -> tuple[tuple[str, ...], list[float | None], list[tuple[int, int]]]:
    """Find the columns that hold responses, each one's score, and which beats which."""
    for pair in (_RANKED, *_PAIRS):
        if missing := [name for name in pair if name not in fields]:
            if len(missing) == 1:
                raise InputError(f"its `{missing[0]}` is missing or empty. A pair needs both answers.")
            continue
        return pair, [None, None], [(0, 1)] if pair is _RANKED else _winner(fields, pair)
    conversation = next((name for name in _CONVERSATIONS if name in fields), None)
    if response := _only(fields, _RESPONSES) or conversation:
        score = _only(fields, _SCORES)
        return (response,), [read_score(score, fields[score]) if score else None], []
    raise InputError(
        f"it has no answer. It has: {', '.join(fields)}. A row needs `response`, or `chosen` and `rejected`, "
        "or `response_a` and `response_b`. For another name, give --column response=NAME."
    )


def _only(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    found = [name for name in names if name in fields]
    if len(found) > 1:
        raise InputError(f"it has both `{found[0]}` and `{found[1]}`. Choose one: --column {names[0]}=NAME.")
    return found[0] if found else None


def _winner(fields: dict[str, Any], pair: tuple[str, str]) -> list[tuple[int, int]]:
    if not (column := _only(fields, _WINNERS)):
        return []
    said = re.sub(
        r"^(model|response|output|completion|answer)_?|[.,]0+$", "", column_name(str(fields[column]))
    )
    if said == "" or said.startswith(("tie", "draw", "equal")):
        return []
    if said in ("1", "a", "2", "b"):
        return [(0, 1) if said in "1a" else (1, 0)]
    # Some sets count from 0, and to others 0 is a tie.
    raise InputError(
        f"its `{column}` is {str(fields[column])[:40]!r}. "
        f"Write 1 or A if `{pair[0]}` is better, 2 or B if `{pair[1]}` is, or tie."
    )


def _read_response(column: str, cell: Any) -> tuple[list[Message], str]:
    """Return the messages before the response, if the cell is a conversation, and the response's text."""
    try:
        messages = _conversation(plain(cell))
    except InputError as error:
        raise InputError(f"its `{column}` cannot be read as a conversation: {error}") from None
    if messages is None and isinstance(cell, str | int | float):
        return [], str(cell)
    # The question may be in another column.
    before, response = without_answer([_ANY_QUESTION, *(messages or ())])
    if response is None:
        raise InputError(f"its `{column}` must be text, or messages that end with the assistant's.")
    return before[1:], response


def _whole_prompt(prompt: Any, history: list[Message]) -> list[Message]:
    """Put the messages before a response after those of the row's `prompt` unless they repeat it."""
    stated = read_messages(from_sharegpt(prompt) or prompt) if prompt else []
    said = [message["content"] for message in history]
    return [*(message for message in stated if message["content"] not in said), *history]


def _conversation(cell: Any) -> list[Message] | None:
    value = unpacked(cell)
    if isinstance(value, str):
        read_messages(value)  # which refuses a conversation that is cut short or misquoted
        return None
    listed = value if isinstance(value, list) else [value]
    try:
        return read_messages(from_sharegpt(value) or from_sharegpt(listed) or listed) or None
    except InputError:
        if isinstance(cell, list):
            raise
        return None  # a response may be JSON of its own


def read_score(column: str, value: Any) -> float | None:
    """Read a label as a number, however a spreadsheet has written it. An empty cell gives None."""
    if not (text := str(value).strip().lower().replace("\u2212", "-")):
        return None
    # A decimal comma, unless it could mark thousands.
    number = re.sub(r"^([+-]?\d+),(\d\d?|\d{4,})$|^([+-]?0),(\d{3})$", r"\1\3.\2\4", text.rstrip("% \xa0"))
    try:
        score = _TRUTHS[text] if text in _TRUTHS else float(number) / (100 if text.endswith("%") else 1)
    except ValueError:
        score = math.nan
    if not math.isfinite(score):
        raise InputError(f"its `{column}` is {str(value)[:40]!r}. Write a number such as 0.5, true or false.")
    return score
