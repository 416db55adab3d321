"""Queues the calls to a backend, and assigns each to one of its endpoints."""

import asyncio
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from judgeloop_common import clock
from judgeloop_common.service.pacing import WEIGHT_PER_TURN
from judgeloop_judge.backends.faults import Fault
from judgeloop_judge.backends.rate_limiter import RateLimiter, Ticket

_CALLS_PER_TURN = 8
"""Nothing is sent or heard during a turn of the event loop, so all that a long one admits leaves at once."""


class EndpointSlot(NamedTuple):
    """A call's place among those in flight to one endpoint. The holder must `release` that endpoint."""

    endpoint: int
    """This is the endpoint's index in the dispatcher's `limiters`."""
    ticket: Ticket


@dataclass(frozen=True)
class _Waiter:
    tokens: int
    preferred: int
    admitted: asyncio.Future[EndpointSlot]


class Dispatcher:
    """Admits calls in order, each to its preferred endpoint or else to the next whose limiter has room."""

    def __init__(self, limiters: Sequence[RateLimiter]) -> None:
        self.limiters = limiters
        self.waiting = 0
        self._queue: deque[_Waiter] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._admitted_this_turn = 0
        self._loop = asyncio.get_running_loop()

    async def acquire(self, tokens: int, preferred: int, *, has_waited: bool) -> EndpointSlot:
        """Wait until an endpoint can take a call of this many tokens.

        One that `has_waited` already, as a retry has, goes to the head of the queue.
        """
        waiter = _Waiter(tokens, preferred, self._loop.create_future())
        if has_waited:
            self._queue.appendleft(waiter)
        else:
            self._queue.append(waiter)
        self._admit()
        self.waiting += 1
        try:
            return await waiter.admitted
        except asyncio.CancelledError:
            if not waiter.admitted.cancelled() and not waiter.admitted.exception():
                self.release(waiter.admitted.result().endpoint)
            raise
        finally:
            self.waiting -= 1

    def acquire_spare(self, tokens: int, preferred: int) -> EndpointSlot | None:
        """Take a slot at a healthy endpoint for a hedge, but only if one is free and no other call waits."""
        return None if self.waiting else self._enter(tokens, preferred, allow_half_open=False)

    def release(self, index: int) -> None:
        self.limiters[index].leave()
        self._admit()

    def fail_waiting(self, fault: Fault) -> None:
        """Raise the fault of the call that was tried in every waiting call, without sending them."""
        waiters, self._queue = self._queue, deque()
        self._fail_in_turns(waiters, fault)

    def _fail_in_turns(self, waiters: deque[_Waiter], fault: Fault) -> None:
        """Fail a few in each turn of the event loop, which a full queue would hold up for many seconds."""
        for _ in range(min(len(waiters), WEIGHT_PER_TURN)):
            admitted = waiters.popleft().admitted
            if not admitted.done():
                admitted.set_exception(Fault(fault.kind, str(fault), fault.retry_after))
        if waiters:
            self._loop.call_soon(self._fail_in_turns, waiters, fault)

    def _enter(self, tokens: int, preferred: int, allow_half_open: bool = True) -> EndpointSlot | None:
        now = clock.now()
        for offset in range(len(self.limiters)):
            index = (preferred + offset) % len(self.limiters)
            limiter = self.limiters[index]
            if limiter.next_call_at() <= now and (allow_half_open or not limiter.circuit_open):
                return EndpointSlot(index, limiter.enter(now, tokens))
        return None

    def _next_turn(self) -> None:
        self._admitted_this_turn = 0
        self._admit()

    def _admit(self) -> None:
        """Admit calls from the head of the queue, and set a timer for when the next one may go."""
        if self._timer:
            self._timer.cancel()
        while self._queue:
            if self._admitted_this_turn == _CALLS_PER_TURN:
                return
            waiter = self._queue[0]
            if not waiter.admitted.done():
                slot = self._enter(waiter.tokens, waiter.preferred)
                if slot is None:
                    break
                waiter.admitted.set_result(slot)
                self._admitted_this_turn += 1
                if self._admitted_this_turn == 1:
                    self._loop.call_soon(self._next_turn)
            self._queue.popleft()
        if self._queue:
            next_call_at = min(limiter.next_call_at() for limiter in self.limiters)
            if next_call_at < math.inf:  # otherwise the next `release` admits
                self._timer = self._loop.call_later(next_call_at - clock.now(), self._admit)
