"""Decides whether a rejected prompt is the fault of its response or of its row, and sends none twice."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from judgeloop_common import clock
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge.grading import Failed, JudgeRow, Rejected

Prompt = TypeVar("Prompt")

_BLOCKS = ("content_filter", "refusal")
_BLOCK_MEMORY_SECONDS = 600
"""This outlasts a trainer's retries, and ends before somebody has relaxed the filter and resumed."""
_NO_ROOM = (
    "The row is too long for the judge's model even without the response. Shorten its prompt or rubric, "
    "lower max_output_tokens, or use a model with a longer context."
)
_BLOCKED_ROW = "The judge's provider blocks the row even without the response. Change or remove the row."


class RecentBlocks:
    """The prompts that a provider has lately blocked. Sending them again can get an account suspended."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[bytes, tuple[float, str, str]] = OrderedDict()

    def add(self, key: bytes, rejection: Rejected) -> None:
        if str(rejection) in _BLOCKS:
            self._blocks[key] = (clock.now() + _BLOCK_MEMORY_SECONDS, str(rejection), rejection.said)

    def get(self, key: bytes) -> Rejected | None:
        while self._blocks and next(iter(self._blocks.values()))[0] < clock.now():
            self._blocks.popitem(last=False)
        return Rejected(*self._blocks[key][1:]) if key in self._blocks else None


async def blame(
    ask: Callable[[Prompt], Awaitable[Any]], whole: Prompt, without_response: Prompt, row: JudgeRow
) -> Any:
    """Ask, and count a rejection as the response's fault only if the prompt passes without the response.

    Only the provider knows its context and its filter, so it is asked. The cache makes that once a row.
    """
    try:
        return await ask(whole)
    except Rejected as error:
        rejection = error
    if str(rejection) in _BLOCKS and not _has_text_of_its_own(row):
        raise rejection
    try:
        await ask(without_response)
    except Rejected as alone:
        reason = _NO_ROOM if str(alone) == "too_long" else _BLOCKED_ROW
        raise Failed(pb.FAILURE_NO_VERDICT, f"{reason} {alone.said}".strip()) from None
    except Failed as failure:
        if not failure.was_answered:  # a poor output still shows that the prompt passes
            raise
    raise rejection


def _has_text_of_its_own(row: JudgeRow) -> bool:
    """A request that brings nothing but a response and its rubric has no prompt to blame."""
    fields = {name.lower() for name in row.extra} - {"rubric", "rubrics"}
    return bool(row.prompt or row.reference or row.images or fields)
