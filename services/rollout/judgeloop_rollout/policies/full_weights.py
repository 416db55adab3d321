"""Serves policy versions as full weights: the engine holds one, and each new one replaces it in place."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from pathlib import Path
from weakref import WeakSet

from judgeloop_common.errors import InputError, UnavailableError, summarize
from judgeloop_common.v1 import rollout_pb2 as pb
from judgeloop_rollout.engines import Engine
from judgeloop_rollout.policies import LoadedPolicy, Output, Policies
from judgeloop_rollout.tensor_files import read_header


class FullWeightPolicies(Policies):
    """Replaces the engine's weights, and holds back all output until the new ones are accepted.

    Requests in flight go on under new weights while those are still being probed. So nothing leaves the
    service during a load, and if the load fails, every request that it met fails too.
    """

    def __init__(self, starts_on_base: bool) -> None:
        """An attached server holds whatever was last left on it, so it does not start on the base model."""
        super().__init__()
        self._starts_on_base = starts_on_base
        self._trusted: WeakSet[LoadedPolicy] = WeakSet()
        """The versions since which the engine has held only accepted weights."""

    async def attach(self, engine: Engine) -> None:
        """Serve on a new engine, with no version loaded.

        The last version's folder may be gone by now, so the trainer must send the newest again.
        """
        await self.until_settled()
        self._distrust_weights()
        if self._starts_on_base:
            self._trusted.add(self.newest)
        self._engine = engine

    async def receive(self, header: pb.PolicyHeader, chunks: AsyncIterator[bytes]) -> None:
        if not header.HasField("weights_folder"):
            raise InputError("This replica has `model.tuning: full`, so it takes full weights, not adapters.")
        await self.until_settled()
        if not self._is_stale(header.policy):
            # A caller that hangs up now must not leave the engine paused, or with half of the weights.
            await asyncio.shield(self._start_task(self._replace(header)))

    async def until_settled(self) -> None:
        while running := [task for task in self._tasks if not task.done()]:
            await asyncio.wait(running)

    def other_models(self, base_name: str) -> dict[str, LoadedPolicy]:
        return {}

    async def relay(self, used: LoadedPolicy, output: AsyncGenerator[Output]) -> AsyncGenerator[Output]:
        async with aclosing(output):
            self._require_trusted(used)
            async for item in output:
                await self.until_settled()
                self._require_trusted(used)
                yield item

    async def _replace(self, header: pb.PolicyHeader) -> None:
        """Load and probe new weights. After a failure, nothing is served until a later load succeeds."""
        folder = Path(header.weights_folder)
        await asyncio.to_thread(_require_complete_model, folder)
        engine = self.engine
        try:
            await self._reload(engine, folder)
            if header.HasField("probe"):
                with self._engine_loading():
                    await self._prober.require_agreement(engine, header.probe, None)
            if engine is not self.engine:
                raise UnavailableError("The engine restarted while the weights were loading.")
        except BaseException:
            self._distrust_weights()
            raise
        self.newest = LoadedPolicy(header.policy)
        self._trusted.add(self.newest)

    async def _reload(self, engine: Engine, folder: Path) -> None:
        self.replacing = True
        try:
            with self._engine_loading():
                await engine.reload(folder)
        finally:
            self.replacing = False

    def _distrust_weights(self) -> None:
        self.newest = LoadedPolicy()
        self._trusted.clear()

    def _require_trusted(self, used: LoadedPolicy) -> None:
        if used not in self._trusted:
            raise UnavailableError(
                "The engine's weights are not known: a load failed, or an attached server has had none yet. "
                "The replica serves again once it has been sent a policy."
            )


def _require_complete_model(folder: Path) -> None:
    """Raise `InputError` unless `folder` holds a model's config and all of its weight files.

    A fault that is found here costs nothing, whereas an engine that trips over it has lost its weights.
    """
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
