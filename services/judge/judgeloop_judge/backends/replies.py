"""Reads the model's output from a reply of the Chat Completions or the Responses API."""

import json
import re
from collections import Counter
from itertools import islice
from typing import Any

from judgeloop_common.redaction import mask_known
from judgeloop_judge.backends.base import CallContext
from judgeloop_judge.backends.faults import OUT_OF_ROOM, Fault, FaultKind, classify
from judgeloop_judge.backends.logprobs import add_probabilities
from judgeloop_judge.backends.urls import Route
from judgeloop_judge.grading import Rejected
from judgeloop_judge.schemas import Schema, mismatches

# Finish reasons. Under any other, such as `eos` or `end_turn`, a verdict counts if its JSON is whole.
_FILTERED = re.compile(r"content_filter|safety|recitation|blocklist|prohibited|spii|sensitive|guardrail")
_OUT_OF_ROOM = re.compile(r"length|max_(output_)?tokens|context_window")
_BROKEN_OFF = ("error", "abort", "insufficient_system_resource")
_EXCERPT = 240
"""An error shows this many characters of a malformed reply. `judgeloop ask` shows all of it."""


def read_output(route: Route, reply: Any, schema: Schema, call: CallContext) -> Any:
    """Return the model's output in a 200 reply, which may hold an error, a refusal or half of it instead."""
    try:
        if reply.get("error"):
            raise classify(200, reply, {})
        text = _chat_text(reply["choices"][0]) if route.api == "chat" else _responses_text(reply)
        call.note_reply(text)
        output = _parse(text, schema)
        if call.logprobs:
            add_probabilities(output, schema, _logprobs(route, reply))
        return output
    except (LookupError, TypeError, AttributeError):
        raise Fault(FaultKind.OUTAGE, f"answered 200, but not as the {route.api} API does.") from None


def _chat_text(choice: Any) -> Any:
    if choice.get("error"):
        raise classify(200, choice, {})
    message = choice.get("message") or {}
    if message.get("refusal"):
        raise Rejected("refusal", f"answered: {message['refusal']}")
    _require_finished(choice.get("finish_reason"))
    content = message.get("content")
    if isinstance(content, list):
        content = _text_of_parts(content)
    # With a reasoning parser, vLLM can file a whole output under reasoning.
    return content or message.get("reasoning") or message.get("reasoning_content") or ""


def _responses_text(reply: Any) -> Any:
    messages = [item for item in reply["output"] if item["type"] == "message"]
    text = _text_of_parts(messages[-1]["content"] if messages else [])
    reason = (reply.get("incomplete_details") or {}).get("reason") or reply["status"]
    _require_finished(reason)
    if reason != "completed":
        raise Fault(FaultKind.MALFORMED, f"stopped before its JSON was complete ({reason}).")
    return text


def _text_of_parts(parts: list[Any]) -> str:
    """Join the parts that are the answer, and leave out those that are thinking."""
    for part in parts:
        if part["type"] == "refusal":
            raise Rejected("refusal", f"answered: {part.get('refusal')}")
    return "".join(part["text"] for part in parts if part["type"] in ("text", "output_text"))


def _logprobs(route: Route, reply: Any) -> Any:
    if route.api == "chat":
        return (reply["choices"][0].get("logprobs") or {}).get("content")
    message = [item for item in reply["output"] if item["type"] == "message"][-1]
    return [token for part in message["content"] for token in part.get("logprobs") or ()]


def _require_finished(finish_reason: Any) -> None:
    reason, said = str(finish_reason).lower(), f"stopped its answer for the reason `{finish_reason}`."
    if _FILTERED.search(reason):
        raise Rejected("content_filter", said)
    if reason == "refusal":
        raise Rejected("refusal", said)
    if _OUT_OF_ROOM.search(reason):
        raise Fault(FaultKind.MALFORMED, OUT_OF_ROOM)
    if reason in _BROKEN_OFF:
        raise Fault(FaultKind.OUTAGE, said)


def _parse(text: str, schema: Schema) -> Any:
    """Parse all that follows the thinking as the output.

    A search could find JSON quoted from the response.
    """
    problem = "it is not JSON" if text.strip() else "it is empty"
    for candidate in (text, text.partition("</think>")[2], text.rpartition("</think>")[2]):
        bare = candidate.strip().removeprefix("```json").removeprefix("```").removesuffix("```")
        try:
            output = json.loads(bare, object_pairs_hook=_without_repeats, strict=False)
        except _RepeatedKey as repeat:
            problem = str(repeat)
        except (ValueError, RecursionError):
            continue
        else:
            if not (problem := ", and ".join(islice(mismatches(output, schema), 2))):
                return output
    shown = mask_known(text.rpartition("</think>")[2].strip() or text)
    excerpt = shown if len(shown) <= _EXCERPT else f"{shown[:_EXCERPT]}..."
    raise Fault(FaultKind.MALFORMED, f"wrote a malformed verdict: {problem}. Its reply was {excerpt!r}")


class _RepeatedKey(ValueError):
    pass


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise _RepeatedKey(f"it gives `{key[:30]}` twice")
    return fields
