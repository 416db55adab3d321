"""The bearer token that closes every route but health and metrics, on HTTP and gRPC."""

import hmac
import ipaddress
import os
from typing import TYPE_CHECKING

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.base import Listener

if TYPE_CHECKING:
    from fastapi import FastAPI

TOKEN_VARIABLE = "JUDGELOOP_TOKEN"


def environment_token() -> str | None:
    return os.environ.get(TOKEN_VARIABLE, "").strip() or None


def is_authorized(header: str | None, token: str | None) -> bool:
    if token is None:
        return True
    scheme, _, offered = (header or "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(offered.strip().encode(), token.encode())


def open_routes(app: "FastAPI") -> tuple[str, ...]:
    """The paths that need no token, and that answer while the service starts."""
    return getattr(app.state, "open_routes", ("/health", "/ready", "/metrics"))


def leave_open(app: "FastAPI", path: str) -> None:
    """Only for a route that says the same to everyone, and changes nothing."""
    app.state.open_routes = (*open_routes(app), path)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def refuse_open_door(service: str, listener: Listener) -> None:
    if not (is_loopback(listener.host) or environment_token() or listener.allow_unauthenticated):
        raise InputError(
            f"{service}.host is {listener.host}, which other machines can reach. Set {TOKEN_VARIABLE} "
            f"for the service and its callers, or set {service}.allow_unauthenticated=true."
        )
