"""The lines of metrics.jsonl and validation.jsonl. docs/metrics.md defines each key."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import TYPE_CHECKING

from judgeloop_common.service.ledger import Ledger
from judgeloop_store.records import Group, Sample
from judgeloop_store.run.folder import Metrics
from judgeloop_store.run.rollout_log import RolloutLog
from judgeloop_trainer.learner.messages import Update
from judgeloop_trainer.monitor.failed_rows import failed_rows, set_aside

if TYPE_CHECKING:
    from judgeloop_store.data import Dataset

_ALWAYS_REPORTED = ("logprob_gap", "entropy", "kl", "clipped_share")


@dataclass
class StepResult:
    """What training on one step gave."""

    learning_rate: float
    advantages: dict[int, list[float | None]] = field(default_factory=dict)
    """Each group's advantages by its id, in the order of training. None is a sample outside the loss."""
    updates: list[Update] = field(default_factory=list)


def reward_metrics(samples: list[Sample]) -> Metrics:
    rewards = [sample.reward for sample in samples if sample.reward is not None]
    components = defaultdict(list)
    for verdict in (sample.verdict for sample in samples if sample.verdict):
        for name, value in verdict.components.items():
            components[name].append(value)
    return {
        "reward_mean": _mean(rewards),
        "reward_std": stdev(rewards) if len(rewards) > 1 else None,
        "components": {name: fmean(values) for name, values in sorted(components.items())},
    }


def breakdown(groups: Iterable[Group], data: "Dataset") -> Metrics:
    """Return the rewards of each of the `tasks` and `sources`, where `data` has several.

    A step may hold only one of them, and then still names it.
    """
    has_several = {"tasks": len(data.tasks) > 1, "sources": len(set(data.source_names)) > 1}
    by_kind: dict[str, defaultdict[str, list[Sample]]] = {
        "tasks": defaultdict(list),
        "sources": defaultdict(list),
    }
    for group in groups:
        by_kind["tasks"][group.task] += group.samples.values()
        by_kind["sources"][data.source_of(group.row)] += group.samples.values()
    return {
        kind: {name: {"samples": len(own), **reward_metrics(own)} for name, own in sorted(named.items())}
        for kind, named in by_kind.items()
        if has_several[kind]
    }


def row_rewards(groups: Iterable[Group]) -> list[tuple[int, list[float]]]:
    """Return each group's row and rewards. A row that was skipped has none."""
    return [(group.row, [s.reward for s in group.in_order() if s.reward is not None]) for group in groups]


def sample_metrics(log: RolloutLog) -> Metrics:
    """Describe all that was sampled, filtered groups included, and before any shaping."""
    samples = [sample for group in log.groups.values() for sample in group.samples.values()]
    verdicts = [sample.verdict for sample in samples if sample.verdict]
    played = [sample for sample in samples if not sample.lacks_episode]
    failed = failed_rows(log.groups.values())
    metrics: Metrics = {
        **reward_metrics(samples),
        "samples": len(samples),
        "samples_failed": sum(verdict.status == "failed" for verdict in verdicts),
        "samples_rejected": sum(verdict.status == "rejected" for verdict in verdicts),
        "samples_truncated": sum(sample.truncated for sample in samples),
        "rows_set_aside": len(set_aside(failed)),
        "length_mean": _mean(len(sample.tokens) for sample in played),
        "repetition_mean": _mean(sample.repetition for sample in played),
        "tokens_generated": sum(len(sample.tokens) for sample in samples),
        "cost": log.cost,
    }
    if log.usage:
        metrics["judge_usage"] = dict(sorted(log.usage.items()))
    if failed:
        metrics["failed_rows"] = failed
    if endings := Counter(sample.outcome.ending for sample in samples if sample.outcome):
        turns = _mean(len(sample.turns) for sample in played if sample.outcome)
        metrics |= {"turns_mean": turns, "endings": dict(sorted(endings.items()))}
    return metrics


def step_metrics(step: int, log: RolloutLog, result: StepResult) -> Metrics:
    """Return a step's line of metrics.jsonl, but for the times, which `StepTimer` adds."""
    groups = log.groups
    staleness = [step - 1 - s.version for group in groups.values() for s in group.samples.values()]
    in_loss = [
        known for values in result.advantages.values() if (known := [a for a in values if a is not None])
    ]
    return {
        "step": step,
        "epoch": max(group.epoch for group in groups.values()),
        **sample_metrics(log),
        "groups_trained": len(in_loss),
        "groups_flat": sum(not any(values) for values in in_loss),
        "groups_masked": len(result.advantages) - len(in_loss),
        "groups_filtered": len(groups) - len(result.advantages),
        "staleness_mean": _mean(staleness),
        "staleness_max": max(staleness, default=None),
        "learning_rate": result.learning_rate,
        **_update_metrics(result.updates),
    }


def _update_metrics(updates: list[Update]) -> Metrics:
    computed = [update for update in updates if update.tokens]
    measures = dict.fromkeys([*_ALWAYS_REPORTED, *(name for each in computed for name in each.token_means)])
    return {
        "loss": _mean(update.loss for update in computed) if computed else 0.0,
        "grad_norm": _mean(update.grad_norm for update in computed) if computed else 0.0,
        **{name: _mean(update.token_means.get(name) for update in computed) for name in measures},
        "tokens_trained": sum(update.tokens for update in updates),
        "updates": sum(update.applied for update in updates),
        "updates_non_finite": sum(update.non_finite for update in updates),
    }


class StepTimer:
    """Cuts the ledger into steps. Each second since the start belongs to exactly one."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._compute = 0.0
        self._idle: dict[str, float] = {}

    def lap(self, tokens: int) -> Metrics:
        compute, idle = self._ledger.totals()
        since = {cause: seconds - self._idle.get(cause, 0) for cause, seconds in idle.items()}
        seconds = compute - self._compute + sum(since.values())
        lap = {
            "step_seconds": seconds,
            "compute_seconds": compute - self._compute,
            "idle_seconds": since,
            "tokens_per_second": tokens / seconds,
        }
        self._compute, self._idle = compute, idle
        return lap


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
