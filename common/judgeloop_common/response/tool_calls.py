"""Reads tool calls out of an answer, in each model family's own syntax."""

import ast
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

if sys.version_info >= (3, 11):
    import re
else:  # for judgeloop-client: Python 3.10's `re` has no possessive quantifiers
    import regex as re


@dataclass(frozen=True)
class ToolCall:
    """A call as the model wrote it. Nothing has checked that there is such a tool."""

    name: str
    arguments: dict[str, Any]
    untyped: bool = False
    """The syntax holds only text, so the tool's schema decides which arguments are numbers or lists."""


@dataclass(frozen=True)
class MalformedCall:
    """Something that begins as a call, and cannot be read."""

    reason: str


class Unreadable(Exception):
    """A tool call cannot be parsed. The message says why, in words for the model that wrote it."""


Reader = Callable[[re.Match[str]], tuple[list[ToolCall], int]]
"""Parses the calls that follow a marker, and returns them with the position at which they end."""

_NOT_CLOSED = "a tag is not closed"
_MAX_PYTHON_CHARACTERS = 2**18
_MAX_MALFORMED = 32
"""Each failed attempt may read to the end of the text."""


def read_tool_calls(answer: str) -> Iterator[ToolCall | MalformedCall]:
    """Yield each call that a marker announces, in order. A marker inside an argument begins no call."""
    position = malformed = 0
    while malformed < _MAX_MALFORMED and (found := _ANY_START.search(answer, position)):
        marker, reader = next(
            (marker, reader) for start, reader in _SYNTAXES if (marker := start.match(answer, found.start()))
        )
        try:
            calls, position = reader(marker)
        except Unreadable as error:
            position, malformed = max(marker.end(), found.start() + 1), malformed + 1
            yield MalformedCall(str(error))
        else:
            yield from calls


def first_call_at(answer: str) -> int | None:
    """Return where the first marked call begins, or the marker before it that opens a list of calls."""
    if not (call := _ANY_START.search(answer)):
        return None
    return (_LIST_START.search(answer, 0, call.start()) or call).start()


def decode_json(text: str, start: int = 0) -> tuple[Any, int]:
    """Return the JSON value that begins at `start`, and the position at which it ends."""
    try:
        value, end = json.JSONDecoder(strict=False, parse_constant=_refuse_constant).raw_decode(text, start)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # refuses half a character, and 1e999
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"this is not valid JSON ({getattr(error, 'msg', 'a bad value')})") from None
    return value, end


def call_from_object(written: Any) -> ToolCall:
    """Return the call that a JSON object such as {"name": ..., "arguments": ...} stands for."""
    if not isinstance(written, dict):
        raise Unreadable("a call is a JSON object")
    arguments: Any = next((written[key] for key in ("arguments", "parameters", "args") if key in written), {})
    if isinstance(arguments, str):
        arguments, _ = decode_json(arguments.strip())
    return _call(written.get("name", written.get("tool_name")), arguments)


def _call(name: Any, arguments: Any) -> ToolCall:
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise Unreadable("a call needs a `name`, and an object as its `arguments`")
    return ToolCall(name.strip(), arguments)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(name)


def _json_objects(marker: re.Match[str]) -> tuple[list[ToolCall], int]:
    written, end = decode_json(marker.string, marker.end())
    return [call_from_object(each) for each in (written if isinstance(written, list) else [written])], end


def _name_then_json(marker: re.Match[str]) -> tuple[list[ToolCall], int]:
    arguments, end = decode_json(marker.string, marker.end())
    return [_call(marker[1], arguments)], end


def _tagged_arguments(opening: str, closing: str, call_end: str) -> Reader:
    """Return a reader of arguments that each stand between tags. The pattern `opening` captures the name."""
    next_tag = re.compile(f"{opening}|{call_end}")
    value_end = re.compile(closing)

    def read(marker: re.Match[str]) -> tuple[list[ToolCall], int]:
        text, position, arguments = marker.string, marker.end(), {}
        while (tag := next_tag.search(text, position)) and tag[1] is not None:
            if not (closed := value_end.search(text, tag.end())):
                raise Unreadable(_NOT_CLOSED)
            value = text[tag.end() : closed.start()]
            arguments[tag[1].strip()] = value.removeprefix("\n").removesuffix("\n")
            position = closed.end()
        if not tag:
            raise Unreadable(_NOT_CLOSED)
        return [ToolCall(marker[1].strip(), arguments, untyped=True)], tag.end()

    return read


def _gemma(marker: re.Match[str]) -> tuple[list[ToolCall], int]:
    """Read Gemma's call. Its arguments are JSON with bare keys, and a token for each string's quotes."""
    body, end = _up_to(marker, r"<tool_call\|>|<end_function_call>")
    pieces = re.split(r'<\|"\|>|<escape>', body)
    pieces[::2] = [re.sub(r"(?<=[{,])\s*+([\w.-]++)\s*+:", r'"\1":', piece) for piece in pieces[::2]]
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return [_call(marker[1], decode_json("".join(pieces))[0])], end


def _python(marker: re.Match[str]) -> tuple[list[ToolCall], int]:
    """Read calls such as get(city="Hull"), in a list or one on each line. They are parsed, and never run."""
    body, end = _up_to(marker, r"<\|tool_call_end\|>|</function_calls>|<\|python_end\|>|\Z")
    try:
        statements: list[Any] = ast.parse(body[:_MAX_PYTHON_CHARACTERS].strip()).body
        nodes = [node for each in statements for node in getattr(each.value, "elts", [each.value])]
        if any(node.args for node in nodes):
            raise Unreadable("each argument needs its name")
        written = [
            {
                "name": ast.unparse(node.func),
                "arguments": {each.arg: _literal(each) for each in node.keywords},
            }
            for node in nodes
        ]
        return list(map(call_from_object, decode_json(json.dumps(written))[0])), end
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError):
        raise Unreadable("a call is written as TOOL(ARGUMENT=VALUE), with plain values") from None


def _literal(argument: ast.keyword) -> Any:
    """Templates write a value as Python or as JSON, which spell three words differently."""
    words = {"true": True, "false": False, "null": None}

    class JsonWords(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return ast.Constant(words[node.id]) if node.id in words else node

    return ast.literal_eval(JsonWords().visit(argument.value))


def _up_to(marker: re.Match[str], closing: str) -> tuple[str, int]:
    if not (closed := re.compile(closing).search(marker.string, marker.end())):
        raise Unreadable(_NOT_CLOSED)
    return marker.string[marker.end() : closed.start()], closed.end()


_NAME = r"([\w.:-]{1,200})"
_DEEPSEEK_CALL = "<\uff5ctool\u2581call\u2581begin\uff5c>"
_DEEPSEEK_SEPARATOR = "<\uff5ctool\u2581sep\uff5c>"
_NAMESPACE = "(?:\\w{1,20}:|\uff5cDSML\uff5c ?)?"
_STARTS: dict[str, Reader] = {
    # Llama's custom tools; Qwen3-Coder, Nemotron and Seed; GLM; MiniMax, Muse and DeepSeek from V3.2.
    rf"<function={_NAME}>\s*+(?=\{{)": _name_then_json,
    r"(?:<tool_call>\s*+)?<function=([^<>]{0,200})>?": _tagged_arguments(
        "<parameter=([^<>]*+)>", "</parameter>", "</function>"
    ),
    rf"<tool_call>\s*+{_NAME}\s*+(?=<arg_key>|</tool_call>)": _tagged_arguments(
        r"<arg_key>([^<>]*+)</arg_key>\s*+<arg_value>", "</arg_value>", "</tool_call>"
    ),
    rf'<{_NAMESPACE}invoke name="{_NAME}">': _tagged_arguments(
        rf'<{_NAMESPACE}parameter name="([^"<>]*+)"[^<>]*+>',
        f"</{_NAMESPACE}parameter>",
        f"</{_NAMESPACE}invoke>",
    ),
    # Mistral; DeepSeek up to V3.1; Kimi; Gemma.
    rf"\[TOOL_CALLS\]\s*+{_NAME}(?:\[CALL_ID\]\w*+)?(?:\[ARGS\])?\s*+": _name_then_json,
    rf"{_DEEPSEEK_CALL}(?:function{_DEEPSEEK_SEPARATOR})?{_NAME}(?:{_DEEPSEEK_SEPARATOR}|\s*+```json)\s*+": (
        _name_then_json
    ),
    r"<\|tool_call_begin\|>\s*+(?:functions\.)?([\w.-]{1,200}):\d++\s*+<\|tool_call_argument_begin\|>\s*+": (
        _name_then_json
    ),
    rf"(?:<\|tool_call>|<start_function_call>)(?:call:)?{_NAME}?": _gemma,
    # LFM2, OLMo 3 and Llama from 3.2.
    r"(?:<\|tool_call_start\|>|<function_calls>|<\|python_start\|>)(?!\s*+(?:<|\[?\{))": _python,
    r"\A(?=\[[\w.]{1,200}\(\w{1,200}=)": _python,
    # Hermes and Qwen; older Mistral; Granite and Phi; Llama 3.1; Command; Nemotron; LFM2; Inkling.
    r"(?:<tool_call>|\[TOOL_CALLS\]|<\|tool_call\|>|<\|python_tag\|>|<\|START_ACTION\|>|<TOOLCALL>"
    r"|<\|tool_call_start\|>|<\|content_invoke_tool_json\|>)\s*+": _json_objects,
}
"""What begins a call, and how to read on. Of two that match at one place, the earlier counts."""
_SYNTAXES = [(re.compile(start), reader) for start, reader in _STARTS.items()]
_ANY_START = re.compile("|".join(_STARTS))
_LIST_START = re.compile(
    f"<{_NAMESPACE}(?:function_calls|calls|tool_call)>|<\uff5ctool\u2581calls\u2581begin|<\\|tool_calls_section_begin"
)
