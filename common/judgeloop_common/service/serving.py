"""The server of every service: HTTP and gRPC on one event loop, with health, metrics and access control."""

import asyncio
import logging
import math
import os
import socket
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import grpc
import uvicorn
from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse
from google.protobuf.descriptor import FileDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from judgeloop_common.errors import InputError, cause_of
from judgeloop_common.recipe.base import ANY_PORT_VARIABLE, Listener
from judgeloop_common.service.access import AccessControl, Denial
from judgeloop_common.service.announcement import Announcement
from judgeloop_common.service.auth import open_routes
from judgeloop_common.service.gpu import GpuCollector
from judgeloop_common.service.grpc_access import AccessInterceptor
from judgeloop_common.service.pacing import Pacer
from judgeloop_common.service.peers import Address
from judgeloop_common.service.rpc import INSTANCE_HEADER, SERVER_OPTIONS, STARTING, join_address

log = logging.getLogger(__name__)

GRPC_PORT_OFFSET = 1000
DEFAULT_HTTP_PORTS = {"judge": 6010, "rollout": 6020, "trainer": 6030}
_BACKLOG = 4096


class Server:
    """A service's HTTP and gRPC servers.

    Add routes to `app`, metrics to `registry` and a gRPC servicer, then enter `listening()`. The ports
    open before the service's model loads, so that a port in use is reported at once and health checks get an
    answer. Until `set_ready()` the service's own routes say that it is starting.
    """

    def __init__(self, name: str, listener: Listener, contract: FileDescriptor) -> None:
        self._access = AccessControl(name, listener)
        self.name = name
        self.ready = False
        self.stalled: str | None = None
        """The stage that makes no progress, which turns /health red."""
        self._announce: Path | None = None
        self._http: _HttpServer | None = None
        self._serving: asyncio.Task[None] | None = None
        self._listener = listener
        self._grpc_port = 0
        self._instance = uuid.uuid4().hex
        self._services = [service.full_name for service in contract.services_by_name.values()]

        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(GpuCollector())

        self.app = FastAPI(title=f"judgeloop {name}", version=version("judgeloop"), redoc_url=None)
        self.app.add_middleware(self._access_middleware)
        self.app.get("/health")(self._health)
        self.app.get("/ready")(self._readiness)
        self.app.get("/metrics", response_class=Response)(self._metrics)

        self._interceptor = AccessInterceptor(self._access, listener.host, self._why_unavailable)
        self._grpc_health: Any = health.aio.HealthServicer()
        self._servicers: list[tuple[Callable[..., None], object]] = []
        self.add_servicer(health_pb2_grpc.add_HealthServicer_to_server, self._grpc_health)

    def add_servicer(self, add_to_server: Callable[..., None], servicer: object) -> None:
        """Serve `servicer` over gRPC. `add_to_server` is its generated `add_..._to_server` function."""
        self._servicers.append((add_to_server, servicer))

    @asynccontextmanager
    async def listening(self, announce: Path | None = None) -> AsyncIterator[Announcement]:
        """Serve inside the block, with the addresses written to the file `announce`."""
        host, tls = self._listener.host, self._listener.tls
        config = uvicorn.Config(
            self.app,
            log_config=None,
            access_log=False,
            lifespan="off",
            http=cast(Any, _protocol_with_own_state),
            ws="none",
            proxy_headers=False,  # or X-Forwarded-For would let a caller pass for one of the owner's sockets
            backlog=_BACKLOG,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=math.ceil(self._listener.drain_seconds),
            ssl_certfile=tls.cert if tls else None,
            ssl_keyfile=tls.key if tls else None,
        )
        try:
            config.load()
        except OSError as error:
            raise InputError(f"{self.name}.tls: cannot use this certificate and key: {error}.") from None
        http_socket = self._bind()
        if host in ("0.0.0.0", "::"):
            host = socket.gethostname()
        where = Announcement(
            self.name,
            f"{'https' if tls else 'http'}://{join_address(host, http_socket.getsockname()[1])}",
            ("grpcs://" if tls else "") + join_address(host, self._grpc_port),
            self._instance,
        )
        await self.set_ready(False)
        await self._grpc.start()
        self._http, self._announce = _HttpServer(config), announce
        self._serving = asyncio.create_task(self._http.serve([http_socket]))
        try:
            if announce:
                where.write(announce)
            log.info("The %s service listens at %s (gRPC %s)", self.name, where.http_url, where.grpc_address)
            yield where
        finally:
            await self.drain()

    async def drain(self) -> None:
        """Take no more calls, and let those in flight end."""
        assert self._http and self._serving
        if self._announce:
            self._announce.unlink(missing_ok=True)
        self._http.should_exit = True
        await asyncio.gather(self._grpc.stop(self._listener.drain_seconds), self._serving)

    async def set_ready(self, ready: bool = True) -> None:
        """Open the service's own routes and report it as ready, or close them again."""
        self.ready = ready
        states = health_pb2.HealthCheckResponse
        for service in ("", *self._services):
            await self._grpc_health.set(service, states.SERVING if ready else states.NOT_SERVING)

    def _bind(self) -> socket.socket:
        """Bind both ports, and return the HTTP socket."""
        listener = self._listener
        default = 0 if os.environ.get(ANY_PORT_VARIABLE) else DEFAULT_HTTP_PORTS[self.name]
        http_port = default if listener.http_port is None else listener.http_port
        grpc_port = listener.grpc_port
        if grpc_port is None:
            grpc_port = http_port + GRPC_PORT_OFFSET if 0 < http_port <= 65535 - GRPC_PORT_OFFSET else 0
        http_socket = self._open_port("http_port", http_port)
        try:
            self._open_port("grpc_port", grpc_port).close()  # gRPC's own error does not say why
        except InputError:
            http_socket.close()
            raise
        self._grpc = self._new_grpc_server()
        address = join_address(listener.host, grpc_port)
        if listener.tls:
            pair = (listener.tls.key.read_bytes(), listener.tls.cert.read_bytes())
            self._grpc_port = self._grpc.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            self._grpc_port = self._grpc.add_insecure_port(address)
        self._interceptor.port = self._grpc_port
        return http_socket

    def _new_grpc_server(self) -> grpc.aio.Server:
        """Make the gRPC server. Call this only when it is about to start.

        One that never starts cannot be stopped, and if it lives until the interpreter shuts down, its
        destructor prints an empty "Error in sys.excepthook".
        """
        server = grpc.aio.server(options=SERVER_OPTIONS, interceptors=[self._interceptor])
        for add_to_server, servicer in self._servicers:
            add_to_server(servicer, server)
        reflection.enable_server_reflection(
            [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME], server
        )
        return server

    def _open_port(self, key: str, port: int) -> socket.socket:
        host = self._listener.host
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            opened = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        except OSError as error:
            cause = cause_of(error).partition(" (while")[0]
            raise InputError(
                f"The {self.name} service cannot listen on {join_address(host, port)}: {cause}. "
                f"Choose another {self.name}.{key} or {self.name}.host."
            ) from None
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        return opened

    async def _health(self) -> JSONResponse:
        """200, or 503 with the stage that has stalled. Clients learn the gRPC port here."""
        state = {"status": "stalled", "stage": self.stalled} if self.stalled else {"status": "ok"}
        return JSONResponse(
            state | {"service": self.name, "grpc_port": self._grpc_port}, 503 if self.stalled else 200
        )

    async def _readiness(self) -> JSONResponse:
        """200 once the service takes work, and 503 before."""
        return JSONResponse({"status": "ready" if self.ready else "starting"}, 200 if self.ready else 503)

    async def _metrics(self) -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(self.registry), media_type=CONTENT_TYPE_LATEST)

    def _access_middleware(self, app: ASGIApp) -> ASGIApp:
        pacer = Pacer()

        async def checked(scope: Scope, receive: Receive, send: Send) -> None:
            handler = app
            if scope["path"] not in open_routes(self.app):
                await pacer.wait()  # so that /health goes ahead of a burst of requests
                if denial := await self._check_http_request(scope):
                    challenge = {"WWW-Authenticate": "Bearer"} if denial.wants_token else None
                    handler = JSONResponse({"detail": denial.reason}, 401 if challenge else 403, challenge)
                elif not self.ready:
                    handler = JSONResponse(
                        {"status": "failed", "reason": STARTING}, 503, {"Retry-After": "2"}
                    )
            await handler(scope, receive, send)

        return checked

    async def _check_http_request(self, scope: Scope) -> Denial | None:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        if scope["path"] == self.app.docs_url and headers.get("sec-fetch-dest") == "document":
            # The printed link may be followed from a terminal that is itself a web page.
            headers.pop("sec-fetch-site", None)
            headers.pop("referer", None)
        denial = self._access.check_headers(scope["method"], headers)
        if denial or not self._access.checks_account:
            return denial
        connection = scope["state"]["connection"]
        if not connection.caller_is_owner:
            caller = Address.of(*scope["client"]) if scope["client"] else None
            denial = await self._access.check_account(caller, Address.of(*scope["server"]))
            connection.caller_is_owner = denial is None
        return denial

    def _why_unavailable(self, service: str, headers: dict[str, str]) -> str | None:
        if headers.get(INSTANCE_HEADER, self._instance) != self._instance:
            return "It has ended, and another process has its port."
        return STARTING if service in self._services and not self.ready else None


@dataclass
class _ConnectionState:
    """What the requests of one HTTP connection share, so that its account is looked up only once."""

    caller_is_owner: bool = False


def _protocol_with_own_state(app_state: dict[str, Any], **arguments: Any) -> asyncio.Protocol:
    """Make uvicorn's protocol for one connection, with a new `_ConnectionState` in its requests' scope."""
    protocol: Callable[..., asyncio.Protocol] = AutoHTTPProtocol
    return protocol(app_state=app_state | {"connection": _ConnectionState()}, **arguments)


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the service decides what a signal means
