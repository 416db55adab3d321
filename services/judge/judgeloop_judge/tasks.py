"""Builds a recipe's tasks: their graders, the graders' hashes, and the backends that must run for them."""

import dataclasses
import logging
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from judgeloop_common.recipe.backends import BackendConfig, EmbeddedBackend, OpenAIBackend, VllmBackend
from judgeloop_common.recipe.graders import CallSettings, GraderConfig, PromptSettings
from judgeloop_common.recipe.judge import JudgeConfig
from judgeloop_common.recipe.tasks import MathTask, PythonTask, RewardModelTask, TaskConfig, leaves
from judgeloop_common.spending import SpendingCap
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge.backends.base import Backend
from judgeloop_judge.backends.embedded import ClassifierBackend, YesNoBackend
from judgeloop_judge.backends.urls import NO_MODEL, endpoint_url
from judgeloop_judge.cache import VerdictCache
from judgeloop_judge.cost_tracker import CostTracker
from judgeloop_judge.grader_hash import INHERITED_SETTINGS, grader_hash
from judgeloop_judge.graders import GRADERS
from judgeloop_judge.graders.base import Grader
from judgeloop_judge.graders.voting import VotingGrader
from judgeloop_judge.metrics import Metrics
from judgeloop_judge.model import JudgeModel, ResolvedCallSettings
from judgeloop_judge.steering import Steering

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedTask:
    """A task that is ready to grade: its settings, its grader, and what callers are told about it."""

    config: TaskConfig
    grader: Grader
    info: pb.TaskInfo


class GraderFactory:
    """Builds graders that share one cache, one spending cap, and one backend for each distinct model.

    Building loads no model and calls none. The graders work inside `async with factory.running()`.
    """

    def __init__(self, config: JudgeConfig, metrics: Metrics) -> None:
        self._config = config
        self._metrics = metrics
        self._cache = VerdictCache(config.cache)
        self.cap = SpendingCap(config.max_cost)
        self._backends: dict[tuple[str, bool], Backend] = {}
        self._started = AsyncExitStack()
        self._infos: dict[str, pb.TaskInfo] = {}
        self.graders_with_workers: dict[tuple[str, str], Grader] = {}
        """A task that is built again with other settings keeps its worker processes."""
        self.resources: list[AbstractAsyncContextManager[None]] = [self._cache.running()]
        """What the graders need, and has not been started yet."""

    def task(self, name: str, config: TaskConfig) -> ServedTask:
        """Build a task's grader, and compute the hash by which a run knows that it has not changed."""
        grader = self.grader(name, config)
        hashed = grader_hash(config, grader.fingerprint, self._config.backend)
        info = pb.TaskInfo(
            name=name,
            grader_hash=hashed.current,
            corrections=hashed.corrections,
            needs_group=any(leaf.needs_group for leaf, _ in leaves(config)),
            mask_rejected=config.mask_rejected,
            billing=_billing(config, self._config.backend),
        )
        self._infos[name] = info
        return ServedTask(config, grader, info)

    def grader(self, task_name: str, config: TaskConfig) -> Grader:
        """Build a task's grader, with the `judge` section's call settings as its defaults."""
        return _build(self, self._defaults(task_name), config)

    def plain_model(self, task_name: str, config: TaskConfig) -> JudgeModel:
        """Return the model that a grader asks, without the grader's steering or its wish for logprobs."""
        settings = dataclasses.replace(_with_own(self._defaults(task_name), config), expected_rating=False)
        return self.model(settings, GraderConfig())

    def model(self, settings: ResolvedCallSettings, grader: GraderConfig) -> JudgeModel:
        """Return a grader's model.

        Graders with the same backend settings share the backend and its limits.
        """
        classifies = isinstance(grader, RewardModelTask)
        key = (settings.backend.model_dump_json(), classifies)
        if key not in self._backends:
            self._backends[key] = self._backend(settings.backend, classifies=classifies)
            unnamed = isinstance(settings.backend, OpenAIBackend) and not endpoint_url(settings.backend)
            if unnamed and not self._config.tasks:
                log.info("%s Until then only the task `math` can score.", NO_MODEL)
            else:
                self.resources.append(self._backends[key].running())
        costs = CostTracker(self.cap, settings.task, getattr(settings.backend, "prices", None), self._metrics)
        return JudgeModel(self._backends[key], settings, self._cache, costs, self._metrics, Steering(grader))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Start the cache, the backends and the graders' workers, and stop them at the end of the block."""
        async with self._started:
            await self.start_new_resources()
            yield

    async def start_new_resources(self) -> None:
        """Start what the graders built since the last call need. It runs until `running` ends."""
        while self.resources:
            await self._started.enter_async_context(self.resources.pop(0))
        for (name, _), grader in self.graders_with_workers.items():
            if name in self._infos and getattr(grader, "takes_batches", False):  # known once it has loaded
                self._infos[name].takes_batches = True

    def _defaults(self, task_name: str) -> ResolvedCallSettings:
        inherited = {key: getattr(self._config, key) for key in (*INHERITED_SETTINGS, "deadline_seconds")}
        return ResolvedCallSettings(task_name, **inherited)

    def _backend(self, config: BackendConfig, *, classifies: bool) -> Backend:
        if isinstance(config, EmbeddedBackend):
            return (ClassifierBackend if classifies else YesNoBackend)(config, self._metrics)
        # The SDK takes a second to import, which a judge that calls no API is spared.
        from judgeloop_judge.backends.api import ApiBackend
        from judgeloop_judge.backends.vllm import ManagedVllmBackend

        if isinstance(config, VllmBackend):
            return ManagedVllmBackend(config, self._config, self._metrics)
        return ApiBackend(config, self._config, self._metrics)


@dataclass(frozen=True)
class _FactoryContext:
    """The `GraderContext` of one grader, which carries the call settings that its parts inherit."""

    factory: GraderFactory
    settings: ResolvedCallSettings
    config: GraderConfig

    def model(self) -> JudgeModel:
        return self.factory.model(self.settings, self.config)

    def grader(self, config: GraderConfig) -> Grader:
        return _build(self.factory, self.settings, config)

    def keep_running(self, resource: AbstractAsyncContextManager[None]) -> None:
        self.factory.resources.append(resource)


def _build(factory: GraderFactory, inherited: ResolvedCallSettings, config: Any) -> Grader:
    if isinstance(config, PythonTask | MathTask):
        key = (inherited.task, config.model_dump_json(exclude={"weight"}))
        if key not in factory.graders_with_workers:
            factory.graders_with_workers[key] = GRADERS[config.grader](
                config, _FactoryContext(factory, inherited, config)
            )
        return factory.graders_with_workers[key]
    grader = GRADERS[config.grader](config, _FactoryContext(factory, _with_own(inherited, config), config))
    return VotingGrader(config, grader) if isinstance(config, PromptSettings) else grader


def _with_own(inherited: ResolvedCallSettings, config: GraderConfig) -> ResolvedCallSettings:
    """Replace the inherited call settings with those that the grader gives itself."""
    keys = (
        (*INHERITED_SETTINGS, "show_prompt", "expected_rating")
        if isinstance(config, CallSettings | RewardModelTask)
        else ()
    )
    own = {key: value for key in keys if (value := getattr(config, key, None)) is not None}
    return dataclasses.replace(inherited, **own)


def _billing(config: TaskConfig, default: BackendConfig) -> "pb.Billing.ValueType":
    """Say whether the task's calls are free, priced, or cost an amount that the judge cannot know."""
    asked = [backend for grader, backend in leaves(config, default) if grader.asks_model]
    if any(isinstance(backend, OpenAIBackend) and not backend.prices for backend in asked):
        return pb.BILLING_UNPRICED
    prices = [getattr(backend, "prices", None) for backend in asked]
    # This is the cost of one token of each kind, which is 0 only if all prices are.
    costs_money = any(each.cost(input_tokens=2, cached_tokens=1, output_tokens=1) for each in prices if each)
    return pb.BILLING_PRICED if costs_money else pb.BILLING_FREE
