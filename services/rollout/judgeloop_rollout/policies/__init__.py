"""Tracks the policy versions that an engine holds. `model.tuning` makes them adapters or full weights."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from judgeloop_common.errors import StillStartingError
from judgeloop_common.service.rpc import STARTING
from judgeloop_common.v1 import rollout_pb2 as pb
from judgeloop_rollout.engines import Engine
from judgeloop_rollout.probe import Prober

Output = TypeVar("Output")


@dataclass(eq=False)
class LoadedPolicy:
    """A policy version that the engine can sample from. With no arguments, it is the base model."""

    policy: pb.Policy = field(default_factory=pb.Policy)
    adapter: str | None = None
    """The name under which the engine knows its adapter, if it has one."""
    users: int = 0
    """How many requests are sampling from it."""


class Policies(ABC):
    """The policy versions of one replica. They outlive the engine, which may be restarted."""

    def __init__(self) -> None:
        self.newest = LoadedPolicy()
        self.loaded_adapters = 0
        self.loading = 0
        self.completed_loads = 0
        """How many loads the engine has finished. A load that fails or hangs is no sign of life."""
        self.replacing = False
        """Whether the engine is reading full weights. It makes no token until it has them."""
        self._engine: Engine | None = None
        self._prober = Prober()
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise StillStartingError(STARTING)
        return self._engine

    def has(self, wanted: pb.Policy) -> bool:
        """Return whether the newest policy is `wanted`, or a later version of its lineage."""
        newest = self.newest.policy
        return newest.lineage == wanted.lineage and newest.version >= wanted.version

    @abstractmethod
    async def attach(self, engine: Engine) -> None:
        """Begin to serve on an engine that has just started or restarted."""

    def detach(self) -> None:
        self._engine = None

    @abstractmethod
    async def receive(self, header: pb.PolicyHeader, chunks: AsyncIterator[bytes]) -> None:
        """Make a policy the newest, unless a later version of its lineage is."""

    @abstractmethod
    async def until_settled(self) -> None:
        """Wait until `newest` is the policy that a request would get."""

    @abstractmethod
    def other_models(self, base_name: str) -> dict[str, LoadedPolicy]:
        """Return what can be sampled from besides the newest policy, by model name."""

    @abstractmethod
    def relay(self, used: LoadedPolicy, output: AsyncGenerator[Output]) -> AsyncGenerator[Output]:
        """Pass on the engine's output for a request that begins on `used`, and close it."""

    async def close(self) -> None:
        """Give work on the engine a moment to end, for the sake of an attached server."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=2)

    def _is_stale(self, policy: pb.Policy) -> bool:
        """Return whether the policy was sent twice, or has been overtaken by a later version."""
        return bool(policy.lineage) and self.has(policy)

    @contextmanager
    def _engine_loading(self) -> Iterator[None]:
        """Count the block as a load by the engine, which the supervisor expects to make progress."""
        self.loading += 1
        try:
            yield
            self.completed_loads += 1
        finally:
            self.loading -= 1

    def _start_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` in a task that outlives its caller, and that `close` waits for."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
