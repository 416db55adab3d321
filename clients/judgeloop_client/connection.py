"""Finding a service's gRPC side, and turning its errors into ours."""

import http.client
import json
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import grpc

from judgeloop_common.auth import environment_token
from judgeloop_common.errors import InputError, JudgeloopError, UnavailableError
from judgeloop_common.rpc import join_address

Metadata = tuple[tuple[str, str], ...]

CALL_SECONDS = 30.0
"""The deadline of a call that does no real work."""

_PASSING = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.CANCELLED,
)
_CALLERS_FAULT = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.UNIMPLEMENTED,
)


def grpc_address(service: str, address: str) -> str:
    """HOST:PORT is a gRPC address already. Any HTTP URL of a service is asked for its gRPC port."""
    try:
        url = urlsplit(address if "://" in address else f"grpc://{address}")
        host, port = url.hostname, url.port
    except ValueError:
        host = None
    if host and port and url.scheme == "grpc":
        return join_address(host, port)
    if not host or url.scheme not in ("http", "https"):
        raise InputError(f"`{address}` is no address of a {service} service. Give http://HOST:PORT.")
    without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with without_proxies.open(f"{url.scheme}://{url.netloc}/health", timeout=CALL_SECONDS) as reply:
            body = reply.read(2**16)
    except (OSError, http.client.HTTPException) as error:
        raise UnavailableError(f"The {service} service at {address} does not answer: {error}") from None
    try:
        health = json.loads(body)
        if health["service"] == service:
            return join_address(host, health["grpc_port"])
    except (ValueError, KeyError, TypeError):
        pass
    raise InputError(f"{address} is not a judgeloop {service} service.")


def bearer_metadata(token: str | None) -> Metadata:
    token = token or environment_token()
    return (("authorization", f"Bearer {token}"),) if token else ()


@contextmanager
def translate_errors(service: str, address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        where = f"The {service} service at {address}"
        if error.code() in _PASSING:
            raise UnavailableError(f"{where} is unavailable: {error.details()}") from None
        if error.code() in _CALLERS_FAULT:
            raise InputError(f"{where} refused the request: {error.details()}") from None
        raise JudgeloopError(f"{where} failed: {error.details()}") from None
