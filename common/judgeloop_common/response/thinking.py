"""Tells a response's thinking from its answer, whichever markers the model's family puts around it."""

import sys
from collections.abc import Collection
from dataclasses import dataclass

from judgeloop_common.response import harmony

if sys.version_info >= (3, 11):
    import re
else:  # for judgeloop-client: Python 3.10's `re` has no possessive quantifiers
    import regex as re

MARKERS = {
    "<think>": "</think>",  # Qwen, DeepSeek, GLM and most others
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",  # EXAONE
    "[THINK]": "[/THINK]",  # Magistral, Mistral
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",  # MiniMax
    "\u25c1think\u25b7": "\u25c1/think\u25b7",  # Kimi
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
    "<|inner_prefix|>": "<|inner_suffix|>",  # Apertus
    "<|begin_of_thought|>": "<|end_of_thought|>",  # OpenThinker
    "<|content_thinking|>": "<|end_message|>",  # Inkling
}
"""What opens thinking, and what closes it. They count in any letter case."""

_ANY_CASE = re.IGNORECASE | re.ASCII
_CLOSERS = {opener.lower(): re.compile(re.escape(closer), _ANY_CASE) for opener, closer in MARKERS.items()}
_OPENER = "|".join(map(re.escape, MARKERS))
# Inkling closes its answer with the same token as its thinking, so that one shows nothing by itself.
_CLOSER = "|".join(re.escape(closer) for closer in MARKERS.values() if closer != "<|end_message|>")
_ANY_MARKER = re.compile(f"{_OPENER}|{_CLOSER}", _ANY_CASE)
_ANY_MARKER_OR_HEADER = re.compile("|".join([_OPENER, _CLOSER, *map(re.escape, harmony.TOKENS)]), _ANY_CASE)
_MENTIONS = (
    rf"""(?P<quote>["'`])(?:{_CLOSER}|(?:{_OPENER})(?:(?!(?P=quote)).)*+)(?P=quote)""",
    rf"(?<= )(?:{_OPENER})(?: and (?:{_CLOSER}))? (?-i:tag|block|token|marker|section)s?\b",
    r"(?m:^```\w*+\n(?:(?!```)[\s\S])*+```$)",  # a block of code
    r"""[:,\[(=] ?[rf]?(?P<string>["'])(?:(?!(?P=string))[^\\\n]|\\.)*+(?P=string)(?=\s*+[,}\])])""",
    r"parameter(?:=| name=)(?:(?!parameter(?:>|=| name=))[\s\S])*+parameter>",  # arguments of tool calls
    r"<arg_value>(?:(?!</?arg_value>)[\s\S])*+</arg_value>",
    r'<\|"\|>[\s\S]*?<\|"\|>',
)
"""Where a marker is only mentioned: in quotes, before a word such as "tag", in code, or in an argument."""
_OUTSIDE_THINKING = re.compile(
    "|".join([*_MENTIONS, f"(?P<opener>{_OPENER})|(?P<closer>{_CLOSER})"]), _ANY_CASE
)
_PREFILL = re.compile(rf"({_OPENER}|{re.escape(harmony.ANALYSIS)})\Z", _ANY_CASE)


@dataclass(frozen=True)
class Response:
    """A model's response, split into its thinking and its answer."""

    thinking: str
    """The text of all thinking blocks."""
    answer: str
    """All text outside the thinking blocks. Tool calls are part of it, as they were written."""
    ends_in_thinking: bool = False
    """The last thinking block is never closed."""


@dataclass(frozen=True)
class _Block:
    """Where one thinking block stands in a text, with its markers and without them."""

    start: int
    inner_start: int
    inner_end: int
    end: int

    def thinking(self, text: str) -> str:
        return text[self.inner_start : self.inner_end]

    def closer(self, text: str) -> str:
        """Return the block's closing marker, which is empty if the block never ends."""
        return text[self.inner_end : self.end]


def parse_response(text: str) -> Response:
    """Split a response. No thinking block is in the answer, wherever it stands and whether or not it ends."""
    text = harmony.flatten(text)
    blocks = _blocks(text)
    edges = [0, *(edge for block in blocks for edge in (block.start, block.end)), len(text)]
    outside = (text[start:end].strip() for start, end in zip(edges[::2], edges[1::2], strict=True))
    return Response(
        thinking="\n\n".join(block.thinking(text).strip() for block in blocks),
        answer="\n\n".join(filter(None, outside)),
        ends_in_thinking=bool(blocks) and not blocks[-1].closer(text),
    )


def with_prefill(prompt: str, text: str) -> str:
    """Prepend the thinking marker that the prompt ended in, so that unfinished thinking is seen as such."""
    prefill = _PREFILL.search(prompt.rstrip()[-64:])
    if not prefill or text.lstrip().lower().startswith(prefill[1].lower()):
        return text
    return f"{prefill[1]}\n{text}"


def opened_thinking(prompt_end: str) -> str:
    """Return the thinking that a chat template begins for the model, from its marker on, or else ""."""
    blocks = _blocks(prompt_end)
    return prompt_end[blocks[-1].start :] if blocks and not blocks[-1].closer(prompt_end) else ""


def with_think_tags(text: str, special_tokens: Collection[str]) -> str:
    """Put <think> tags in place of the thinking markers that are among a tokenizer's special tokens.

    One format reward then fits every family. Markers that are plain text stay as the model spelt them.
    """
    pieces, end = [], 0
    for block in _blocks(text):
        closer = MARKERS.get(text[block.start : block.inner_start], block.closer(text))
        if closer != "</think>" and closer in special_tokens:
            tagged = harmony.think_block(block.thinking(text), is_closed=bool(block.closer(text)))
            pieces += [text[end : block.start], tagged]
            end = block.end
    return "".join([*pieces, text[end:]])


def quote_thinking(text: str) -> str:
    """Put a space into each thinking marker, so that no part of the text can pass for thinking."""
    return _ANY_MARKER_OR_HEADER.sub(lambda marker: f"{marker[0][0]} {marker[0][1:]}", text)


def _blocks(text: str) -> list[_Block]:
    blocks: list[_Block] = []
    position = 0 if _ANY_MARKER.search(text) else len(text)
    while found := _OUTSIDE_THINKING.search(text, position):
        position = found.end()
        if opener := found["opener"]:
            closer = _CLOSERS[opener.lower()].search(text, position)
            inner_end, position = closer.span() if closer else (len(text), len(text))
            blocks.append(_Block(found.start(), found.end(), inner_end, position))
        elif found["closer"] and not blocks:  # the prompt opened this block
            blocks.append(_Block(0, 0, *found.span()))
        elif found["closer"] and found["closer"].lower() == blocks[-1].closer(text).lower():
            # The model had not finished after all. Chat templates, too, go by the last closing marker.
            blocks[-1] = _Block(blocks[-1].start, blocks[-1].inner_start, *found.span())
    return blocks
