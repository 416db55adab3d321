"""Forecasts a run's judge calls, their cost, and the settings that keep the learner from waiting for them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean, median

from judgeloop.check.bill import Bill, group_bill
from judgeloop.check.judging import TaskUse
from judgeloop.check.plan import RunPlan
from judgeloop.check.report import Report
from judgeloop.check.savings import SavingsTrial, uses_flex
from judgeloop_common.recipe.tasks import leaves
from judgeloop_common.routing import OVERSEERS, WIN_RATE
from judgeloop_common.service.gpu import visible_gpus
from judgeloop_judge.api import calls_per_group, estimate_cost

# Parameters times tokens that a learner gets through in a second. The first is prime-rl's published
# figure for Qwen3-4B, and the second was measured with SmolLM2-135M.
_LEARNER_SPEED = {"one H100": 2.5e13, "one CPU core": 9e9}
_RECENT_STEPS = 20


@dataclass(frozen=True)
class _TaskLoad:
    """What one task will ask of its judge in the rest of the run. `bill` is None if it is unknown."""

    calls: float
    calls_per_step: float
    call_seconds: float
    bill: Bill | None
    savings: SavingsTrial | None

    @property
    def flex_wait(self) -> float:
        """The slack that flex takes: a group's first call, its others, and the time to fall back."""
        return 2 * self.call_seconds + ((self.savings.flex_seconds or 0) if self.savings else 0)


def describe_judging(plan: RunPlan, tasks: Mapping[str, TaskUse], parameters: float, report: Report) -> None:
    """Add the forecast to the report. `parameters` counts those that a token passes through on one rank."""
    epoch = set(plan.train.order(plan.recipe.train.seed, 0))
    loads = [
        _load(plan, name, use, len(epoch.intersection(use.train_rows)) / len(epoch))
        for name, use in tasks.items()
    ]
    if not (loads := [load for load in loads if load.calls]):
        return
    for name, use in tasks.items():
        if use.savings:
            _describe_flex(plan, name, use.savings, report)
    calls, per_step = sum(load.calls for load in loads), sum(load.calls_per_step for load in loads)
    text = f"{calls:,.0f} in all, {per_step:,.0f} a step"
    if plan.recipe.algorithm.dynamic_sampling:
        text += ", and more for each group that is filtered"
    report.add("Judge calls", text, headline=f"{calls:,.0f} judge calls")
    _describe_cost(plan, loads, _step_seconds(plan, parameters)[0], report)
    report.add("Overlap", _overlap(plan, loads, parameters))


def warn_of_listwise_validation(tasks: Mapping[str, TaskUse], report: Report) -> None:
    for name, use in tasks.items():
        if name.endswith(WIN_RATE):
            continue
        if use.val_rows and use.config and any(grader.needs_group for grader, _ in leaves(use.config)):
            report.warnings.append(
                f"The scores of `{name}` only compare the samples of a group, so its validation rows count "
                "towards no reward and no best checkpoint. Give them a task with another grader."
            )


def _load(plan: RunPlan, name: str, use: TaskUse, share_of_rows: float) -> _TaskLoad:
    recipe, config = plan.recipe, plan.recipe.train
    groups = share_of_rows * use.share
    val_groups, val_samples = len(use.val_rows) * plan.validations_left, config.val_samples
    if name.endswith(WIN_RATE):  # which sets each sample beside one of the untrained policy's
        val_groups, val_samples = val_groups * val_samples, 2
    per_group = groups * _calls_per_group(use, config.group_size)
    calls = per_group * plan.groups_left + _calls_per_group(use, val_samples) * val_groups
    bill: Bill | None = None
    if use.usage is None:
        bill = Bill()  # a deferred judge runs on the run's own hardware
    elif use.config and use.usage.calls and estimate_cost(recipe.judge, name, 0, 0) is not None:
        tokens = _answer_tokens(plan) or recipe.rollout.max_new_tokens
        bill = (
            group_bill(recipe, use, use.train_prompts, config.group_size, tokens) * groups * plan.groups_left
        )
        # The learner waits for a validation, so its calls cannot wait for a saving.
        bill += Bill(group_bill(recipe, use, use.val_prompts, val_samples, tokens).standard * val_groups)
    seconds = 0 if name.endswith(OVERSEERS) else use.seconds  # no step's samples wait for those
    return _TaskLoad(calls, config.prompts_per_step * per_group, seconds, bill, use.savings)


def _calls_per_group(use: TaskUse, samples: int) -> int:
    if use.config:
        return calls_per_group(use.config, samples)
    return samples * (use.usage.calls if use.usage else 0)


def _answer_tokens(plan: RunPlan) -> float | None:
    """Return the mean length of a turn in the run's latest steps, if it has taken any."""
    lines = [line for line in plan.history[-_RECENT_STEPS:] if line.get("length_mean")]
    return fmean(line["length_mean"] / (line.get("turns_mean") or 1) for line in lines) if lines else None


def _describe_cost(plan: RunPlan, loads: list[_TaskLoad], step_seconds: float, report: Report) -> None:
    if any(load.bill is None for load in loads):
        report.add("Cost", "unknown: that takes `prices` on the judge's backend, and a trial that asks it")
        return
    bills = [(load, load.bill) for load in loads if load.bill]
    standard = sum(bill.standard for _, bill in bills)
    if not standard:
        return
    cache = sum(
        bill.cache_saving * _share_in_time(plan, step_seconds, 2 * load.call_seconds) for load, bill in bills
    )
    flex = sum(bill.flex_saving * _share_in_time(plan, step_seconds, load.flex_wait) for load, bill in bills)
    has_chosen_flex = any(map(uses_flex, plan.recipe.judge.backends))
    cost = standard - cache - (flex if has_chosen_flex else 0)
    length = "stay as long as they are" if _answer_tokens(plan) else "use all their tokens"
    report.add("Cost", f"about {cost:,.2f}, if answers {length}", headline=f"cost {cost:,.2f}")

    if cache:
        report.add("Savings", f"the provider's prompt cache has taken about {cache:,.2f} off that")
    if flex and has_chosen_flex:
        report.add("Savings", f"the flex tier has taken about {flex:,.2f} off that")
    elif flex:
        report.add("Savings", f"judge.backend.service_tier=flex would take about {flex:,.2f} off that")
    possible = sum(bill.cache_saving + bill.flex_saving for _, bill in bills)
    if possible > 2 * (cache + flex):
        advice = "A longer run or a higher train.max_staleness gives it more"
        report.add(
            "Savings", f"up to {possible:,.2f} could be saved, but the learner has too little slack. {advice}"
        )
    caps = {"train.max_cost": plan.recipe.train.max_cost, "judge.max_cost": plan.recipe.judge.max_cost}
    for key, cap in caps.items():
        if cap and cost > cap:
            report.warnings.append(f"{key} is {cap:g}, which may end the run early.")


def _share_in_time(plan: RunPlan, step_seconds: float, wait: float) -> float:
    """Return the share of the remaining groups whose verdicts the learner can do without for so long.

    Generation takes about a step of the staleness, and the rest of it is slack, which the first steps lack.
    """
    config = plan.recipe.train
    steps = plan.steps - plan.steps_done
    if config.deterministic or steps <= config.max_staleness + 1:
        return 0
    within_step = min(max(config.max_staleness - wait / step_seconds, 0), 1)
    return within_step * (steps - config.max_staleness - 1) / steps


def _describe_flex(plan: RunPlan, name: str, trial: SavingsTrial, report: Report) -> None:
    if trial.flex_seconds is not None:
        report.add("Judge", f"{name}: the flex tier served a call in {trial.flex_seconds:.1f} s")
    elif any(backend in plan.recipe.judge.backends for backend in trial.flex_backends):
        why = trial.flex_refusal or "The provider ignored `service_tier`."
        report.warnings.append(
            f"The flex tier did not serve the trial call of `{name}`. {why} "
            "The run can go ahead: such calls cost the standard price."
        )


def _overlap(plan: RunPlan, loads: list[_TaskLoad], parameters: float) -> str:
    """Say what staleness and concurrency let the judge work while the learner does."""
    if not (judging := max(load.call_seconds for load in loads)):
        return (
            "not estimated without a trial call. The run's page will say if the learner waits for the judge"
        )
    step, basis = _step_seconds(plan, parameters)
    # Generating a step's samples is taken to last as long as learning from them.
    staleness = math.ceil(round(1 + judging / step, 1))
    in_flight = math.ceil(sum(load.calls_per_step * load.call_seconds for load in loads) / step)
    have_staleness, have_calls = plan.recipe.train.max_staleness, plan.recipe.judge.max_concurrency
    is_hidden = staleness <= have_staleness and in_flight <= have_calls
    return (
        f"the learner {'should not' if is_hidden else 'will'} wait for the judge: "
        f"{_against_need('max_staleness', have_staleness, staleness)}, and "
        f"{_against_need('max_concurrency', have_calls, in_flight)}, at {step:,.1f} s a step ({basis})"
    )


def _against_need(key: str, value: int, needed: int) -> str:
    return f"{key} {value:,} is {'enough' if value >= needed else 'too low'} ({needed:,} needed)"


def _step_seconds(plan: RunPlan, parameters: float) -> tuple[float, str]:
    """Return how long the learner computes in a step, and what that figure rests on."""
    if measured := [seconds for line in plan.history if (seconds := line.get("compute_seconds"))]:
        return median(measured), "measured"
    config, rollout = plan.recipe.train, plan.recipe.rollout
    meant_for_gpu = plan.recipe.model.device != "cpu" and (rollout.engine == "vllm" or visible_gpus())
    hardware = "one H100" if meant_for_gpu else "one CPU core"
    group = float(plan.train.prompt_lengths.mean()) + config.group_size * rollout.max_new_tokens / 2
    seconds = parameters * config.prompts_per_step * group / _LEARNER_SPEED[hardware]
    return max(seconds, 0.1), f"a guess for {hardware}"
