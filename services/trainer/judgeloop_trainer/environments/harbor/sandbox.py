"""What a sandbox is. Its own trouble is one of the errors in `environments.base`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

MAX_OUTPUT_BYTES = 4 * 2**20
ROOT = "0"


@dataclass(frozen=True)
class Spec:
    """What a task needs, as far as the recipe grants it."""

    image: str | None
    """One to pull, or the name for the one that `context` builds. None if the task needs no image."""
    context: Callable[[], bytes] | None
    """Reads a tar with a Dockerfile and what it copies."""
    build_seconds: float
    workdir: str | None
    """None is the image's own."""
    users: frozenset[str]
    """Those that the task names, but for root."""
    network: bool
    cpus: float
    memory_mb: int
    max_processes: int


class Sandbox(Protocol):
    """One episode's. Any call may be cancelled."""

    async def start(self, spec: Spec) -> str | None:
        """Returns the image's working folder, if it has one."""

    async def run(
        self, argv: Sequence[str], stdin: bytes, user: str | None, seconds: float
    ) -> tuple[int | None, bytes]:
        """The exit code and the output. No code if `seconds` or MAX_OUTPUT_BYTES came first.

        `user` None is the image's own.
        """

    async def stop_processes(self) -> None:
        """Ends whatever `run` has left running. Files stay."""

    async def close(self) -> None:
        """Called once, even if `start` failed."""


class Provider(Protocol):
    def check(self, spec: Spec) -> None:
        """Raises `InputError` for a task that these sandboxes cannot hold."""

    def running(self) -> AbstractAsyncContextManager[object]:
        """Held around all sandboxes. It refuses if none can be had."""

    def new(self) -> Sandbox: ...
