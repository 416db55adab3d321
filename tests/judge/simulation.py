"""Simulated time and a provider without sockets, for tests whose outcome depends on when things happen.

    @in_simulated_time
    async def test_something():
        async with judging(SimulatedProvider(latency=2)) as ask: ...

Time passes only while every task waits, and then jumps to the next timer. Such a test takes the same course
on any machine, and no longer than its computation. It cannot use real sockets or processes.
"""

import asyncio
import functools
import json
import random
import selectors
from unittest import mock

import httpx2

from judgeloop_common import clock
from tests.support.provider import Provider, Request

_TURN_SECONDS = 1e-6
_NETWORK_SECONDS = 0.001
_DRIP_SECONDS = 0.05


class _JumpingSelector(selectors.DefaultSelector):
    """Moves the time on where a real selector would wait."""

    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for something that will never happen"
        self.now += max(timeout, _TURN_SECONDS)
        return []


class _SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.jumping = _JumpingSelector()
        self.providers = {}
        super().__init__(self.jumping)

    def time(self):
        return self.jumping.now

    def run_in_executor(self, executor, function, *arguments):
        """Work in a thread takes no simulated time."""
        future = self.create_future()
        try:
            future.set_result(
                executor.submit(function, *arguments).result() if executor else function(*arguments)
            )
        except Exception as error:
            future.set_exception(error)
        return future

    def http_client(self, route):
        transport = httpx2.MockTransport(self.providers[route.host].handle)
        return httpx2.AsyncClient(transport=transport, trust_env=False)


def in_simulated_time(test):
    """Run an async test on a loop of its own, where the judge reaches only `SimulatedProvider`s."""

    @functools.wraps(test)
    def run(**fixtures):
        random.seed(0)  # for the jitter of backoffs
        with (
            asyncio.Runner(loop_factory=_SimulatedLoop) as runner,
            mock.patch.object(clock, "source", runner.get_loop().time),
            mock.patch(
                "judgeloop_judge.backends.endpoint_client._http_client", runner.get_loop().http_client
            ),
        ):
            runner.run(test(**fixtures))

    return run


def keep_busy(seconds):
    """Let time pass as it does in a computation, during which no other task runs."""
    asyncio.get_running_loop().jumping.now += seconds


class SimulatedProvider(Provider):
    """The tests' provider on the judge's own event loop. It needs no `with`, and may pose as any `host`."""

    def __init__(self, *arguments, host=None, **settings):
        super().__init__(*arguments, **settings)
        providers = asyncio.get_running_loop().providers
        host = host or f"provider-{len(providers)}.invalid"
        providers[host] = self
        self.url = f"http://{host}/v1"

    async def handle(self, http):
        await asyncio.sleep(_NETWORK_SECONDS)
        request = Request(http.url.path, dict(http.url.params), dict(http.headers), json.loads(http.content))
        response = await self._answer(request, _response)
        await asyncio.sleep(_NETWORK_SECONDS)
        return response


async def _response(reply):
    if reply.manner == "silence":
        await asyncio.Event().wait()
    headers, data = reply.encoded()
    content = {"whole": data, "drip": _dripping(data)}[reply.manner]
    return httpx2.Response(reply.status, headers=headers, content=content)


async def _dripping(data):
    for byte in data:
        yield bytes([byte])
        await asyncio.sleep(_DRIP_SECONDS)
