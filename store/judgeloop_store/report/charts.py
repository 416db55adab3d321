"""What each chart shows. The page and the image files both draw from this."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean
from typing import Any, TypeGuard

from judgeloop_store.report.advice import ONE_OFF_CAUSES
from judgeloop_store.report.headline import headline_key
from judgeloop_store.run import totals
from judgeloop_store.run.jsonl import Record
from judgeloop_store.run.reader import RunReader

Points = list[tuple[float, float]]
Measure = str | Callable[[Record], Any]

MAX_POINTS = 1000
MAX_COMPONENTS = 48
_TREND_FROM = 60
_OF_THE_JUDGE = ("flat_groups", "outcomes", "cost")
_OF_SAMPLING = ("logprob_gap", "staleness", "repetition", "kl")
_HEADLINES = {
    "reward_mean": ("reward", "Reward", "mean of the scored samples"),
    "loss": ("loss", "Loss", "nats a token of the answers"),
    "teacher_kl": ("teacher_kl", "KL to the teacher", "nats a sampled token"),
}

BLUE, ORANGE, GREEN, PURPLE, PINK, GREY = "#3b76e8", "#e8830c", "#1a9e77", "#9561e2", "#d9558f", "#8791a0"
TIME_COLOURS = {
    "compute": GREEN,
    "judge": PURPLE,
    "rollout": BLUE,
    "validation": ORANGE,
    "publishing": PINK,
    "environment": "#c4503a",
    "checkpoint": "#c2a51c",
    "startup": GREY,
    "replay": "#a5785a",
    "imbalance": "#6b8e23",
    "pause": "#5ab4c9",
}


@dataclass
class Series:
    """One line or layer of a chart. The page's scripts read these fields by name."""

    name: str
    colour: str
    points: Points
    trend: Points | None = None
    """This is a moving mean, for a series that has too many points for the eye."""
    set: str = "train"
    """The samples of its steps are in this split: "train" or "val"."""
    errors: Points | None = None
    """These are the standard errors of its points, by step."""


@dataclass
class Chart:
    """One chart, without the series that have no points. The page's scripts read these fields by name."""

    id: str
    section: str
    title: str
    series: list[Series]
    note: str = ""
    empty: str = "Nothing measured yet."
    share: bool = False
    stacked: bool = False
    reference: float | None = None
    """A line is drawn at this share, which means that nothing has changed."""

    def __post_init__(self) -> None:
        self.series = [series for series in self.series if series.points]


def charts(run: RunReader) -> list[Chart]:
    """Return the charts that mean something for this run. One without a judge has none of its."""
    every = [*_reward_charts(run), *_policy_charts(run), *_health_charts(run), *_time_charts(run)]
    key = headline_key(run)
    left_out = {"reward_mean": (), "teacher_kl": _OF_THE_JUDGE, "loss": _OF_THE_JUDGE + _OF_SAMPLING}[key]
    return [chart for chart in every if chart.id not in left_out]


def component_names(run: RunReader) -> list[str]:
    return sorted({name for line in (*run.steps, *run.validations) for name in line.get("components", ())})


def reward_chart(run: RunReader) -> Chart:
    return _headline_chart(run, headline_key(run))


def _headline_chart(run: RunReader, key: str) -> Chart:
    name, title, note = _HEADLINES[key]
    return Chart(name, "reward", title, _both(run, key), note)


def _charts_by_part(run: RunReader, part: str) -> Iterable[Chart]:
    """Yield a chart for each of the run's `tasks` or `sources`, which its lines have if there are several."""
    key = headline_key(run)
    names = sorted({name for line in (*run.steps, *run.validations) for name in line.get(part, ())})
    for name in names[:MAX_COMPONENTS]:
        note = f"{totals.HEADLINE_NAMES[key]} of this {part.removesuffix('s')}"
        yield Chart(f"{part}-{name}", "parts", name, _both(run, _of_part(part, name, key)), note)


def _of_part(part: str, name: str, key: str) -> Measure:
    return lambda line: line.get(part, {}).get(name, {}).get(key)


def _reward_charts(run: RunReader) -> Iterable[Chart]:
    yield reward_chart(run)
    if headline_key(run) != "teacher_kl" and any("teacher_kl" in line for line in run.steps):
        yield _headline_chart(run, "teacher_kl")
    yield from _charts_by_part(run, "tasks")
    yield from _charts_by_part(run, "sources")
    yield from _win_rate_chart(run)
    by_step = defaultdict(list)
    for opinion in run.second_opinions.values():
        if opinion["score"] is not None and opinion.get("reward") is not None:
            by_step[opinion["step"]].append(opinion)
    if by_step:
        lines = [
            {"step": step} | {key: fmean(opinion[key] for opinion in opinions) for key in ("reward", "score")}
            for step, opinions in sorted(by_step.items())
        ]
        judges = [
            _line("training judge", BLUE, lines, "reward"),
            _line("second judge", PURPLE, lines, "score"),
        ]
        note = f"on the {sum(map(len, by_step.values())):,} samples that both scored"
        yield Chart("judges", "reward", "Two judges", judges, note)
    for name in component_names(run)[:MAX_COMPONENTS]:
        series = _both(run, _inner("components", name))
        yield Chart(f"component-{name}", "components", name, series, "component, before its weight")


def _win_rate_chart(run: RunReader) -> Iterable[Chart]:
    lines = [line for line in run.validations if _is_finite(line.get("win_rate"))]
    if not lines:
        return
    errors = _points(lines, "win_rate_error")
    rate = Series("over the untrained policy", ORANGE, _points(lines, "win_rate"), set="val", errors=errors)
    rows = lines[-1].get("win_rate_rows")
    note = "± one standard error" + (f", on {rows:,} rows" if rows else "")
    yield Chart("win_rate", "reward", "Win rate", [rate], note, share=True, reference=0.5)


def _policy_charts(run: RunReader) -> Iterable[Chart]:
    def length(line: Record) -> Any:
        return line.get("length_mean", _ratio(line, "tokens_generated", "samples"))

    yield Chart("length", "policy", "Length", _both(run, length), "tokens a sample")
    if any("repetition_mean" in line for line in run.steps):
        yield Chart("repetition", "policy", "Repeated token pairs", _both(run, "repetition_mean"), share=True)
    yield Chart("entropy", "policy", "Entropy", _training(run, "entropy"), "nats a token")
    kl = Chart("kl", "policy", "KL", _training(run, "kl"), "from the reference policy")
    if not run.setting("algorithm.kl_coef"):
        kl.empty = "Not computed while algorithm.kl_coef is 0."
    yield kl
    yield Chart("grad_norm", "policy", "Gradient norm", _training(run, "grad_norm"), "before clipping")
    yield Chart("logprob_gap", "policy", "Logprob gap", _training(run, "logprob_gap"), "sampler to learner")
    own = sorted({key for line in run.steps for key in line if key.startswith("algorithm/")})
    for key in own[:MAX_COMPONENTS]:
        name = key.removeprefix("algorithm/")
        yield Chart(f"algorithm-{name}", "policy", name, _training(run, key), "from the algorithm's file")


def _health_charts(run: RunReader) -> Iterable[Chart]:
    def share(name: str, colour: str, part: str, whole: str) -> Series:
        return _line(name, colour, run.steps, lambda line: _ratio(line, part, whole))

    flat = share("flat", BLUE, "groups_flat", "groups_trained")
    yield Chart("flat_groups", "health", "Flat groups", [flat], "which teach nothing", share=True)
    outcomes = {"truncated": BLUE, "rejected": PURPLE, "failed": PINK}
    shares = [share(name, colour, f"samples_{name}", "samples") for name, colour in outcomes.items()]
    yield Chart("outcomes", "health", "Samples with a fault", shares, share=True)
    yield Chart("staleness", "health", "Staleness", _training(run, "staleness_mean"), "mean, in versions")


def _time_charts(run: RunReader) -> Iterable[Chart]:
    causes = dict.fromkeys(
        cause for line in run.steps for cause, seconds in line["idle_seconds"].items() if seconds
    )
    measures: dict[str, Measure] = {"compute": "compute_seconds"}
    rare = (*ONE_OFF_CAUSES, "validation")  # their spikes would flatten every other step
    measures |= {cause: _inner("idle_seconds", cause, 0) for cause in causes if cause not in rare}
    layers = [
        Series(name, TIME_COLOURS.get(name, GREY), _points(run.steps, measure))
        for name, measure in measures.items()
    ]
    yield Chart(
        "time", "time", "Seconds a step", layers, "without start-up, validation and pauses", stacked=True
    )
    speed = _training(run, "tokens_per_second")
    yield Chart("throughput", "time", "Throughput", speed, "generated tokens a second")
    opinions = sorted(run.second_opinions.values(), key=lambda opinion: opinion["step"])
    spent = [
        Series("training", BLUE, _running_cost(run.steps)),
        Series("validation", ORANGE, _running_cost(run.validations), set="val"),
        Series("second judge", PURPLE, _running_cost(opinions)),
    ]
    empty = "Nothing charged: the judge is local, or its backend has no prices."
    yield Chart("cost", "time", "Judge cost", spent, "so far", empty)
    saved = [
        Series(name, colour, _running_total(run.steps, _inner("judge_usage", key)))
        for name, colour, key in (("flex tier", GREEN, "flex_saving"), ("prompt cache", BLUE, "cache_saving"))
    ]
    if any(series.points for series in saved):
        yield Chart("savings", "time", "Saved on the judge", saved, "in training, so far")


def _running_cost(lines: list[Record]) -> Points:
    return _running_total(lines, "cost")


def _running_total(lines: list[Record], measure: Measure) -> Points:
    sums = accumulate(_value(line, measure) or 0 for line in lines)
    by_step = {line["step"]: total for line, total in zip(lines, sums, strict=True)}
    lines = [{"step": step, "cost": total} for step, total in by_step.items()]
    return _points(lines, "cost") if any(by_step.values()) else []


def _both(run: RunReader, measure: Measure) -> list[Series]:
    validation = Series("validation", ORANGE, _points(run.validations, measure), set="val")
    return [*_training(run, measure), validation]


def _training(run: RunReader, measure: Measure) -> list[Series]:
    return [_line("training", BLUE, run.steps, measure)]


def _line(name: str, colour: str, lines: list[Record], measure: Measure) -> Series:
    points = _points(lines, measure)
    if len(points) < _TREND_FROM:
        return Series(name, colour, points)
    reach, values = len(points) // 50, [y for _, y in points]
    means = (fmean(values[max(i - reach, 0) : i + reach + 1]) for i in range(len(points)))
    return Series(name, colour, points, [(x, _short(y)) for (x, _), y in zip(points, means, strict=True)])


def _points(lines: list[Record], measure: Measure) -> Points:
    """Return a point for each step. Past `MAX_POINTS`, each is the mean of the steps that end at it."""
    values = (_value(line, measure) for line in lines)
    known = [(line["step"], y) for line, y in zip(lines, values, strict=True) if _is_finite(y)]
    width = math.ceil(len(known) / MAX_POINTS) or 1
    runs = (known[start : start + width] for start in range(0, len(known), width))
    return [(run[-1][0], _short(fmean(y for _, y in run))) for run in runs]


def _value(line: Record, measure: Measure) -> Any:
    return line.get(measure) if isinstance(measure, str) else measure(line)


def _inner(key: str, name: str, default: float | None = None) -> Measure:
    return lambda line: line.get(key, {}).get(name, default)


def _ratio(line: Record, part: str, whole: str) -> float | None:
    return line[part] / line[whole] if line.get(whole) and part in line else None


def _is_finite(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)


def _short(value: float) -> float:
    return float(f"{value:.5g}")
