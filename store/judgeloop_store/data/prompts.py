"""From a record's columns to what a row is made of: messages, images, task, reference and other fields."""

import itertools
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import jinja2
import jinja2.meta

from judgeloop_common.errors import InputError, summarize
from judgeloop_common.recipe.data import RowFormat
from judgeloop_common.templates import JinjaSandbox
from judgeloop_store.content import labelled_text
from judgeloop_store.data import instructions
from judgeloop_store.data.cells import as_object, as_text, plain, unpacked
from judgeloop_store.data.columns import by_column_name, column_name, look_up
from judgeloop_store.data.image_cells import ImageSource, source_in
from judgeloop_store.data.messages import (
    Message,
    from_sharegpt,
    read_messages,
    with_calls_as_text,
    with_images,
    with_plain_calls,
    with_system,
    without_answer,
)
from judgeloop_store.data.tools import Tool, read_tools

log = logging.getLogger(__name__)

_PROMPT, _TASK = ("prompt", "messages"), ("task", "data_source")
_CONVERSATION = ("conversations", "conversation")
"""Beside a prompt, these are fields like any other."""
_IMAGE_COLUMNS = ["images", "image"]

EnvironmentColumns = Callable[[str | None], Collection[str]]
"""Such a function maps a row's task to the columns that its environment decides about."""


@dataclass(frozen=True)
class Prompt:
    """A row as it has been read from its columns, before any chat template or tokenizer."""

    messages: list[Message]
    task: str | None
    reference: str | None
    extra: dict[str, Any]
    images: list[ImageSource]
    """There is one source for each image part of the messages."""
    template_args: dict[str, Any] = field(default_factory=dict)
    """These are the row's own variables for the chat template."""
    tools: list[Tool] = field(default_factory=list)
    literal: "Prompt | None" = None
    """This is the row as an earlier release read it: its prompt cell literally, and no other column.

    It is None if the row cannot be read that way. Its digest lets a run of that release resume.
    """
    is_text: bool = False
    """Whether the row's prompt was plain text, and not messages."""

    @property
    def text(self) -> str:
        """The prompt as the judge reads it."""
        return judged_text([each | {"content": with_calls_as_text(each)} for each in self.messages])


def judged_text(messages: list[Message]) -> str:
    """Return a lone message of the user's as it is, and any other conversation as a transcript with roles."""
    labels = (f"[image {number}]" for number in itertools.count(1))
    if [message["role"] for message in messages] == ["user"]:
        return labelled_text(messages[0]["content"], labels)
    return "\n\n".join(f"{each['role']}: {labelled_text(each['content'], labels)}" for each in messages)


class PromptBuilder:
    """Makes a `Prompt` of each record, under a source's field names, template and system prompt."""

    def __init__(self, row_format: RowFormat, environment_columns: EnvironmentColumns = lambda _: ()) -> None:
        self._environment_columns = environment_columns
        self._fields, self._system_prompt = row_format.fields or {}, row_format.system_prompt
        named = _IMAGE_COLUMNS if row_format.image_columns is None else row_format.image_columns
        self._image_columns = list(map(column_name, named))
        self._template, self._variables = None, set[str]()
        if row_format.prompt_template:
            sandbox = JinjaSandbox()
            try:
                self._template = sandbox.from_string(row_format.prompt_template)
            except jinja2.TemplateSyntaxError as error:
                raise InputError(f"The prompt_template, line {error.lineno}: {error.message}") from None
            self._variables = _variables(row_format.prompt_template)
            if not self._variables:
                raise InputError("The prompt_template uses no field of the row. Write one as {{ question }}.")
        renamed = [path for name, path in self._fields.items() if column_name(name) != column_name(path)]
        self._placed = set(map(column_name, [*renamed, *self._variables]))
        """The recipe gives these columns a meaning of its own."""

    @property
    def expected_columns(self) -> set[str]:
        """The column names by which a table's header is recognised."""
        names = [*_PROMPT, *_CONVERSATION, *_TASK, "reference", *self._fields.values(), *self._variables]
        return {column_name(name) for name in names}

    def build(self, record: dict[str, Any]) -> Prompt:
        """Read one record. Raises an `InputError`, to which the caller adds the file and the row."""
        own = by_column_name(plain(record))
        fields = self._mapped(own)
        stated = own.keys() | set(map(column_name, self._fields))
        cell, is_conversation = self._take_prompt(fields, stated)
        turns = None if self._template else from_sharegpt(cell)
        if is_conversation and isinstance(turns := turns or unpacked(cell), str):
            raise InputError(f"its conversation must be a list of messages, not {turns[:40]!r}.")
        written, answer = without_answer(read_messages(turns or cell))
        is_text = not turns and written == [{"role": "user", "content": cell}]
        written, images = with_images(written, self._take_images(fields, stated))
        task = (as_text(_take(fields, _TASK, stated)) or "").strip() or None
        reference = _take_reference(fields, stated)
        literal = None
        if turns is None and answer is None:
            literal = Prompt(self._with_system_prompt(written), task, reference, fields, images)
        elif turns and isinstance(cell, str) and not (is_conversation or images):
            as_one_message = self._with_system_prompt([{"role": "user", "content": cell}])
            literal = Prompt(as_one_message, task, reference, fields, images)
        if "prompt" not in own:  # there, the assistant's last words may be only the start of an answer
            reference = reference or as_text(answer)
        columns = {name: fields[name] for name in fields.keys() & stated - self._placed}
        template_args = instructions.template_variables(columns)
        if "tools" in template_args:
            columns["tools"] = template_args.pop("tools")
        messages, tools = self._instructed(with_plain_calls(written), columns, task)
        return Prompt(messages, task, reference, fields, images, template_args, tools, literal, is_text)

    def _take_prompt(self, fields: dict[str, Any], stated: set[str]) -> tuple[Any, bool]:
        """Take out the text or the messages, and say whether they were in a column for conversations."""
        columns = ", ".join(fields)
        rendered = self._render(fields) if self._template else None
        cell = _take(fields, _PROMPT, stated)
        if rendered is not None:
            return rendered, False
        if not as_text(cell) and (chat := _take(fields, _CONVERSATION, stated)) is not None:
            return chat, True
        if cell is None:
            raise InputError(
                f"its `prompt` is missing or empty. It has: {columns}. "
                "If the prompt is one of those, set data.fields.prompt to its name."
            )
        return cell, False

    def _instructed(
        self, messages: list[Message], columns: dict[str, Any], task: str | None
    ) -> tuple[list[Message], list[Tool]]:
        """Return the messages under the row's system message, and the tools that they do not list."""
        if columns.keys() & {*instructions.SYSTEM_COLUMNS, *instructions.TOOL_COLUMNS}:
            left_out = self._environment_columns(task)
            columns = {name: cell for name, cell in columns.items() if name not in left_out}
        for text in reversed(instructions.system_texts(columns)):
            messages = with_system(messages, text)
        messages = self._with_system_prompt(messages)
        tools = _tools(columns)
        return messages, [] if instructions.already_listed(tools, messages) else tools

    def _with_system_prompt(self, messages: list[Message]) -> list[Message]:
        if self._system_prompt and messages[0]["role"] != "system":
            return with_system(messages, self._system_prompt)
        return messages

    def _take_images(self, fields: dict[str, Any], stated: set[str]) -> list[ImageSource]:
        cells = []
        for name in filter(stated.__contains__, self._image_columns):
            cell = unpacked(fields.pop(name))
            cells += cell if isinstance(cell, list) else [cell]
        for name, path in self._fields.items():
            if column_name(name) in self._image_columns:
                fields.pop(column_name(path), None)  # or the judge would get it again, as text
        return list(filter(None, map(source_in, cells)))

    def _mapped(self, columns: dict[str, Any]) -> dict[str, Any]:
        if "extra_info" in columns:
            columns["extra_info"] = as_object("extra_info", columns["extra_info"])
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


def _take_reference(fields: dict[str, Any], stated: set[str]) -> str | None:
    verl_reference = as_object("reward_model", fields.pop("reward_model", {})).get("ground_truth")
    if as_text(verl_reference) and not ("reference" in stated and as_text(fields["reference"])):
        fields["reference"] = verl_reference
    return as_text(fields.pop("reference", None))


def _tools(columns: dict[str, Any]) -> list[Tool]:
    for name in filter(columns.__contains__, instructions.TOOL_COLUMNS):
        try:
            tools = read_tools(columns[name])
        except InputError as error:
            raise InputError(
                f"`{name}`: {error} If the column is not for the policy, rename it with data.fields."
            ) from None
        if tools is None:
            _warn_of_no_schemas(name)
        elif tools:
            return tools
    return []


@cache
def _warn_of_no_schemas(column: str) -> None:
    log.warning("A row's `%s` holds no JSON schemas of tools, so only graders see it.", column)


def _variables(template: str) -> set[str]:
    without_functions = jinja2.Environment()
    without_functions.globals = {}  # a row may have a field `range` or `namespace`
    return jinja2.meta.find_undeclared_variables(without_functions.parse(template))


def _take(fields: dict[str, Any], names: tuple[str, ...], stated: set[str]) -> Any:
    """A column of the row itself comes before a field of its extra_info, and a filled one before a blank."""
    present = [name for name in names if name in fields]
    present.sort(key=lambda name: (as_text(fields[name]) is None, name not in stated))
    return fields.pop(present[0]) if present else None
