"""Connects the trainer with a rank or node of its learner. Only the standard library is used.

Messages are pickled, so each side first proves that it has the key.
"""

import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, NamedTuple

KEY_VARIABLE = "_JUDGELOOP_LEARNER_KEY"
STACKS_REQUEST = b""
"""The message that has a rank print its threads' stacks, even during a call. It gets no reply."""

_HANDSHAKE_SECONDS = 30
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}
"""A machine that vanishes closes nothing. This notices it in 90 s."""

_Challenge = Callable[[Any, bytes], None]


@dataclass(frozen=True)
class Handshake:
    """The first message on a connection, which tells the trainer who is calling."""

    rank: int | None
    """The caller's rank. None means a node, which waits to be told how to start its ranks."""


class ReplyId(NamedTuple):
    """Says which call a rank's reply belongs to."""

    call: int
    deferred: bool = False
    """Whether it is the second reply, to the work that the call has left to a thread."""


def connect(host: str, port: int, key: str, handshake: Handshake) -> Connection:
    """Connect a rank or a node to the trainer."""
    sock = socket.create_connection((host, port), _HANDSHAKE_SECONDS)
    connection = _authenticate(sock, key, answer_challenge, deliver_challenge)
    connection.send(handshake)
    return connection


def accept(sock: socket.socket, key: str) -> tuple[Connection, Handshake]:
    """Do the trainer's side of `connect`, on a socket that it has just accepted."""
    connection = _authenticate(sock, key, deliver_challenge, answer_challenge)
    return connection, connection.recv()


def own_address(connection: Connection) -> str:
    """Return the address under which the other side sees this machine."""
    with _socket(connection) as sock:
        return str(sock.getsockname()[0])


def disconnect(connection: Connection) -> None:
    """Shut the connection down. Unlike closing it, this also wakes a thread that waits on it."""
    with suppress(OSError), _socket(connection) as sock:
        sock.shutdown(socket.SHUT_RDWR)


def _socket(connection: Connection) -> socket.socket:
    return socket.socket(fileno=socket.dup(connection.fileno()))


def _authenticate(sock: socket.socket, key: str, *challenges: _Challenge) -> Connection:
    """Turn a socket into a connection, on which both sides have proved that they have the key."""
    with sock:
        sock.setblocking(True)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        connection = Connection(sock.dup().detach())
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _HANDSHAKE_SECONDS, 0))
        try:
            for challenge in challenges:
                challenge(connection, key.encode())
        except AssertionError:  # how multiprocessing refuses another program's bytes
            raise ConnectionError("The other side is no part of judgeloop.") from None
        except AuthenticationError:
            raise PermissionError("The other side has another key.") from None
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 0))
    return connection
