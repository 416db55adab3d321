"""Policies as full weights: the engine holds one version, and each new one replaces it in place."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from pathlib import Path
from weakref import WeakSet

from judgeloop_common.errors import InputError, UnavailableError, summarize
from judgeloop_common.v1 import rollout_pb2 as pb
from judgeloop_rollout.engines import Engine
from judgeloop_rollout.policies import LoadedPolicy, Piece, Policies
from judgeloop_rollout.probe import require_agreement
from judgeloop_rollout.tensor_files import read_header


class FullWeights(Policies):
    """Requests in flight go on under new weights while those are still being probed.

    So nothing leaves the service during a load, and if the load fails, every request that it met fails too.
    """

    def __init__(self, starts_on_base: bool) -> None:
        """An attached server holds whatever was last left on it, so it does not start on the base model."""
        super().__init__()
        self._starts_on_base = starts_on_base
        self._sound: WeakSet[LoadedPolicy] = WeakSet()
        """The versions since which the engine has held only accepted weights."""

    async def attach(self, engine: Engine) -> None:
        """The last version's folder may be gone by now, so the trainer must send the newest."""
        await self.settled()
        self._forget()
        if self._starts_on_base:
            self._sound.add(self.newest)
        self._engine = engine

    async def receive(self, header: pb.PolicyHeader, chunks: AsyncIterator[bytes]) -> None:
        if not header.HasField("weights_folder"):
            raise InputError("This replica has `model.tuning: full`, so it takes full weights, not adapters.")
        await self.settled()
        if not self._is_stale(header.policy):
            # A caller that hangs up now must not leave the engine paused, or with half of the weights.
            await asyncio.shield(self._track(self._replace(header)))

    async def settled(self) -> None:
        while running := [task for task in self._tasks if not task.done()]:
            await asyncio.wait(running)

    def others(self, base_name: str) -> dict[str, LoadedPolicy]:
        return {}

    async def relay(self, used: LoadedPolicy, output: AsyncGenerator[Piece]) -> AsyncGenerator[Piece]:
        async with aclosing(output):
            self._require_sound(used)
            async for piece in output:
                await self.settled()
                self._require_sound(used)
                yield piece

    async def _replace(self, header: pb.PolicyHeader) -> None:
        folder = Path(header.weights_folder)
        await asyncio.to_thread(_require_whole, folder)
        engine = self.engine
        try:
            await self._reload(engine, folder)
            if header.HasField("probe"):
                with self._engine_loading():
                    await require_agreement(engine, header.probe, None)
            if engine is not self.engine:
                raise UnavailableError("The engine restarted while the weights were loading.")
        except BaseException:
            self._forget()
            raise
        self.newest = LoadedPolicy(header.policy)
        self._sound.add(self.newest)

    async def _reload(self, engine: Engine, folder: Path) -> None:
        self.replacing = True
        try:
            with self._engine_loading():
                await engine.reload(folder)
        finally:
            self.replacing = False

    def _forget(self) -> None:
        self.newest = LoadedPolicy()
        self._sound.clear()

    def _require_sound(self, used: LoadedPolicy) -> None:
        if used not in self._sound:
            raise UnavailableError(
                "The engine's weights are not known: a load failed, or an attached server has had none yet. "
                "The replica serves again once it has been sent a policy."
            )


def _require_whole(folder: Path) -> None:
    """What is found here costs nothing, whereas an engine that trips over it has lost its weights."""
    index = folder / "model.safetensors.index.json"
    try:
        if not (folder.is_absolute() and (folder / "config.json").is_file()):
            raise InputError(
                f"This replica sees no model at {folder}. Full weights travel by shared storage, so "
                "every replica must have the trainer's run_dir at the same absolute path."
            )
        shards = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else []
        for name in sorted(set(shards)) or ["model.safetensors"]:
            if read_header(folder / name) is None:
                raise InputError(f"{folder / name} is not a whole safetensors file.")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"Cannot read the weights in {folder}: {summarize(error)}") from None
