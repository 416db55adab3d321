"""A ranking of runs as `compare` and `sweep` print it: with what differs, and with seeds pooled."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from judgeloop.compare.comparison import rank_runs
from judgeloop.compare.settings import Settings, differing_settings, seed_groups, without_seed
from judgeloop.compare.validation import rank_by_validation
from judgeloop.tables import aligned

_KEYS_SHOWN = 6
_LONGEST_VALUE = 40


@dataclass(frozen=True)
class Ranking:
    """The lines for a terminal, and the keys of the JSON document that say the same."""

    lines: list[str]
    document: dict[str, Any]


def by_reward(folders: Sequence[Path], step: int) -> Ranking:
    results = rank_runs(folders, step)
    cells = {
        run.run: ["not reached", "-", str(run.steps)]
        if run.ema is None
        else [f"{run.ema:.4f}", f"{run.slope:+.4f}", str(run.steps)]
        for run in results
    }
    values = {run.run: run.ema for run in results}
    return _ranking([f"EMA at step {step}", "slope", "steps"], cells, values, [r.encode() for r in results])


def by_validation(folders: Sequence[Path], step: int | None) -> Ranking:
    results = rank_by_validation(folders, step)
    cells = {
        run.run: ["not reached", "-", "-"]
        if run.value is None
        else [f"{run.value:.4f}", str(run.step), f"{run.best:.4f} at {run.best_step}"]
        for run in results
    }
    values = {run.run: run.value for run in results}
    heads = [f"validation {results[0].measure}", "step", "best"]
    return _ranking(
        heads, cells, values, [r.encode() for r in results], less_wins=results[0].measure != "reward"
    )


def _ranking(
    heads: list[str],
    cells: Mapping[str, list[str]],
    values: Mapping[str, float | None],
    results: list[dict[str, Any]],
    *,
    less_wins: bool = False,
) -> Ranking:
    """`cells` and `values` are by run, best first. A run without a value has no rank and is in no mean."""
    settings = differing_settings(list(cells))
    differ = any(settings.values())
    table = [["rank", "run", *heads, "settings" if differ else ""]]
    for rank, (run, own) in enumerate(cells.items(), 1):
        table.append(["-" if values[run] is None else str(rank), run, *own, _described(settings[run])])
    lines = aligned(table)
    ranked = {run: value for run, value in values.items() if value is not None}
    pooled = [
        _pooled(group, ranked, settings) for group in seed_groups({run: settings[run] for run in ranked})
    ]
    pooled.sort(key=lambda each: each["mean"], reverse=not less_wins)
    if pooled:
        table = [["rank", "seeds", f"mean {heads[0]}", "standard error", "settings"]]
        for rank, each in enumerate(pooled, 1):
            error = "-" if each["standard_error"] is None else f"{each['standard_error']:.4f}"
            figures = [str(len(each["runs"])), f"{each['mean']:.4f}", error]
            table.append([str(rank), *figures, _described(each["settings"]) or "all alike"])
        lines += ["", *aligned(table)]
    return Ranking(lines, {"results": results, "settings": settings, "pooled": pooled})


def _pooled(
    group: list[str], values: Mapping[str, float], settings: Mapping[str, Settings]
) -> dict[str, Any]:
    own = [values[run] for run in group]
    return {
        "runs": group,
        "settings": without_seed(settings[group[0]]),
        "mean": fmean(own),
        "standard_error": stdev(own) / len(own) ** 0.5 if len(own) > 1 else None,
    }


def _described(settings: Settings) -> str:
    def short(value: Any) -> str:
        text = value if isinstance(value, str) and value.isprintable() else json.dumps(value)
        return text if len(text) <= _LONGEST_VALUE else f"...{text[3 - _LONGEST_VALUE :]}"

    shown = [f"{key}={short(value)}" for key, value in settings.items()][:_KEYS_SHOWN]
    more = f" and {len(settings) - len(shown)} more" if len(settings) > len(shown) else ""
    return " ".join(shown) + more
