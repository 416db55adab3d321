"""Keeps the rollout service on the learner's newest version, and gets samples from it."""

import asyncio
import itertools
import logging
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing

from judgeloop_client.rollout_rpc import MissingPolicyError, RolloutRpc
from judgeloop_common.errors import UnavailableError
from judgeloop_common.recipe import Recipe
from judgeloop_common.v1 import rollout_pb2 as pb
from judgeloop_trainer.coordinator.outage import Outage
from judgeloop_trainer.learner.messages import Adapter

log = logging.getLogger(__name__)


class Sampler:
    def __init__(self, rollout: RolloutRpc, recipe: Recipe) -> None:
        self._rollout = rollout
        self._recipe = recipe
        self._outage = Outage("rollout service", recipe.train.outage_seconds)
        self._lineage = uuid.uuid4().hex
        self._newest: tuple[int, Adapter] | None = None
        self._loaded = -1
        self._sending = asyncio.Lock()

    async def connect(self) -> None:
        engine = await self._outage.retry(self._rollout.get_engine)
        self._outage.end()
        if engine.model != self._recipe.model.name:
            log.warning(
                "The rollout service has %s, and the learner %s.", engine.model, self._recipe.model.name
            )

    def offer(self, version: int, adapter: Adapter) -> None:
        self._newest = (version, adapter)

    async def publish(self, version: int) -> None:
        """Return once the service holds `version`, which has been offered, or a later one."""
        if self._loaded >= version:
            return
        async with self._sending:
            if self._loaded < version:
                await self._outage.retry(self._send_newest)

    async def generate(
        self, request: pb.GenerateRequest, seeds: dict[int, int], version: int
    ) -> AsyncGenerator[pb.GenerateResponse]:
        """A sample for each index in `seeds`, from `version` or later. A retry asks only for the missing."""
        missing, attempts = dict(seeds), itertools.count()
        request.min_policy.lineage, request.min_policy.version = self._lineage, version
        while missing:
            await self.publish(version)
            indices = list(missing)
            request.seeds[:] = missing.values()
            try:
                async with aclosing(
                    self._rollout.generate(request, self._recipe.rollout.timeout_seconds)
                ) as stream:
                    async for sample in stream:
                        self._outage.end()
                        sample.index = indices[sample.index]
                        del missing[sample.index]
                        yield sample
            except UnavailableError as error:
                if isinstance(error, MissingPolicyError):
                    self._loaded = -1
                await self._outage.endure(str(error), next(attempts))

    async def _send_newest(self) -> None:
        assert self._newest
        version, adapter = self._newest
        policy = pb.Policy(lineage=self._lineage, version=version)
        await self._rollout.load_policy(policy, adapter.config_json, adapter.weights)
        self._loaded = version
