"""The bearer token that closes every route but health and metrics, on HTTP and gRPC."""

import hmac
import ipaddress
import os

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.base import Listener

TOKEN_VARIABLE = "JUDGELOOP_TOKEN"


def environment_token() -> str | None:
    return os.environ.get(TOKEN_VARIABLE, "").strip() or None


def is_authorized(header: str | None, token: str | None) -> bool:
    if token is None:
        return True
    scheme, _, offered = (header or "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(offered.strip().encode(), token.encode())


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
