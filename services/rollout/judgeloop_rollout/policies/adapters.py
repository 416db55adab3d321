"""Serves policy versions as LoRA adapters, several of which can be on the engine at once."""

import asyncio
import hashlib
import logging
import shutil
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from pathlib import Path

from judgeloop_common.errors import InputError, JudgeloopError, UnavailableError, cause_of
from judgeloop_common.files import read_text
from judgeloop_common.model.peft_files import CONFIG_FILE, WEIGHTS_FILE, require_plain_lora
from judgeloop_common.v1 import rollout_pb2 as pb
from judgeloop_rollout.engines import Engine
from judgeloop_rollout.policies import LoadedPolicy, Output, Policies

log = logging.getLogger(__name__)

MAX_ADAPTER_BYTES = 16 * 2**30


class AdapterPolicies(Policies):
    """Receives adapters, keeps those that requests still use, and unloads the rest."""

    def __init__(self, folder: Path, initial: Path | None) -> None:
        """`initial` is the recipe's `model.adapter`, which is the policy until a trainer sends another."""
        super().__init__()
        self.named: dict[str, LoadedPolicy] = {}
        """The adapters that people have loaded over HTTP, by name. Training never samples from them."""
        self._folder = folder
        if initial:
            self.newest.adapter = _new_name(self.newest.policy)
            self.loaded_adapters += 1
            _copy_initial(initial, folder / self.newest.adapter)

    async def attach(self, engine: Engine) -> None:
        """Load the adapters that are in use, so that no request is answered without its own."""
        for kept in (self.newest, *self.named.values()):
            if kept.adapter:
                with self._engine_loading():
                    await engine.unload(kept.adapter)  # an attached server may only have been frozen
                    old_folder = self._folder / kept.adapter
                    kept.adapter = _new_name(kept.policy)
                    folder = old_folder.rename(self._folder / kept.adapter)
                    await engine.load(kept.adapter, folder)
        self._engine = engine

    async def until_settled(self) -> None:
        """A new adapter is loaded beside the others, so there is nothing to wait for."""

    def other_models(self, base_name: str) -> dict[str, LoadedPolicy]:
        return {base_name: LoadedPolicy()} | self.named

    async def relay(self, used: LoadedPolicy, output: AsyncGenerator[Output]) -> AsyncGenerator[Output]:
        """Pass on a request's output. Its adapter stays loaded until it ends, whatever newer ones arrive."""
        used.users += 1
        try:
            async with aclosing(output):
                async for item in output:
                    yield item
        finally:
            used.users -= 1
            self._retire_if_unused(used)

    async def receive(
        self, header: pb.PolicyHeader, chunks: AsyncIterator[bytes], name: str | None = None
    ) -> None:
        """Load an adapter as the newest policy, or under `name`."""
        if not header.HasField("adapter"):
            raise InputError(
                "This replica takes only adapters. For full weights, give it `model.tuning: full`."
            )
        require_plain_lora(header.adapter.config_json)
        adapter = _new_name(header.policy)
        try:
            await _store(header, chunks, self._folder / adapter)
        except BaseException:
            shutil.rmtree(self._folder / adapter, ignore_errors=True)
            raise
        # A caller that hangs up now must not leave the engine with an adapter that nobody tracks.
        await asyncio.shield(self._start_task(self._activate(header, adapter, name)))

    def forget(self, name: str) -> None:
        """Stop serving the adapter that was loaded as `name`. Requests in flight finish on it."""
        self._retire_if_unused(self.named.pop(name))

    async def close(self) -> None:
        """Leave no adapter behind on an attached server."""
        last, self.newest = self.newest, LoadedPolicy()
        self._retire_if_unused(last)
        for name in list(self.named):
            self.forget(name)
        await super().close()

    async def _activate(self, header: pb.PolicyHeader, adapter: str, name: str | None) -> None:
        """Load and probe a stored adapter. Then retire the one it replaces, or itself if unwanted."""
        self.loaded_adapters += 1
        received = LoadedPolicy(header.policy, adapter)
        unwanted = received  # unless it takes another's place below
        try:
            engine = self.engine
            with self._engine_loading():
                await engine.load(adapter, self._folder / adapter)
                if header.HasField("probe"):
                    await self._prober.require_agreement(engine, header.probe, adapter)
            if engine is not self.engine:
                raise UnavailableError("The engine restarted while the adapter was loading.")
            if name is not None:
                unwanted = self.named.get(name, LoadedPolicy())
                self.named[name] = received
            elif not self._is_stale(header.policy):
                unwanted = self.newest
                self.newest = received
        finally:
            self._retire_if_unused(unwanted)

    def _retire_if_unused(self, loaded: LoadedPolicy) -> None:
        is_served = loaded in (self.newest, *self.named.values())
        if loaded.adapter and not loaded.users and not is_served:
            self._start_task(self._retire(loaded.adapter))

    async def _retire(self, adapter: str) -> None:
        # The files go last: vLLM dies if it reads an evicted adapter again and they are gone. If the
        # unloading fails, that cannot happen either, because no request will ever name this adapter.
        try:
            await self.engine.unload(adapter)
        except JudgeloopError as error:
            log.info("The adapter %s was not unloaded: %s", adapter, error)
        self.loaded_adapters -= 1
        shutil.rmtree(self._folder / adapter, ignore_errors=True)


def _new_name(policy: pb.Policy) -> str:
    """Return an adapter name that has never been used.

    vLLM keys its prefix cache on the name, so a name that came back would serve the old policy.
    """
    return f"v{policy.version}-{uuid.uuid4().hex[:12]}"


def _copy_initial(source: Path, folder: Path) -> None:
    """Copy the recipe's `model.adapter` into the service's own folder.

    The source may be a checkpoint that its run will delete, and vLLM dies if an adapter's files go.
    """
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        if not (source / name).is_file():
            raise InputError(f"model.adapter: {source} has no {name}, so it is not a PEFT adapter.")
    config_json = read_text(source / CONFIG_FILE, "adapter's settings")
    require_plain_lora(config_json)
    try:
        folder.mkdir()
        (folder / CONFIG_FILE).write_text(config_json, encoding="utf-8")
        shutil.copyfile(source / WEIGHTS_FILE, folder / WEIGHTS_FILE)
    except OSError as error:
        raise InputError(f"model.adapter: cannot copy {source} to {folder}: {cause_of(error)}.") from None


async def _store(header: pb.PolicyHeader, chunks: AsyncIterator[bytes], folder: Path) -> None:
    """Write an uploaded adapter to `folder` as PEFT's two files, and verify its checksum."""
    digest = hashlib.sha256()
    try:
        folder.mkdir()
        (folder / CONFIG_FILE).write_text(header.adapter.config_json, encoding="utf-8")
        with (folder / WEIGHTS_FILE).open("wb") as file:
            async for chunk in chunks:
                if file.tell() + len(chunk) > MAX_ADAPTER_BYTES:
                    raise InputError(f"The adapter is larger than {MAX_ADAPTER_BYTES // 2**30} GiB.")
                digest.update(chunk)
                file.write(chunk)
    except OSError as error:
        raise UnavailableError(
            f"Cannot write to {folder}: {cause_of(error)}. See rollout.adapter_dir."
        ) from None
    if digest.hexdigest() != header.adapter.sha256:
        raise InputError("The adapter's bytes do not match its checksum.")
