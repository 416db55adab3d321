"""Tunes one task in stages. Each proposal is kept only if the held-out labels and the probes allow it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import cast

from judgeloop.audit.statistics import Estimate, paired_difference
from judgeloop.audit.tasks import AuditedTask
from judgeloop.tune.backends import on_backend, read_candidate
from judgeloop.tune.instructions import propose_instructions, writing_graders
from judgeloop.tune.labels import split_labels
from judgeloop.tune.trials import BudgetSpent, Trials
from judgeloop.tune.weights import has_weights, propose_weights
from judgeloop_common.errors import InputError, JudgeloopError
from judgeloop_common.recipe.backends import BackendConfig
from judgeloop_common.recipe.tasks import TaskConfig
from judgeloop_judge.api import Judge

log = logging.getLogger(__name__)

AS_GOOD = 0.05
"""A backend is as good as another if the interval rules out that its agreement is lower by more than this."""


@dataclass(frozen=True)
class Outcome:
    """What came of one stage, or of one candidate backend."""

    stage: str
    remark: str
    agreement: float | None = None
    """The held-out agreement of the stage's proposal, if it made one."""
    change: Estimate | None = None
    """How that differs from the agreement before the stage."""


@dataclass(frozen=True)
class _Candidate:
    """A backend with the agreement of each held-out block under it, and what 1,000 answers cost."""

    backend: BackendConfig | None
    """None stands for the task's own."""
    agreement: list[float]
    cost: float


class Tuning:
    """Takes a task from the user's settings to `config`. Building it checks the input and spends nothing."""

    def __init__(self, task: AuditedTask, backends: Sequence[str], rewrites: int) -> None:
        assert task.config
        judge = task.judge.recipe.judge
        self.task, self.config = task, task.config
        self.labels = split_labels(task, task.judge.recipe.train.seed)
        self.backends = [read_candidate(text, task.name, self.config, judge) for text in backends]
        self.fits_weights = has_weights(self.config)
        self.rewrites = rewrites if writing_graders(self.config, judge.backend) else 0
        if not (self.fits_weights or self.rewrites or self.backends):
            raise InputError(
                f"`{task.name}` has nothing to tune. That takes several parts or `criteria` to weigh, "
                "a model that writes its verdicts and some --rewrites, or a --backend to try."
            )
        self.outcomes: list[Outcome] = []
        self.before: list[float] = []
        self.after: list[float] = []
        """The agreement of each held-out block, under the user's settings and under `config`."""
        self.calls = 0

    async def run(self, judge: Judge) -> None:
        """Go through the stages. If this raises, what was kept until then stands."""
        trials = self._trials = Trials(judge, self.task, self.labels)
        try:
            self.before = self.after = await trials.agreement(self.config, self.labels.held_out)
            if self.fits_weights:
                await self._try("weights", await propose_weights(trials, self.config))
            if self.rewrites:
                await self._try(
                    "instructions", await propose_instructions(trials, self.config, self.rewrites)
                )
            if self.backends:
                await self._choose_backend()
        finally:
            self.calls = trials.calls

    async def _try(self, stage: str, proposals: Sequence[TaskConfig]) -> None:
        """Keep the first proposal that passes both tests. A later one is only for when a probe objects."""
        outcome = Outcome(stage, "unchanged: nothing better was found")
        for proposal in proposals:
            agreement = await self._trials.agreement(proposal, self.labels.held_out)
            change = paired_difference(agreement, self.after)
            if _lowest(change) <= 0:
                if outcome.change is not None:
                    continue
                outcome = Outcome(
                    stage, "not kept: the held-out labels show no gain", fmean(agreement), change
                )
                break
            objection = await self._flattens(proposal) or await self._trials.worse_probe(
                proposal, same_verdicts=stage == "weights"
            )
            outcome = Outcome(
                stage, f"not kept: {objection}" if objection else "kept", fmean(agreement), change
            )
            if not objection:
                self.config, self.after = proposal, agreement
                break
        self.outcomes.append(outcome)

    async def _flattens(self, proposal: TaskConfig) -> str | None:
        """Object if most pairs would tie. Ties count half in the agreement, but give no advantage."""
        tied = await self._trials.tied_share(proposal)
        if tied > max(0.5, await self._trials.tied_share(self.config)):
            return f"{tied:.0%} of the held-out pairs would tie"
        return None

    async def _choose_backend(self) -> None:
        """Keep the cheapest backend that is as good as the task's own, and as any that is clearly better."""
        trials, own_config, own_agreement = self._trials, self.config, self.after
        own = _Candidate(None, own_agreement, await trials.cost_of_thousand(own_config))
        tried = [candidate for backend in self.backends if (candidate := await self._measure(backend))]
        better = [each for each in tried if _lowest(paired_difference(each.agreement, own_agreement)) > 0]
        passed = [each for each in better if not await self._objection(each)]
        best = max(passed, key=lambda each: fmean(each.agreement), default=own)
        for candidate in sorted(tried, key=lambda each: each.cost):
            backend = cast(BackendConfig, candidate.backend)
            if self.config is not own_config or (best is own and candidate.cost >= own.cost):
                objection: str | None = "it is not the cheapest that is as good"
            elif (
                candidate is not best
                and _lowest(paired_difference(candidate.agreement, best.agreement)) < -AS_GOOD
            ):
                objection = f"it may be more than {AS_GOOD:.0%} worse than the best"
            else:
                objection = await self._objection(candidate)
            if not objection:
                self.config, self.after = on_backend(own_config, backend), candidate.agreement
            costs = f"1,000 answers cost {candidate.cost:.3g}, against {own.cost:.3g}"
            remark = f"not kept: {objection} ({costs})" if objection else f"kept: {costs}"
            change = paired_difference(candidate.agreement, own_agreement)
            self.outcomes.append(Outcome(_stage_of(backend), remark, fmean(candidate.agreement), change))

    async def _measure(self, backend: BackendConfig) -> _Candidate | None:
        """A candidate that does not work is passed over, with its reason."""
        config = on_backend(self.config, backend)
        try:
            agreement = await self._trials.agreement(config, self.labels.held_out)
            return _Candidate(backend, agreement, await self._trials.cost_of_thousand(config))
        except BudgetSpent:
            raise
        except JudgeloopError as error:
            self.outcomes.append(Outcome(_stage_of(backend), f"not kept: {error}"))
            return None

    async def _objection(self, candidate: _Candidate) -> str | None:
        config = on_backend(self.config, cast(BackendConfig, candidate.backend))
        return await self._trials.worse_probe(config, same_verdicts=False)


def plan_tunings(tasks: Sequence[AuditedTask], backends: Sequence[str], rewrites: int) -> list[Tuning]:
    """Pass over a task that cannot be tuned, with a warning. Raises `InputError` if that leaves none."""
    tunings, problems = [], []
    for task in tasks:
        try:
            tunings.append(Tuning(task, backends, rewrites))
        except InputError as problem:
            problems.append(str(problem))
    if not tunings:
        raise InputError("\n".join(problems))
    for text in problems:
        log.warning("%s That task is left as it is.", text)
    return tunings


def _lowest(change: Estimate) -> float:
    return cast(tuple[float, float], change.interval)[0]


def _stage_of(backend: BackendConfig) -> str:
    return f"backend {backend.model or getattr(backend, 'url', '')}"
