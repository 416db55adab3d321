"""The bearer token, the routes that are open to all, and the hosts that need a token."""

import ipaddress
import os
from typing import TYPE_CHECKING

from judgeloop_common.errors import InputError

if TYPE_CHECKING:
    from fastapi import FastAPI

    from judgeloop_common.recipe.base import Listener

TOKEN_VARIABLE = "JUDGELOOP_TOKEN"


def environment_token() -> str | None:
    return os.environ.get(TOKEN_VARIABLE, "").strip() or None


def open_routes(app: "FastAPI") -> tuple[str, ...]:
    """Return the paths that anybody may call, and that answer while the service starts."""
    return getattr(app.state, "open_routes", ("/health", "/ready", "/metrics"))


def leave_open(app: "FastAPI", path: str) -> None:
    """Let anybody call this path. Use it only for a route that changes nothing and says the same to all."""
    app.state.open_routes = (*open_routes(app), path)


def is_loopback(host: str) -> bool:
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def require_auth_off_loopback(service: str, listener: "Listener") -> None:
    """Refuse to listen where other machines can call, unless there is a token or the recipe allows it."""
    if not (is_loopback(listener.host) or environment_token() or listener.allow_unauthenticated):
        raise InputError(
            f"{service}.host is {listener.host}, which other machines can reach. Set {TOKEN_VARIABLE} "
            f"for the service and its callers, or set {service}.allow_unauthenticated=true."
        )
