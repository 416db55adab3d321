"""What every reward route does: bound and parse the body, name what is wrong, stop if the caller leaves."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from judgeloop_common.errors import InputError
from judgeloop_judge.untrusted import MAX_REQUEST_BYTES, parse_object

_CALLER_LEFT = 499


class Problem(BaseModel):
    detail: str


class _TooLarge(Exception):
    pass


class _JsonRequest(Request):
    """JSON whatever the Content-Type says, since `curl -d` calls everything a form."""

    async def parse(self) -> None:
        declared = self.headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > MAX_REQUEST_BYTES:
            raise _TooLarge
        body = bytearray()
        async for chunk in self.stream():
            body += chunk
            if len(body) > MAX_REQUEST_BYTES:
                raise _TooLarge
        self._parsed = parse_object(bytes(body), "The request's body")

    async def body(self) -> bytes:
        return b"{}"  # FastAPI only looks at whether there is one, and the real one need not stay in memory

    async def json(self) -> Any:
        return self._parsed


class RewardRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(plain: Request) -> Response:
            headers = [header for header in plain.scope["headers"] if header[0] != b"content-type"]
            scope = {**plain.scope, "headers": [*headers, (b"content-type", b"application/json")]}
            request = _JsonRequest(scope, plain.receive)
            try:
                if self.body_field:
                    await request.parse()
                return await _while_connected(request, handle(request))
            except ClientDisconnect:
                return Response(status_code=_CALLER_LEFT)
            except _TooLarge:
                return _problem(413, f"The request's body is larger than {MAX_REQUEST_BYTES >> 20} MiB.")
            except RequestValidationError as error:
                return _problem(422, describe(error.errors()))
            except InputError as error:
                return _problem(422, str(error))

        return guarded


def describe(errors: Iterable[Any]) -> str:
    """pydantic's findings, without the input that it would quote in full."""
    found = [(".".join(str(key)[:50] for key in e["loc"] if key != "body"), e["msg"]) for e in errors]
    return " ".join(
        f"`{where or 'body'}`: {what.removeprefix('Value error, ').rstrip('.')}." for where, what in found[:5]
    )


def _problem(status: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status)


async def _while_connected(request: Request, work: Coroutine[Any, Any, Response]) -> Response:
    async def disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working, leaving = asyncio.create_task(work), asyncio.create_task(disconnect())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
