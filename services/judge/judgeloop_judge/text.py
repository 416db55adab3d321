"""Reading a policy's text, which may be hostile or degenerate. Everything here takes linear time."""

import hashlib
import math
import re
from collections.abc import Iterator

# What chat templates use to end a turn or the thinking. A server would read them as its own tokens.
_CONTROL_TOKEN = re.compile(r"<(?=[|\uff5c]|/?(?:think|s|(?:start|end)_of_turn)>)|\[(?=/?INST\])")
_THINK_TAG = re.compile("<(/?)think>", re.IGNORECASE)
_END_TOKEN = re.compile(r"\s*<(?:[|\uff5c][^<>]*[|\uff5c]|/s|eos|pad|end_of_turn)>\Z")


def select(text: str, read: str) -> str:
    """The part of a response that a grader's `read` setting names."""
    if read == "all":
        return text
    if read == "answer":
        return after_thinking(text)
    return tagged(text, read[1:-1]) or ""


def after_thinking(text: str) -> str:
    """Thinking that never ends has no answer. The opening tag may be missing, having been in the prompt."""
    if end := re.search("</think>", text, re.IGNORECASE):
        return text[end.end() :].strip()
    return "" if text.lstrip()[:7].lower() == "<think>" else text.strip()


def with_prefilled_think(prompt: str, text: str) -> str:
    """With the opening tag that the prompt ended in, so that thinking which never ends is seen as such."""
    tag = prompt.rstrip()[-7:]
    return f"{tag}\n{text}" if tag.lower() == "<think>" != text.lstrip()[:7].lower() else text


def count_openings(text: str, tag: str) -> int:
    return len(re.findall(rf"<{re.escape(tag)}[\s>]", text, re.IGNORECASE))


def blocks(text: str, tag: str) -> Iterator[tuple[str, str]]:
    """The attributes and the text of each complete pair of tags, in any letter case."""
    for opening, closing in _pairs(text, tag):
        yield opening[2] or "", text[opening.end() : closing.start()].strip()


def tagged(text: str, tag: str) -> str | None:
    """The text in the last pair of tags. One that is opened again, or is part of the thinking, is a draft."""
    if not (pairs := list(_pairs(text, tag))):
        return None
    opening, closing = pairs[-1]
    before, after = text[: closing.end()], text[closing.end() :]
    if _within_thinking(before, after) or count_openings(after, tag):
        return None
    return text[opening.end() : closing.start()].strip()


def _within_thinking(before: str, after: str) -> bool:
    """A response that ends right here has only forgotten to close its thinking."""
    earlier, later = _THINK_TAG.findall(before), _THINK_TAG.findall(after)
    if earlier[-1:] == ["/"]:
        return False
    return later[:1] == ["/"] or bool(earlier and after.strip())


def _pairs(text: str, tag: str) -> Iterator[tuple[re.Match[str], re.Match[str]]]:
    opening = None
    for found in re.finditer(rf"<(/?){re.escape(tag)}(\s[^<>]*)?>", text, re.IGNORECASE):
        if not found[1]:
            opening = found  # an earlier one was only a mention
        elif opening:
            yield opening, found
            opening = None


def without_end_tokens(text: str) -> str:
    """Without the end-of-turn and padding tokens that a decoder left at its end."""
    end = len(text.rstrip())
    while token := _END_TOKEN.search(text, max(0, end - 40), end):
        end = token.start()
    return text[:end]


def estimate_tokens(text: str) -> int:
    return max(len(text.split()), math.ceil(len(text) / 4))


def defuse(text: str) -> str:
    """Break each control token with a zero-width space, which leaves it readable as text."""
    return _CONTROL_TOKEN.sub("\\g<0>\u200b", text)


def fence(name: str, text: str) -> str:
    """`text` between tags that hold its hash, which it cannot contain and therefore cannot close."""
    text = defuse(text)
    tag = f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return f"<{tag}>\n{text}\n</{tag}>"
