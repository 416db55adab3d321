"""Keeps the work of a request whose caller has left, for when the same request comes again.

OpenRLHF and many a gateway hang up after a fixed time, and then ask again. If hanging up cancelled the work,
a verdict that takes longer would be paid for each time and never delivered.
"""

import asyncio
from dataclasses import dataclass

from fastapi import Response

from judgeloop_common import clock

KEEP_SECONDS = 60
"""After this, a caller is taken to have gone for good, and no more is spent on its request."""
RETRY_SECONDS = 2
"""For this long, work keeps its place even in a full queue. OpenRLHF asks again after one second."""
MAX_REPLY_BYTES = 64 * 2**20
_BYTES_PER_ENTRY = 2048


@dataclass(eq=False)
class _Entry:
    request_digest: bytes
    work: asyncio.Task[Response]
    left_at: float
    expiry: asyncio.TimerHandle | None = None
    reply_bytes: int = 0


class UnclaimedWork:
    """The requests that nobody waits for. The judge's queue bounds those that still run.

    Only work that was left is ever handed over, and only once, so two callers never share a `fresh` verdict.
    """

    def __init__(self) -> None:
        self._by_request: dict[bytes, list[_Entry]] = {}
        self._running: dict[_Entry, None] = {}
        """A set, in the order in which the callers left."""
        self._reply_bytes = 0

    def keep(self, request_digest: bytes, work: asyncio.Task[Response]) -> None:
        """Let the work go on, and keep it or its reply for `KEEP_SECONDS`."""
        entry = _Entry(request_digest, work, clock.now())
        entry.expiry = asyncio.get_running_loop().call_later(KEEP_SECONDS, self._drop, entry)
        self._by_request.setdefault(request_digest, []).append(entry)
        self._running[entry] = None
        work.add_done_callback(lambda _: self._finished(entry))

    def claim(self, request_digest: bytes) -> asyncio.Task[Response] | None:
        """Hand over the work that was kept for this request, if there is any."""
        if request_digest not in self._by_request:
            return None
        entry = self._by_request[request_digest][0]
        self._forget(entry)
        return entry.work

    def make_room(self) -> None:
        """Cancel the work whose caller has not come straight back, since others wait for its place."""
        while self._running and (oldest := next(iter(self._running))).left_at + RETRY_SECONDS <= clock.now():
            self._drop(oldest)

    def cancel_all(self) -> None:
        for entry in list(self._running):
            self._drop(entry)

    def _finished(self, entry: _Entry) -> None:
        """Keep the reply if there is room. A failure is not kept, since asking again may mend it."""
        if entry not in self._running:
            return
        del self._running[entry]
        if entry.work.cancelled() or entry.work.exception() or entry.work.result().status_code != 200:
            self._forget(entry)
            return
        entry.reply_bytes = len(entry.work.result().body) + _BYTES_PER_ENTRY
        self._reply_bytes += entry.reply_bytes
        if self._reply_bytes > MAX_REPLY_BYTES:
            self._forget(entry)  # the verdict cache still has what a model wrote for it

    def _drop(self, entry: _Entry) -> None:
        self._forget(entry)
        entry.work.cancel()

    def _forget(self, entry: _Entry) -> None:
        assert entry.expiry
        entry.expiry.cancel()
        self._running.pop(entry, None)
        self._reply_bytes -= entry.reply_bytes
        self._by_request[entry.request_digest].remove(entry)
        if not self._by_request[entry.request_digest]:
            del self._by_request[entry.request_digest]
