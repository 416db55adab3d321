"""Starts the learner's ranks, on this machine and on other nodes, and calls them all at once."""

import asyncio
import itertools
import logging
import os
import secrets
import socket
import sys
import tempfile
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

from judgeloop_common.errors import InputError, UnavailableError, cause_of
from judgeloop_common.process.children import describe_exit
from judgeloop_common.recipe import Recipe
from judgeloop_trainer.learner.hosting import nodes
from judgeloop_trainer.learner.hosting.connection import (
    STACKS_REQUEST,
    ReplyId,
    accept,
    disconnect,
    own_address,
)
from judgeloop_trainer.learner.hosting.replies import Outcome, Replies
from judgeloop_trainer.learner.messages import Deferred

log = logging.getLogger(__name__)

_DUMP_SECONDS = 1
_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}


class RankPool:
    """The learner's rank processes, as the trainer sees them. They begin to start when this is made.

    Between calls each rank waits on its connection to the trainer, so no outage can time a collective out.
    """

    def __init__(self, recipe: Recipe, stack: AsyncExitStack) -> None:
        self.count = recipe.train.ranks
        self._is_in_call = False
        self._numbers = itertools.count()
        self._replies: Replies | None = None
        """It reads the ranks' connections from the moment that all have connected."""
        self._recipe = recipe
        self._stack = stack
        self._key = nodes.shared_key() if recipe.train.nodes > 1 else secrets.token_hex()
        self._rank_connections: dict[int, Connection] = {}
        self._sending = threading.Lock()
        self._node_connections: list[Connection] = []
        self._process: asyncio.subprocess.Process | None = None
        self._end_reason: Exception | None = None
        self._launching = asyncio.create_task(self._launch())

    @property
    def busy(self) -> bool:
        """Whether a call waits for the ranks, or they are at work on what one has deferred."""
        return self._is_in_call or (self._replies is not None and self._replies.any_awaited)

    async def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call a method on all ranks, each with its own arguments, and return their replies by rank.

        A call that is cancelled leaves the ranks unusable.
        """
        async with self._in_call():
            return await self._call(next(self._numbers), method, arguments)

    async def begin(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Deferred[Awaitable[Any]]:
        """Call a method that defers the rest of its work. That ends with the first rank's result."""
        async with self._in_call():
            assert self._replies
            number = next(self._numbers)
            rest = self._replies.expect(ReplyId(number, deferred=True))
            await self._call(number, method, arguments)

        async def finish() -> Any:
            return (await self._replies_in(await rest))[0]

        return Deferred(finish)

    async def died(self) -> NoReturn:
        """Wait for a rank to end between calls, and then raise the cause."""
        while self.busy or not self._launching.done() or not self._any_lost():
            await asyncio.sleep(0.5)
        raise await self._end_after_loss()

    async def dump_stacks(self) -> None:
        """Ask the ranks to print their stacks, and give them a moment. A frozen one is not waited for."""

        def ask(connection: Connection) -> None:
            with self._sending, suppress(OSError):
                connection.send_bytes(STACKS_REQUEST)

        for connection in self._rank_connections.values():
            threading.Thread(target=ask, args=(connection,), daemon=True).start()
        await asyncio.sleep(_DUMP_SECONDS)

    def end(self, reason: Exception) -> Exception:
        """Disconnect, which ends every rank. Return the first reason given, which calls raise from now on."""
        self._end_reason = self._end_reason or reason
        for connection in (*self._rank_connections.values(), *self._node_connections):
            disconnect(connection)
        return self._end_reason

    async def close(self) -> None:
        self._launching.cancel()
        await asyncio.gather(self._launching, return_exceptions=True)
        self.end(UnavailableError("The learner has been stopped."))

    @asynccontextmanager
    async def _in_call(self) -> AsyncIterator[None]:
        self._is_in_call = True
        try:
            await self._launching
            yield
        finally:
            self._is_in_call = False

    async def _call(self, number: int, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        def send() -> None:
            with self._sending:
                for rank, own in zip(range(self.count), arguments, strict=True):
                    self._rank_connections[rank].send((number, method, own))

        assert self._replies
        outcome = self._replies.expect(ReplyId(number))
        try:
            await asyncio.to_thread(send)
        except OSError:
            raise await self._end_after_loss() from None
        return await self._replies_in(await outcome)

    async def _replies_in(self, outcome: Outcome) -> list[Any]:
        if outcome is None:
            raise await self._end_after_loss()
        if isinstance(outcome, Exception):  # the other ranks may wait for that one for ever
            raise self.end(outcome) if self.count > 1 else outcome
        return outcome

    def _any_lost(self) -> bool:
        """Return whether a rank or node has gone.

        None of them says anything unasked, so a connection that can be read has been closed.
        """
        has_exited = self._process is not None and self._process.returncode is not None
        has_lost_rank = self._replies.is_lost if self._replies else wait(self._rank_connections.values(), 0)
        return bool(has_exited or has_lost_rank or wait(self._node_connections, 0))

    async def _end_after_loss(self) -> Exception:
        """End the remaining ranks after one has gone, and return the error to raise."""
        if self.count > 1 or self._end_reason:
            return self.end(UnavailableError("A rank of the learner has died. Its node's log may say why."))
        while self._process and self._process.returncode is None:
            await asyncio.sleep(0.05)
        assert self._process and self._process.returncode is not None
        return self.end(UnavailableError(f"The learner {describe_exit(self._process.returncode)}."))

    async def _launch(self) -> None:
        """Start the ranks, wait for all to connect, and have them form their process group."""
        train = self._recipe.train
        host = self._recipe.trainer.host if train.nodes > 1 else "127.0.0.1"
        with _listen(host) as listener:
            port = listener.getsockname()[1]
            flags: list[str] = []
            store = "env://"
            env = {} if train.nodes > 1 else {k: os.environ.get(k, own) for k, own in _ON_LOOPBACK.items()}
            if train.nodes > 1:
                host, flags = await self._gather_nodes(listener)
            elif self.count > 1:  # through files, since torch's own rendezvous listens on every interface
                folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="judgeloop-ranks-"))
                flags = [*self._torchrun_flags(f"{folder}/torchrun"), "--rdzv-conf=store_type=file"]
                env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
                store = f"file://{folder}/ranks"
            starting = nodes.ranks_process(host, port, self._key, flags, env)
            self._process = await self._stack.enter_async_context(starting)
            await self._accept(listener, until=lambda: len(self._rank_connections) == self.count)
        self._replies = Replies([self._rank_connections[rank] for rank in range(self.count)])
        if self.count > 1:
            joining = (self._recipe.model.device, store, train.collective_seconds)
            await self._call(next(self._numbers), "join", [joining] * self.count)

    async def _gather_nodes(self, listener: socket.socket) -> tuple[str, list[str]]:
        """Wait for the other nodes and send them torchrun's flags. Return this one's address and flags."""
        host, port = listener.getsockname()[:2]
        wanted = self._recipe.train.nodes - 1
        nodes.write_trainer_address(
            self._recipe.run_dir, _own_names() if host in ("0.0.0.0", "::") else [host], port
        )
        log.info("Waiting on %s (trainer.host) for %d nodes that run `judgeloop serve learner`", host, wanted)
        await self._accept(listener, until=lambda: len(self._node_connections) == wanted)
        address = own_address(self._node_connections[0])
        with _listen(host) as free_port:
            rendezvous_port = free_port.getsockname()[1]
        rendezvous_host = f"[{address}]" if ":" in address else address
        flags = self._torchrun_flags(f"{rendezvous_host}:{rendezvous_port}")
        for node in self._node_connections:
            with suppress(OSError):  # it is found to be lost in a moment
                node.send(flags)
        return address, [*flags, f"--local-addr={address}", "--rdzv-conf=is_host=1"]

    def _torchrun_flags(self, endpoint: str) -> list[str]:
        train = self._recipe.train
        sizes = [f"--nnodes={train.nodes}", f"--nproc-per-node={train.ranks_per_node}"]
        return [*sizes, "--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", "--rdzv-id=judgeloop"]

    async def _accept(self, listener: socket.socket, until: Callable[[], bool]) -> None:
        """Take the connections of ranks and nodes until the condition holds."""
        while not until():
            if self._process is None:  # a node that leaves before the start can be replaced
                self._node_connections = [node for node in self._node_connections if not node.poll()]
            if self._end_reason or self._any_lost():
                raise await self._end_after_loss()
            try:
                connection, handshake = await asyncio.to_thread(accept, listener.accept()[0], self._key)
            except BlockingIOError:
                await asyncio.sleep(0.02)
            except (OSError, EOFError) as error:
                log.warning("A caller on the learner's port was turned away: %s", error)
            else:
                if handshake.rank is not None:
                    self._rank_connections[handshake.rank] = connection
                elif self._process is None:
                    self._node_connections.append(connection)
                else:
                    connection.close()  # a node too many, which will try again


@asynccontextmanager
async def open_rank_pool(recipe: Recipe) -> AsyncIterator[RankPool]:
    async with AsyncExitStack() as stack:
        ranks = RankPool(recipe, stack)
        try:
            yield ranks
        finally:
            await ranks.close()


def _listen(host: str) -> socket.socket:
    try:
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen for the learner's ranks on {host}: {cause_of(error)}.") from None
    listener.setblocking(False)
    return listener


def _own_names() -> list[str]:
    """Return this machine's name and address. A cluster's nodes know each other by name, pods by address."""
    names = [socket.gethostname()]
    with suppress(OSError):
        names.append(socket.gethostbyname(names[0]))
    return names
