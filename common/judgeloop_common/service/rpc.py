"""gRPC settings and error codes that servers and clients must agree on."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from judgeloop_common.errors import InputError, JudgeloopError, UnavailableError

MAX_MESSAGE_BYTES = 256 * 2**20
INSTANCE_HEADER = "judgeloop-instance"
STARTING = "The service is starting."

_BOTH_SIDES = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
]
SERVER_OPTIONS = [
    *_BOTH_SIDES,
    ("grpc.so_reuseport", 0),  # or a second service would silently share a port that is in use
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    # A step's samples arrive as one burst, of which gRPC would cancel some beyond 1,000.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
    # It would also cancel those that have waited 30 s to be taken in. The caller's deadline bounds that.
    ("grpc.server_max_unrequested_time_in_server", 24 * 3600),
]
CHANNEL_OPTIONS = [
    *_BOTH_SIDES,
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # Pings notice a peer that vanished during a long call.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@asynccontextmanager
async def errors_as_status(context: grpc.aio.ServicerContext[Any, Any]) -> AsyncIterator[None]:
    """End the call with the status that the client turns back into the same kind of error."""
    try:
        yield
    except InputError as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except UnavailableError as error:
        await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
    except JudgeloopError as error:
        await context.abort(grpc.StatusCode.INTERNAL, str(error))
