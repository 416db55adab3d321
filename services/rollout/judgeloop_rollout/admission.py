"""The queue in front of the engine."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

MAX_GROUP_SIZE = 4096


class Admission:
    """Lets whole groups in, first come first served, while the engine has room for their samples.

    Waiting here and not inside the engine means that a group takes the policy that is newest when its
    turn comes, which keeps staleness low when generation is the bottleneck.
    """

    def __init__(self, capacity: int, on_change: Callable[[], None]) -> None:
        self.waiting = 0
        self.running = 0
        self._capacity = capacity
        self._on_change = on_change
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def admit(self, samples: int) -> AsyncIterator[Callable[[], None]]:
        """Yields a function to call as each sample ends. A group larger than the engine runs alone."""
        self.waiting += samples
        try:
            async with self._turn:
                while self.running and self.running + samples > self._capacity:
                    self._freed.clear()
                    await self._freed.wait()
        finally:
            self.waiting -= samples
        self._change(samples)

        def release_one() -> None:
            nonlocal samples
            samples -= 1
            self._change(-1)

        try:
            yield release_one
        finally:
            self._change(-samples)

    def _change(self, samples: int) -> None:
        self.running += samples
        self._freed.set()
        self._on_change()
