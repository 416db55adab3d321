"""Makes a provider's prompt cache hit, by sending the first call of a group ahead of the others.

A provider caches a prefix only once a call with it has begun to answer. Calls that arrive together all miss.
"""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from judgeloop_common import clock
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge.backends.base import JudgePrompt
from judgeloop_judge.backends.token_counts import shared_tokens

LEAST_CACHED_TOKENS = 1024
"""OpenAI and Azure cache no shorter prefix."""
_LEAST_ESTIMATED_TOKENS = LEAST_CACHED_TOKENS // 2
"""Text in another script has more tokens than its length suggests."""
_WARM_SECONDS = 300
"""Every provider keeps a prefix for this long."""
_MISSES_TO_GIVE_UP = 64


@dataclass(frozen=True)
class Turn:
    """How a call's turn came."""

    is_first: bool = False
    """Other calls may be waiting for this one."""
    has_waited: bool = False


class PromptCache:
    """Follows which prefixes a provider has cached, and holds calls back until theirs is one of them."""

    def __init__(self) -> None:
        self._first_calls: dict[str, asyncio.Event] = {}
        self._warm: OrderedDict[str, float] = OrderedDict()
        """When a call with each prefix was last answered."""
        self._misses = 0
        self.has_hit = False

    @asynccontextmanager
    async def turn(self, prompt: JudgePrompt, wait_until: float) -> AsyncIterator[Turn]:
        """Wait for the first call with this prefix to end, but not beyond `wait_until`."""
        key, has_waited = prompt.prefix_key, False
        is_worth_it = self._misses < _MISSES_TO_GIVE_UP and shared_tokens(prompt) >= _LEAST_ESTIMATED_TOKENS
        if is_worth_it and not self._is_warm(key) and key in self._first_calls and wait_until > clock.now():
            has_waited = True
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_until - clock.now()):
                    await self._first_calls[key].wait()
        # If the first call failed, the others go together, since its fault may be theirs too.
        if has_waited or not is_worth_it or self._is_warm(key) or key in self._first_calls:
            yield Turn(has_waited=has_waited)
            return
        self._first_calls[key] = asyncio.Event()
        try:
            yield Turn(is_first=True)
        finally:
            self._first_calls.pop(key).set()

    def is_warm(self, prompt: JudgePrompt) -> bool:
        """Tell whether a call with this prefix has been answered lately."""
        return self._is_warm(prompt.prefix_key)

    def answered(self, prompt: JudgePrompt, usage: pb.Usage, *, was_warm: bool) -> None:
        """Record a reply. A provider that keeps missing is not worth waiting for, until it reports a hit."""
        if shared_tokens(prompt) < _LEAST_ESTIMATED_TOKENS:
            return
        if usage.cached_tokens:
            self._misses, self.has_hit = 0, True
        elif was_warm and shared_tokens(prompt) > LEAST_CACHED_TOKENS:
            self._misses += 1
        key = prompt.prefix_key
        self._warm[key] = clock.now()
        self._warm.move_to_end(key)
        while not self._is_warm(next(iter(self._warm))):
            self._warm.popitem(last=False)

    def _is_warm(self, key: str) -> bool:
        return key in self._warm and clock.now() < self._warm[key] + _WARM_SECONDS
