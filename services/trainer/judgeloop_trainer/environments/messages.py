"""An episode's texts: how it opens for the policy, how much it is shown, and what the judge reads."""

import re
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]

_LIKE_A_HEADING = re.compile(r"^(?=\W*\[(system|user|assistant|tool)\])", re.MULTILINE | re.IGNORECASE)
_LIKE_THINKING = re.compile(r"<(?=/?think>)", re.IGNORECASE)


def without_thinking(text: str) -> str:
    """What the policy only considered is no action."""
    text = text.strip()
    return text.partition("</think>")[2].strip() if text.startswith("<think>") else text


def first_messages(
    given: Sequence[Message], system: str, instructions: str, text: str, *, system_role: bool
) -> list[Message]:
    """The row's messages under an environment's `system` message, and followed by its `text`."""
    messages = [dict(message) for message in given]
    own = messages.pop(0)["content"] if len(messages) > 1 and messages[0]["role"] == "system" else ""
    messages[-1]["content"] = _joined(messages[-1]["content"], text)
    preface = _joined(system or own, instructions)
    if preface and system_role:
        return [{"role": "system", "content": preface}, *messages]
    messages[0]["content"] = _joined(preface, messages[0]["content"])
    return messages


def clipped(text: str, limit: int) -> str:
    if (excess := len(text) - limit) > 0:
        text = f"{text[: limit // 2]}\n[{excess:,} characters left out]\n{text[limit // 2 + excess :]}"
    return text.encode(errors="replace").decode()


def transcript(messages: Sequence[Message]) -> str:
    """It has no thinking. No message can pass for the start of another, or make earlier ones thinking."""
    parts = []
    for message in messages:
        role, text = message["role"], message["content"]
        if text := without_thinking(text) if role == "assistant" else text:
            text = _LIKE_THINKING.sub("< ", _LIKE_A_HEADING.sub("quoted: ", text))
            parts.append(f"[{role}]\n{text}")
    return "\n\n".join(parts)


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
