"""From a record's columns to what a row is made of: messages, task, reference and other fields."""

import ast
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jinja2
import jinja2.meta

from judgeloop_common.errors import InputError, summarize
from judgeloop_common.recipe.data import RowFormat
from judgeloop_common.templates import Sandbox
from judgeloop_trainer.data.columns import by_column_name, column_name, look_up
from judgeloop_trainer.data.json_rows import Arguments

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_PROMPT, _TASK = ("prompt", "messages"), ("task", "data_source")
_WRITTEN_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")


@dataclass(frozen=True)
class Prompt:
    messages: list[Message]
    task: str | None
    reference: str | None
    extra: dict[str, Any]

    @property
    def text(self) -> str:
        """What the judge reads."""
        if [message["role"] for message in self.messages] == ["user"]:
            return str(self.messages[0]["content"])
        return "\n\n".join(f"{message['role']}: {message['content']}" for message in self.messages)


class PromptBuilder:
    def __init__(self, row_format: RowFormat) -> None:
        self._fields, self._system_prompt = row_format.fields or {}, row_format.system_prompt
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
        messages = _messages(prompt)
        if self._system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._system_prompt})
        verl_reference = _as_object("reward_model", fields.pop("reward_model", {})).get("ground_truth")
        if _as_text(verl_reference) and not ("reference" in stated and _as_text(fields["reference"])):
            fields["reference"] = verl_reference
        task, reference = _take(fields, _TASK, stated), fields.pop("reference", None)
        return Prompt(messages, (_as_text(task) or "").strip() or None, _as_text(reference), fields)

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
    if isinstance(value, Arguments):
        return value
    if isinstance(value, dict):
        return {str(key): plain for key, item in value.items() if (plain := _plain(item)) is not None}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, bytes):
        return value.decode(errors="replace")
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
    if not any(message["content"].strip() for message in messages):
        raise InputError("the prompt is empty.")
    if messages[-1]["role"] == "assistant":
        raise InputError("the prompt ends with the assistant's message, which is the policy's to write.")
    return messages


def _message(written: Any) -> Message:
    message = by_column_name(written) if isinstance(written, dict) else {}
    role = str(message.get("role")).strip().lower()
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    if role not in _ROLES or not isinstance(content, str):
        raise InputError(
            f"a message needs a `role` ({', '.join(_ROLES)}) and text as its `content`, "
            f"not {str(written)[:80]}."
        )
    return message | {"role": role, "content": content}
