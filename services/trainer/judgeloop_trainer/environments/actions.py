"""From the policy's words to tool calls, in the model's own format or a plain one."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, NoReturn

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.episodes import ActionFormat
from judgeloop_trainer.environments.base import Opening, Tool
from judgeloop_trainer.environments.messages import without_thinking

MAX_CALLS = 16
"""In one message."""

_JSON_CALL = '{"name": "TOOL", "arguments": {"ARGUMENT": "VALUE"}}'
_EXAMPLES = {
    "hermes": f"<tool_call>\n{_JSON_CALL}\n</tool_call>",
    "qwen": "<tool_call>\n<function=TOOL>\n<parameter=ARGUMENT>\nVALUE\n</parameter>\n"
    "</function>\n</tool_call>",
    "json": _JSON_CALL,
    "text": "the action, in plain words",
}
_HERMES_START = re.compile(r"<tool_call>\s*")
_JSON_START = re.compile(r"""\{\s*["']""")


@dataclass(frozen=True)
class Call:
    tool: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Mistake:
    """A call that cannot be made. The policy is told why."""

    text: str


class Actions:
    def __init__(self, opening: Opening, wanted: ActionFormat, chat_template: str) -> None:
        own = _own_format(chat_template)
        self._format = "text" if opening.plain_text else (own or "json") if wanted == "auto" else wanted
        self._tools = {tool.name: tool for tool in opening.tools}
        self._until_done = opening.until_done
        self.in_template = bool(self._tools) and self._format == own and "tools" in chat_template
        """The chat template describes the tools, and has a role for their results."""
        if self._format == "text" and self._tools:
            self._text_call("")

    @property
    def schemas(self) -> list[dict[str, Any]]:
        return [{"type": "function", "function": vars(tool)} for tool in self._tools.values()]

    @property
    def instructions(self) -> str:
        """For the system message of a model whose template will not say it."""
        if self.in_template or self._format == "text" or not self._tools:
            return ""
        listed = "\n".join(json.dumps(vars(tool), ensure_ascii=False) for tool in self._tools.values())
        ending = "" if self._until_done else "\nWhen you are done, answer without a call."
        return f"You have these tools:\n{listed}\nTo call one, write:\n{_EXAMPLES[self._format]}{ending}"

    def read(self, message: str) -> list[Call | Mistake]:
        """Empty if the message is a final answer."""
        if not self._tools:
            return []
        read = {"hermes": self._hermes, "qwen": self._qwen, "json": self._json, "text": self._text}
        found = list(islice(read[self._format](without_thinking(message)), MAX_CALLS + 1))
        if len(found) > MAX_CALLS:
            found[-1] = Mistake(f"Error: only the first {MAX_CALLS} calls of a message are made.")
        return found or ([self._malformed("there is no action")] if self._until_done else [])

    def _hermes(self, text: str) -> Iterator[Call | Mistake]:
        end = 0
        while start := _HERMES_START.search(text, end):
            call, end = self._json_call(text, start.end())
            yield call

    def _json(self, text: str) -> Iterator[Call | Mistake]:
        end = 0
        while start := _JSON_START.search(text, end):
            call, end = self._json_call(text, start.start())
            if self._is_meant_as_a_call(text[start.start() : end if end > start.start() else None]):
                yield call
            if end == start.start():  # whatever follows may be the inside of the broken one
                return

    def _is_meant_as_a_call(self, written: str) -> bool:
        """A final answer may hold JSON too."""
        tool, *others = self._tools.values()
        keys = ["arguments", "parameters", *self._tools, *(() if others else _properties(tool))]
        return self._until_done or any(f"{quote}{key}{quote}" in written for key in keys for quote in "\"'")

    def _json_call(self, text: str, start: int) -> tuple[Call | Mistake, int]:
        decoder = json.JSONDecoder(strict=False, parse_constant=_refuse_constant)
        try:
            written, end = decoder.raw_decode(text, start)
            if not isinstance(written, dict):
                return self._malformed("a call is a JSON object"), end
            arguments = written.get("arguments", written.get("parameters", {}))
            arguments = decoder.decode(arguments) if isinstance(arguments, str) else arguments
            json.dumps([written, arguments], ensure_ascii=False, allow_nan=False).encode()  # half a character
        except (ValueError, RecursionError) as error:
            return self._malformed(f"this is not valid JSON ({getattr(error, 'msg', 'a bad value')})"), start
        is_call = "arguments" in written or str(written.get("name")) in self._tools
        if not is_call and self._format == "json" and len(self._tools) == 1:
            return self._checked(next(iter(self._tools)), written), end
        if not (isinstance(written.get("name"), str) and isinstance(arguments, dict)):
            return self._malformed("a call needs a `name`, and an object as its `arguments`"), end
        return self._checked(written["name"], arguments), end

    def _qwen(self, text: str) -> Iterator[Call | Mistake]:
        blocks = text.split("<function=")[1:]
        if not blocks and "<tool_call>" in text:
            yield self._malformed("there is no <function=TOOL>")
        for block in blocks:
            name, _, rest = block.partition(">")
            body, closed, _ = rest.partition("</function>")
            parts = [part.partition(">") for part in body.split("<parameter=")[1:]]
            if not closed or any("</parameter>" not in value for _, _, value in parts):
                yield self._malformed("a tag is not closed")
                continue
            tool = self._tools.get(name.strip())
            arguments = {key.strip(): _typed(value, _properties(tool).get(key)) for key, _, value in parts}
            yield self._checked(name.strip(), arguments)

    def _text(self, text: str) -> Iterator[Call]:
        yield self._text_call(text)  # even silence, or it would escape the environment's penalties

    def _text_call(self, text: str) -> Call:
        tool, *others = self._tools.values()
        names = tool.parameters.get("required") or list(_properties(tool))
        if others or len(names) != 1:
            raise InputError(
                "`actions: text` needs one tool with one required argument, and this environment has "
                f"{', '.join(self._tools)}. Set `actions` to auto or json."
            )
        return Call(tool.name, {names[0]: text})

    def _checked(self, name: str, arguments: dict[str, Any]) -> Call | Mistake:
        if name not in self._tools:
            return Mistake(f"Error: there is no tool `{name[:100]}`. The tools: {', '.join(self._tools)}.")
        if missing := [
            key for key in self._tools[name].parameters.get("required", ()) if key not in arguments
        ]:
            return Mistake(f"Error: `{name}` needs the arguments {', '.join(missing)}.")
        return Call(name, arguments)

    def _malformed(self, why: str) -> Mistake:
        return Mistake(f"Error: {why}. Write:\n{_EXAMPLES[self._format]}")


def _own_format(chat_template: str) -> str:
    if "<function=" in chat_template:
        return "qwen"
    is_glm = "<arg_key>" in chat_template  # the same outer tag, with other contents
    return "hermes" if "<tool_call>" in chat_template and not is_glm else ""


def _properties(tool: Tool | None) -> Mapping[str, Any]:
    return tool.parameters.get("properties", {}) if tool else {}


def _typed(written: str, schema: Any) -> Any:
    """Qwen's tags hold only text, so the tool's schema decides what it means."""
    text = written.rpartition("</parameter>")[0].removeprefix("\n").removesuffix("\n")
    choices = schema.get("anyOf", [schema]) if isinstance(schema, dict) else []
    if any(isinstance(choice, dict) and "string" in choice.get("type", "") for choice in choices):
        return text
    try:
        spelt = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text)
        return json.loads(spelt, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        return text


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(name)
