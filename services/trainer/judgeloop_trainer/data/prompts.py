"""From a record's columns to what a row is made of: messages, images, task, reference and other fields."""

import ast
import itertools
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jinja2
import jinja2.meta

from judgeloop_common.errors import InputError, summarize
from judgeloop_common.images import MAX_IMAGES
from judgeloop_common.recipe.data import RowFormat
from judgeloop_common.templates import Sandbox
from judgeloop_trainer.content import IMAGE, Content, joined, labelled_text, parts
from judgeloop_trainer.data.columns import by_column_name, column_name, look_up
from judgeloop_trainer.data.image_cells import Binary, ImageSource, source_in
from judgeloop_trainer.data.json_rows import Arguments

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_PROMPT, _TASK = ("prompt", "messages"), ("task", "data_source")
_IMAGE_COLUMNS = ["images", "image"]
_IMAGE_PARTS = ("image", "image_url", "input_image")
_MARKER = "<image>"
_WRITTEN_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")


@dataclass(frozen=True)
class Prompt:
    messages: list[Message]
    task: str | None
    reference: str | None
    extra: dict[str, Any]
    images: list[ImageSource]
    """One for each image part of the messages."""

    @property
    def text(self) -> str:
        """What the judge reads."""
        labels = (f"[image {number}]" for number in itertools.count(1))
        if [message["role"] for message in self.messages] == ["user"]:
            return labelled_text(self.messages[0]["content"], labels)
        return "\n\n".join(
            f"{each['role']}: {labelled_text(each['content'], labels)}" for each in self.messages
        )


class PromptBuilder:
    def __init__(self, row_format: RowFormat) -> None:
        self._fields, self._system_prompt = row_format.fields or {}, row_format.system_prompt
        named = _IMAGE_COLUMNS if row_format.image_columns is None else row_format.image_columns
        self._image_columns = list(map(column_name, named))
        self._template, self._variables = None, set[str]()
        if row_format.prompt_template:
            sandbox = Sandbox()
            try:
                self._template = sandbox.from_string(row_format.prompt_template)
            except jinja2.TemplateSyntaxError as error:
                raise InputError(f"The prompt_template, line {error.lineno}: {error.message}") from None
            self._variables = _variables(row_format.prompt_template)
            if not self._variables:
                raise InputError("The prompt_template uses no field of the row. Write one as {{ question }}.")

    @property
    def expected_columns(self) -> set[str]:
        names = [*_PROMPT, *_TASK, "reference", *self._fields.values(), *self._variables]
        return {column_name(name) for name in names}

    def build(self, record: dict[str, Any]) -> Prompt:
        own = by_column_name(_plain(record))
        fields = self._mapped(own)
        stated = own.keys() | set(map(column_name, self._fields))
        columns = ", ".join(fields)
        prompt = self._render(fields) if self._template else None
        own_prompt = _take(fields, _PROMPT, stated)
        if prompt is None and (prompt := own_prompt) is None:
            raise InputError(
                f"its `prompt` is missing or empty. It has: {columns}. "
                "If the prompt is one of those, set data.fields.prompt to its name."
            )
        messages, images = _with_images(_messages(prompt), self._take_images(fields, stated))
        if self._system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._system_prompt})
        verl_reference = _as_object("reward_model", fields.pop("reward_model", {})).get("ground_truth")
        if _as_text(verl_reference) and not ("reference" in stated and _as_text(fields["reference"])):
            fields["reference"] = verl_reference
        task, reference = _take(fields, _TASK, stated), fields.pop("reference", None)
        return Prompt(messages, (_as_text(task) or "").strip() or None, _as_text(reference), fields, images)

    def _take_images(self, fields: dict[str, Any], stated: set[str]) -> list[ImageSource]:
        cells = []
        for name in filter(stated.__contains__, self._image_columns):
            cell = fields.pop(name)
            if type(cell) is str and cell.lstrip().startswith(("[", "{")):
                cell = parsed if (parsed := _parse_cell(cell)) is not None else cell
            cells += cell if isinstance(cell, list) else [cell]
        for name, path in self._fields.items():
            if column_name(name) in self._image_columns:
                fields.pop(column_name(path), None)  # or the judge would get it again, as text
        return list(filter(None, map(source_in, cells)))

    def _mapped(self, columns: dict[str, Any]) -> dict[str, Any]:
        if "extra_info" in columns:
            columns["extra_info"] = _as_object("extra_info", columns["extra_info"])
        fields: dict[str, Any] = columns.get("extra_info", {}) | columns
        renamed = {column_name(name): look_up(fields, path) for name, path in self._fields.items()}
        for name, path in self._fields.items():
            if renamed[column_name(name)] is None:
                raise InputError(
                    f"it has no `{path}`, which data.fields.{name} names. It has: {', '.join(fields)}."
                )
        fields.pop("extra_info", None)
        return fields | renamed

    def _render(self, fields: dict[str, Any]) -> str:
        assert self._template
        known = {name: fields[column_name(name)] for name in self._variables if column_name(name) in fields}
        try:
            return self._template.render(known)
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(
                f"the prompt_template fails: {summarize(error)}. The row has: {', '.join(fields)}."
            ) from None


def _variables(template: str) -> set[str]:
    without_functions = jinja2.Environment()
    without_functions.globals = {}  # a row may have a field `range` or `namespace`
    return jinja2.meta.find_undeclared_variables(without_functions.parse(template))


def _plain(value: Any) -> Any:
    """The value as JSON can hold it. Parquet also has dates, decimals, bytes and NaN."""
    if isinstance(value, Arguments | Binary):
        return value
    if isinstance(value, dict):
        return {str(key): plain for key, item in value.items() if (plain := _plain(item)) is not None}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, bytes):
        binary = Binary(value.decode(errors="replace"))
        binary.data = value
        return binary
    return value if isinstance(value, str | int | float | None) else str(value)


def _take(fields: dict[str, Any], names: tuple[str, ...], stated: set[str]) -> Any:
    """A column of the row itself comes before a field of its extra_info, and a filled one before a blank."""
    present = [name for name in names if name in fields]
    present.sort(key=lambda name: (_as_text(fields[name]) is None, name not in stated))
    return fields.pop(present[0]) if present else None


def _as_text(value: Any) -> str | None:
    text = value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)
    return text if text and not text.isspace() else None


def _parse_cell(text: str) -> Any:
    """A table holds a list or an object as text: JSON, or Python's spelling if pandas wrote it."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return _plain(parse(text))
    return None


def _as_object(name: str, value: Any) -> dict[str, Any]:
    parsed = _parse_cell(value or "{}") if isinstance(value, str) else value
    if not isinstance(parsed, dict):
        raise InputError(f"`{name}` must be an object, not {str(value)[:40]!r}.")
    return by_column_name(parsed)


def _messages(prompt: Any) -> list[Message]:
    if isinstance(prompt, str):
        written = _WRITTEN_MESSAGES.match(prompt)
        prompt = _parse_cell(prompt) if written else [{"role": "user", "content": prompt}]
        if prompt is None:
            raise InputError("the prompt begins as a list of messages, but is not valid JSON.")
    if not isinstance(prompt, list):
        raise InputError(f"the prompt must be text or a list of messages, not {str(prompt)[:40]!r}.")
    messages = [_message(message) for message in prompt]
    if messages and messages[-1]["role"] == "assistant":
        raise InputError("the prompt ends with the assistant's message, which is the policy's to write.")
    return messages


def _message(written: Any) -> Message:
    message = by_column_name(written) if isinstance(written, dict) else {}
    role = str(message.get("role")).strip().lower()
    content = message.get("content", "" if "tool_calls" in message else None)
    is_parts = isinstance(content, list) and all(
        isinstance(part, dict) and ("text" in part or _is_image(part)) for part in content
    )
    if role not in _ROLES or not (is_parts or isinstance(content, str)):
        raise InputError(
            f"a message needs a `role` ({', '.join(_ROLES)}) and text or images as its `content`, "
            f"not {str(written)[:80]}."
        )
    return message | {"role": role, "content": content}


def _is_image(part: dict[str, Any]) -> bool:
    return part.get("type", "image" if "image" in part else None) in _IMAGE_PARTS


def _with_images(
    written: list[Message], listed: list[ImageSource]
) -> tuple[list[Message], list[ImageSource]]:
    """The messages with a bare part for each image, and the images in that order.

    Those `listed` in columns go to the image parts that bring none, or else to verl's markers, or else
    before the user's first words.
    """
    pieces = [parts(message["content"]) for message in written]
    images = [source_in(part) for own in pieces for part in own if _is_image(part)]
    contents = [
        joined(*([IMAGE] if _is_image(part) else str(part["text"]) for part in own)) for own in pieces
    ]
    roles = [message["role"] for message in written]
    if listed and not images:
        contents = [
            _at_markers(text) if role == "user" else text for role, text in zip(roles, contents, strict=True)
        ]
        if "user" in roles and all(isinstance(content, str) for content in contents):
            contents[roles.index("user")] = joined([IMAGE] * len(listed), contents[roles.index("user")])
        images = [None] * sum(parts(content).count(IMAGE) for content in contents)
    if images.count(None) != len(listed):
        raise InputError(
            f"the prompt has {images.count(None)} places for an image ({_MARKER}, or an image part without "
            f"a file), and the row's image columns hold {len(listed)}."
        )
    if len(images) > MAX_IMAGES:
        raise InputError(f"it has {len(images)} images. A prompt may have {MAX_IMAGES}.")
    if any(
        role != "user" and not isinstance(content, str) for role, content in zip(roles, contents, strict=True)
    ):
        raise InputError("only the user's messages can have images.")
    if not (images or any(str(content).strip() for content in contents)):
        raise InputError("the prompt is empty.")
    messages = [message | {"content": content} for message, content in zip(written, contents, strict=True)]
    rest = iter(listed)
    return messages, [image or next(rest) for image in images]


def _at_markers(content: Content) -> Content:
    pieces = re.split(f"({_MARKER})", str(content))
    return joined(*([IMAGE] if piece == _MARKER else piece for piece in pieces))
