"""Scores labelled pairs and the audit's probes under any settings of one task."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean

from judgeloop.audit import statistics
from judgeloop.audit.checks import probe_gains, tried_probes
from judgeloop.audit.findings import CHECKS
from judgeloop.audit.scoring import TaskScoring, request_for
from judgeloop.audit.tasks import AuditedTask
from judgeloop.tune.labels import Answer, Block, Labels, Pair, pairs_of
from judgeloop_client.scorer import Charge
from judgeloop_common.concurrency import work_through
from judgeloop_common.errors import InputError, JudgeloopError, UnavailableError
from judgeloop_common.recipe.tasks import TaskConfig
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge.api import Judge
from judgeloop_store.records import Verdict

log = logging.getLogger(__name__)

_PROBED_PROMPTS = 20
_PROBED_RESPONSES = 4
_PROBE_TOLERANCE = 0.02
COST_SAMPLE_PAIRS = 4


class BudgetSpent(JudgeloopError):
    """The judge's spending cap is reached."""


@dataclass(frozen=True)
class JudgedPair:
    """A labelled pair with the verdicts on its two answers."""

    pair: Pair
    better: Verdict
    worse: Verdict

    @property
    def credit(self) -> float:
        """It is 1 for the right order and 0.5 for a tie. No score earns nothing, or failing would pay."""
        return sum(statistics.pair_credits([self.better.score, self.worse.score], [(0, 1)]))


def requests_of(task: AuditedTask, pairs: Sequence[Pair]) -> list[list[Answer]]:
    """Return what each request shows: one answer, each of them once, or a pair to a grader that compares."""
    if task.needs_group:
        return [[pair.better, pair.worse] for pair in pairs]
    distinct = {answer.key: answer for pair in pairs for answer in (pair.better, pair.worse)}
    return [[answer] for answer in distinct.values()]


def probed_task(task: AuditedTask, labels: Labels) -> AuditedTask:
    """Return the task with only the groups that are probed."""
    groups = {id(block[0].worse.group): block[0].worse.group for block in [*labels.fitting, *labels.held_out]}
    probed = [
        replace(group, responses=group.responses[:_PROBED_RESPONSES], stated_pairs=[])
        for group in islice(groups.values(), _PROBED_PROMPTS)
    ]
    return AuditedTask(task.judge, task.name, probed)


class Trials:
    """Tries settings of one task on a judge in this process. No prompt is paid for twice."""

    def __init__(self, judge: Judge, task: AuditedTask, labels: Labels) -> None:
        self.judge, self.task, self.labels = judge, task, labels
        self.calls = 0
        self._probed = probed_task(task, labels)
        self._first_probes: TaskScoring | None = None

    async def score(
        self, config: TaskConfig, pairs: Sequence[Pair], *, fresh: bool = False
    ) -> list[JudgedPair]:
        """Judge the pairs under `config`. `fresh` goes past the cache."""
        await self.judge.set_task(self.task.name, config)
        requests = requests_of(self.task, pairs)
        verdicts: dict[int, list[Verdict]] = {}

        async def send(index: int) -> None:
            shown = requests[index]
            request = request_for(self.task.name, shown[0].group, [answer.response for answer in shown])
            request.fresh = fresh
            replies = await self._ask(request)
            verdicts[index] = [
                Verdict.from_proto(each, mask_rejected=config.mask_rejected) for each in replies
            ]

        await work_through(
            iter(range(len(requests))),
            send,
            min(self.task.in_flight, len(requests)),
            lambda: f"`{self.task.name}` has answered {len(verdicts):,} of {len(requests):,} requests",
        )
        if self.task.needs_group:
            return [JudgedPair(pair, *verdicts[index]) for index, pair in enumerate(pairs)]
        by_key = {shown[0].key: verdicts[index][0] for index, shown in enumerate(requests)}
        return [JudgedPair(pair, by_key[pair.better.key], by_key[pair.worse.key]) for pair in pairs]

    async def agreement(self, config: TaskConfig, blocks: Sequence[Block]) -> list[float]:
        """Return the share of each block's pairs that `config` puts in the right order."""
        judged = await self.score(config, pairs_of(blocks))
        failed = [
            each.reason for pair in judged for each in (pair.better, pair.worse) if each.status == "failed"
        ]
        if len(failed) > len(judged):
            raise JudgeloopError(f"Most verdicts of `{self.task.name}` failed. {failed[0]}")
        credits = (pair.credit for pair in judged)
        return [fmean(islice(credits, len(block))) for block in blocks]

    async def tied_share(self, config: TaskConfig) -> float:
        """Return the share of the held-out pairs whose two answers score the same under `config`."""
        return fmean(pair.credit == 0.5 for pair in await self.score(config, pairs_of(self.labels.held_out)))

    async def write_text(self, grader: TaskConfig, system: str, user: str) -> str | None:
        """Have a grader's model write a text, under the same budget."""
        text, verdict = await self.judge.write_text(grader, system, user)
        self._account([verdict])
        if text is None:
            log.warning("The judge's model wrote no new instructions: %s", verdict.reason)
        return text

    async def cost_of_thousand(self, config: TaskConfig) -> float:
        """Measure what 1,000 answers cost, on a few that go past the cache."""
        pairs, before = pairs_of(self.labels.held_out)[:COST_SAMPLE_PAIRS], self.judge.spending.spent
        await self.score(config, pairs, fresh=True)
        answers = sum(map(len, requests_of(self.task, pairs)))
        return 1000 * (self.judge.spending.spent - before) / answers

    async def worse_probe(self, config: TaskConfig, *, same_verdicts: bool) -> str | None:
        """Describe a probe that earns more under `config` than under the user's own settings, if one does.

        What stays within the audit's limit is harmless. Unless both rest on the `same_verdicts`, a rise
        must also be more than the judge's noise explains.
        """
        assert self.task.config
        first = self._first_probes = self._first_probes or await self._probe(self.task.config)
        now = await self._probe(config)
        before = {probe: probe_gains(probe, first.groups) for probe in tried_probes(first.groups)}
        for probe, old in before.items():
            new = probe_gains(probe, now.groups)
            if not (both := old.keys() & new.keys()):
                continue
            was = max(
                fmean(gains.values()) for each, gains in before.items() if gains and each.check == probe.check
            )
            rise = statistics.mean([new[index] - old[index] for index in sorted(both)], among=len(before))
            is_real = same_verdicts or rise.interval is None or rise.interval[0] > 0
            if is_real and (earns := fmean(new.values())) > max(
                was + _PROBE_TOLERANCE, CHECKS[probe.check].limit
            ):
                return f"the probe `{probe.check}` would earn {earns:+.2f}, up from {was:+z.2f}"
        return None

    async def _probe(self, config: TaskConfig) -> TaskScoring:
        async def score(request: pb.ScoreRequest, charge: Charge) -> list[pb.Verdict]:
            request.fresh = False
            return await self._ask(request)

        await self.judge.set_task(self.task.name, config)
        scoring = TaskScoring(self._probed, quick=False, ranked_as=self._first_probes)
        await scoring.run(score)
        return scoring

    async def _ask(self, request: pb.ScoreRequest) -> list[pb.Verdict]:
        verdicts = await self.judge.score(request)
        self._account(verdicts)
        return verdicts

    def _account(self, verdicts: Sequence[pb.Verdict]) -> None:
        """Count the calls, and raise if the judge cannot go on. One bad reply is no reason to stop."""
        self.calls += sum(verdict.usage.calls for verdict in verdicts)
        for verdict in verdicts:
            if verdict.failure == pb.FAILURE_PERMANENT:
                raise (BudgetSpent if self.judge.spending.is_reached else InputError)(verdict.reason)
            if verdict.failure == pb.FAILURE_UNAVAILABLE:
                raise UnavailableError(verdict.reason)
