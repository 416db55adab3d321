"""Defines the FastAPI route class that all reward routes share."""

import asyncio
import hashlib
import itertools
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from judgeloop_common.errors import InputError
from judgeloop_common.service.pacing import Pacer
from judgeloop_judge.http.unclaimed import UnclaimedWork
from judgeloop_judge.untrusted import MAX_REQUEST_BYTES, parse_object

_CALLER_LEFT = 499
_MAX_ERRORS_SHOWN = 5


class Problem(BaseModel):
    """The body of a reply that refuses a request."""

    detail: str


class _TooLarge(Exception):
    pass


class _JsonRequest(Request):
    """A request that is parsed as JSON whatever its Content-Type, since `curl -d` calls everything a form."""

    async def read(self) -> bytes:
        """Read the body, and return a digest that is the same only if this very request comes again."""
        declared = self.headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > MAX_REQUEST_BYTES:
            raise _TooLarge
        digest = hashlib.sha256(repr((self.scope["path"], self.scope["query_string"])).encode())
        self._unparsed = bytearray()
        async for chunk in self.stream():
            self._unparsed += chunk
            digest.update(chunk)
            if len(self._unparsed) > MAX_REQUEST_BYTES:
                raise _TooLarge
        return digest.digest()

    async def parse(self, pacer: Pacer) -> None:
        await pacer.wait(len(self._unparsed))
        self._parsed = parse_object(bytes(self._unparsed), "The request's body")
        del self._unparsed

    async def body(self) -> bytes:
        return b"{}"  # FastAPI only looks at whether there is one, and the real one need not stay in memory

    async def json(self) -> Any:
        return self._parsed


class RewardRoute(APIRoute):
    """A route that limits and parses its body, names what is wrong, and outlasts a caller that hangs up.

    The app's state needs a `pacer` and `unclaimed` work, which all such routes share.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def answer(request: _JsonRequest) -> Response:
            try:
                await request.parse(request.app.state.pacer)
                return await handle(request)
            except RequestValidationError as error:
                return _problem(422, describe(error.errors()))
            except InputError as error:
                return _problem(422, str(error))

        async def guarded(plain: Request) -> Response:
            if not self.body_field:
                return await handle(plain)
            headers = [header for header in plain.scope["headers"] if header[0] != b"content-type"]
            scope = {**plain.scope, "headers": [*headers, (b"content-type", b"application/json")]}
            request = _JsonRequest(scope, plain.receive)
            try:
                digest = await request.read()
            except ClientDisconnect:
                return Response(status_code=_CALLER_LEFT)
            except _TooLarge:
                return _problem(413, f"The request's body is larger than {MAX_REQUEST_BYTES >> 20} MiB.")
            unclaimed: UnclaimedWork = request.app.state.unclaimed
            work = unclaimed.claim(digest) or asyncio.create_task(answer(request))
            if await _caller_leaves_first(plain, work):
                unclaimed.keep(digest, work)
                return Response(status_code=_CALLER_LEFT)
            if work.result().status_code == 429:
                unclaimed.make_room()
            return work.result()

        return guarded


def describe(errors: Iterable[Any]) -> str:
    """Put pydantic's errors into sentences, without the input that it would quote in full."""
    sentences = []
    for error in itertools.islice(errors, _MAX_ERRORS_SHOWN):
        where = ".".join(str(key)[:50] for key in error["loc"] if key != "body")
        what = error["msg"].removeprefix("Value error, ").rstrip(".")
        sentences.append(f"`{where or 'body'}`: {what}.")
    return " ".join(sentences)


def _problem(status: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status)


async def _caller_leaves_first(request: Request, work: asyncio.Task[Response]) -> bool:
    """Wait until the work is done or the caller has hung up, and return whether the caller has."""

    async def disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    leaving = asyncio.create_task(disconnect())
    try:
        await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
        return leaving.done()
    except asyncio.CancelledError:
        work.cancel()
        raise
    finally:
        leaving.cancel()
