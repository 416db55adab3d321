"""Resolves an address as users write it to the host and port of a service's gRPC side."""

import http.client
import json
import socket
import ssl
import urllib.error
import urllib.request
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import SplitResult, urlsplit

import grpc

from judgeloop_client.tls import CA_VARIABLE, private_roots, tls_context
from judgeloop_common.errors import InputError, UnavailableError
from judgeloop_common.service.rpc import CHANNEL_OPTIONS, join_address

_LOOKUP_SECONDS = 30.0


@dataclass(frozen=True)
class GrpcTarget:
    """The host and port at which a service takes gRPC calls."""

    host: str
    port: int
    tls: bool = False
    ip: str | None = None
    """One of the host's addresses, to reach one replica behind a name."""
    instance: str | None = None
    """The id of the process that announced itself here. Another that has taken its port refuses the calls."""

    def __str__(self) -> str:
        return join_address(self.ip or self.host, self.port)

    def open(self, api: Any) -> Any:
        """Open a channel with `api`, which is the module `grpc` or `grpc.aio`."""
        options = [*CHANNEL_OPTIONS, ("grpc.default_authority", join_address(self.host, self.port))]
        if not self.tls:
            return api.insecure_channel(str(self), options)
        roots = private_roots()
        credentials = grpc.ssl_channel_credentials(roots.encode() if roots else None)
        return api.secure_channel(
            str(self), credentials, [*options, ("grpc.ssl_target_name_override", self.host)]
        )

    def replicas(self) -> list["GrpcTarget"]:
        """Return a copy for each IP address that the host's name has now."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise UnavailableError(f"The name {self.host} does not resolve: {error}") from None
        # A replica with both kinds of address must not count twice.
        family = socket.AF_INET if any(entry[0] == socket.AF_INET for entry in found) else socket.AF_INET6
        return [replace(self, ip=str(entry[4][0])) for entry in found if entry[0] == family]


def find_grpc_target(service: str, address: str, timeout: float = _LOOKUP_SECONDS) -> GrpcTarget:
    """Find a service's gRPC side from an address.

    HOST:PORT and grpcs://HOST:PORT name it directly. Any HTTP URL of the service is asked for the port.
    """
    try:
        url = urlsplit(address if "://" in address else f"grpc://{address}")
        host, port = url.hostname, url.port
    except ValueError:
        host = None
    if host and port and url.scheme in ("grpc", "grpcs"):
        return GrpcTarget(host, port, tls=url.scheme == "grpcs")
    if not host or url.scheme not in ("http", "https"):
        raise InputError(f"`{address}` is no address of a {service} service. Give http://HOST:PORT.")
    try:
        health = json.loads(_read_health(service, url, timeout))
        if health["service"] == service:
            return GrpcTarget(host, int(health["grpc_port"]), tls=url.scheme == "https")
    except (ValueError, KeyError, TypeError):
        pass
    raise InputError(f"{address} is not a judgeloop {service} service.")


def _read_health(service: str, url: SplitResult, timeout: float) -> bytes:
    opener = urllib.request.OpenerDirector()  # with no handler for proxies, redirects or error statuses
    if url.scheme == "https":
        opener.add_handler(urllib.request.HTTPSHandler(context=tls_context(private_roots())))
    else:
        opener.add_handler(urllib.request.HTTPHandler())
    where = f"The {service} service at {url.scheme}://{url.netloc}"
    try:
        with opener.open(f"{url.scheme}://{url.netloc}/health", timeout=timeout) as reply:
            body: bytes = reply.read(2**16)
            if reply.status >= 500 and b"grpc_port" not in body:  # a stalled service still says who it is
                raise UnavailableError(f"{where} answers {reply.status}.")
            return body
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise InputError(f"{where} is not trusted: {cause.verify_message}. See {CA_VARIABLE}.") from None
        raise UnavailableError(f"{where} does not answer: {cause}") from None
