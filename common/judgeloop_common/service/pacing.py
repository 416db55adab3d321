"""Spreads a burst of work over many turns of the event loop, which answers nobody during a turn."""

import asyncio
from collections import deque

WEIGHT_PER_TURN = 16
_BYTES_PER_WEIGHT = 2**15


class Pacer:
    """Lets callers go on in the order of their arrival, a few in each turn of the event loop.

    It holds nobody back while there are only a few, and it does not limit how many are at work.
    """

    def __init__(self) -> None:
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._weight_this_turn = 0

    async def wait(self, size: int = 0) -> None:
        """Wait for a turn that has room. `size` is the length of the text that the caller will work on."""
        weight = 1 + size // _BYTES_PER_WEIGHT
        if self._weight_this_turn < WEIGHT_PER_TURN:
            self._count(weight)
        else:
            admitted = asyncio.get_running_loop().create_future()
            self._waiting.append((weight, admitted))
            await admitted

    def _count(self, weight: int) -> None:
        if not self._weight_this_turn:
            asyncio.get_running_loop().call_soon(self._next_turn)
        self._weight_this_turn += weight

    def _next_turn(self) -> None:
        self._weight_this_turn = 0
        while self._waiting and self._weight_this_turn < WEIGHT_PER_TURN:
            weight, admitted = self._waiting.popleft()
            if not admitted.cancelled():
                admitted.set_result(None)
                self._count(weight)
