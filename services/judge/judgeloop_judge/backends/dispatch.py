"""The one queue in front of a backend's endpoints."""

import asyncio
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from judgeloop_judge.backends.faults import Fault
from judgeloop_judge.backends.gate import Gate, Ticket

Admission = tuple[int, Ticket]
"""The index of the gate that a call has entered and must `release`, and its ticket."""
_CALLS_PER_TURN = 8
"""Nothing is sent or heard during a turn of the event loop, so all that a long one admits leaves at once."""


@dataclass(frozen=True)
class _Waiter:
    tokens: int
    preferred: int
    admitted: asyncio.Future[Admission]


class Dispatcher:
    """Admits calls in order, each to its preferred gate or else to the next one that is open."""

    def __init__(self, gates: Sequence[Gate]) -> None:
        self.gates = gates
        self.waiting = 0
        self._queue: deque[_Waiter] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._admitted_this_turn = 0
        self._loop = asyncio.get_running_loop()

    async def acquire(self, tokens: int, preferred: int, *, first: bool) -> Admission:
        waiter = _Waiter(tokens, preferred, self._loop.create_future())
        (self._queue.appendleft if first else self._queue.append)(waiter)
        self._admit()
        self.waiting += 1
        try:
            return await waiter.admitted
        except asyncio.CancelledError:
            if not waiter.admitted.cancelled() and not waiter.admitted.exception():
                self.release(waiter.admitted.result()[0])
            raise
        finally:
            self.waiting -= 1

    def acquire_spare(self, tokens: int, preferred: int) -> Admission | None:
        """A healthy gate, but only if no other call is waiting for it."""
        return None if self.waiting else self._enter(tokens, preferred, probe=False)

    def release(self, index: int) -> None:
        self.gates[index].leave()
        self._admit()

    def turn_away(self, fault: Fault) -> None:
        """Every waiting call shares the fate of the one that was tried, without being sent."""
        while self._queue:
            admitted = self._queue.popleft().admitted
            if not admitted.done():
                admitted.set_exception(Fault(fault.kind, str(fault), fault.retry_after))

    def _enter(self, tokens: int, preferred: int, probe: bool = True) -> Admission | None:
        now = self._loop.time()
        for offset in range(len(self.gates)):
            index = (preferred + offset) % len(self.gates)
            gate = self.gates[index]
            if gate.opens_at() <= now and (probe or not gate.broken):
                return index, gate.enter(now, tokens)
        return None

    def _next_turn(self) -> None:
        self._admitted_this_turn = 0
        self._admit()

    def _admit(self) -> None:
        if self._timer:
            self._timer.cancel()
        while self._queue:
            if self._admitted_this_turn == _CALLS_PER_TURN:
                return
            waiter = self._queue[0]
            if not waiter.admitted.done():
                admission = self._enter(waiter.tokens, waiter.preferred)
                if admission is None:
                    break
                waiter.admitted.set_result(admission)
                self._admitted_this_turn += 1
                if self._admitted_this_turn == 1:
                    self._loop.call_soon(self._next_turn)
            self._queue.popleft()
        if self._queue and (when := min(gate.opens_at() for gate in self.gates)) < math.inf:
            self._timer = self._loop.call_at(when, self._admit)
