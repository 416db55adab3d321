"""Policy versions on an engine: receiving one, lending the newest, and retiring the rest."""

import asyncio
import hashlib
import json
import logging
import shutil
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from judgeloop_common.errors import InputError, JudgeloopError
from judgeloop_common.v1 import rollout_pb2 as pb
from judgeloop_rollout.engines import CONFIG_FILE, WEIGHTS_FILE, Engine

log = logging.getLogger(__name__)

MAX_ADAPTER_BYTES = 16 * 2**30
_UNSUPPORTED = ("use_dora", "modules_to_save", "rank_pattern", "alpha_pattern", "lora_bias")


@dataclass
class LoadedPolicy:
    policy: pb.Policy
    adapter: str | None
    users: int = 0


class Adapters:
    def __init__(self, engine: Engine, folder: Path) -> None:
        self.newest = LoadedPolicy(pb.Policy(), None)
        self.loaded = 0
        self._engine = engine
        self._folder = folder
        self._tasks: set[asyncio.Task[None]] = set()

    def has(self, wanted: pb.Policy) -> bool:
        newest = self.newest.policy
        return newest.lineage == wanted.lineage and newest.version >= wanted.version

    @contextmanager
    def lend_newest(self) -> Iterator[LoadedPolicy]:
        """The policy stays loaded until the block ends, however many newer ones arrive."""
        lent = self.newest
        lent.users += 1
        try:
            yield lent
        finally:
            lent.users -= 1
            self._retire_if_unused(lent)

    async def receive(self, header: pb.AdapterHeader, chunks: AsyncIterator[bytes]) -> None:
        _check_config(header.config_json)
        # vLLM keys its prefix cache on the name, so a name that came back would serve the old policy.
        adapter = f"v{header.policy.version}-{uuid.uuid4().hex[:12]}"
        try:
            await _store(header, chunks, self._folder / adapter)
        except BaseException:
            shutil.rmtree(self._folder / adapter, ignore_errors=True)
            raise
        # A caller that hangs up now must not leave the engine with an adapter that nobody tracks.
        await asyncio.shield(self._track(asyncio.create_task(self._activate(header.policy, adapter))))

    async def aclose(self) -> None:
        """Leave no adapter behind on an attached server."""
        last, self.newest = self.newest, LoadedPolicy(pb.Policy(), None)
        self._retire_if_unused(last)
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=5)

    async def _activate(self, policy: pb.Policy, adapter: str) -> None:
        try:
            await self._engine.load(adapter, self._folder / adapter)
        except JudgeloopError:
            shutil.rmtree(self._folder / adapter)
            raise
        self.loaded += 1
        spare = LoadedPolicy(policy, adapter)
        if not (policy.lineage and self.has(policy)):  # else it was sent twice, or overtaken
            spare, self.newest = self.newest, spare
        self._retire_if_unused(spare)

    def _retire_if_unused(self, loaded: LoadedPolicy) -> None:
        if loaded.adapter and not loaded.users and loaded is not self.newest:
            self._track(asyncio.create_task(self._retire(loaded.adapter)))

    async def _retire(self, adapter: str) -> None:
        # The files go last: vLLM reads an evicted adapter again, and dies if they are gone.
        try:
            await self._engine.unload(adapter)
        except JudgeloopError as error:
            log.warning("The adapter %s was not unloaded: %s", adapter, error)
            return
        self.loaded -= 1
        shutil.rmtree(self._folder / adapter, ignore_errors=True)

    def _track(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _check_config(config_json: str) -> None:
    """Refuse what an engine would load and then apply wrongly, or not at all."""
    try:
        config = json.loads(config_json)
        plain = config["peft_type"] == "LORA" and config["r"] > 0 and config["lora_alpha"] > 0
    except (ValueError, KeyError, TypeError):
        plain = False
    if not plain:
        raise InputError(f"The adapter's {CONFIG_FILE} must describe LoRA, with a positive rank and alpha.")
    for feature in _UNSUPPORTED:
        if config.get(feature):
            raise InputError(f"The adapter uses `{feature}`, but the engines serve only plain LoRA.")


async def _store(header: pb.AdapterHeader, chunks: AsyncIterator[bytes], folder: Path) -> None:
    digest = hashlib.sha256()
    try:
        folder.mkdir()
        (folder / CONFIG_FILE).write_text(header.config_json, encoding="utf-8")
        with (folder / WEIGHTS_FILE).open("wb") as file:
            async for chunk in chunks:
                if file.tell() + len(chunk) > MAX_ADAPTER_BYTES:
                    raise InputError(f"The adapter is larger than {MAX_ADAPTER_BYTES // 2**30} GiB.")
                digest.update(chunk)
                file.write(chunk)
    except OSError as error:
        raise JudgeloopError(
            f"Cannot write to {folder}: {error.strerror}. See rollout.adapter_dir."
        ) from None
    if digest.hexdigest() != header.sha256:
        raise InputError("The adapter's bytes do not match its checksum.")
