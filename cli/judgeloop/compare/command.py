"""`judgeloop compare`."""

import json
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from judgeloop.sweep.command import CACHE
from judgeloop.tables import aligned
from judgeloop_common.errors import InputError, require_extra
from judgeloop_store.run import documents

if TYPE_CHECKING:
    from judgeloop.compare.comparison import ModelResult

_REWARD_STEP = 20


class Measure(StrEnum):
    REWARD = "reward"
    VALIDATION = "validation"


def compare(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="SCORES...|RUN_DIR...", help="Files from `eval`, baseline first; or runs or sweeps."
        ),
    ],
    step: Annotated[
        int | None,
        typer.Option(
            min=1, help="The step at which runs are ranked: 20 by reward, or by validation the last."
        ),
    ] = None,
    by: Annotated[Measure, typer.Option(help="What runs are ranked by.")] = Measure.REWARD,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")] = False,
) -> None:
    """Set judged models side by side with paired intervals, or rank runs and show how they differ."""
    require_extra("data", "numpy", "`compare`")
    from judgeloop.compare import run_tables
    from judgeloop.compare.comparison import compare_models

    if len({path.is_dir() for path in paths if path.exists() and not path.name.startswith(CACHE)}) > 1:
        raise InputError("Give either files from `eval` or the folders of runs, not both.")
    paths = _with_sweeps_opened(paths)
    if not paths[0].is_dir():
        models = compare_models(paths)
        ranking = run_tables.Ranking(_model_lines(models), {"results": [each.encode() for each in models]})
    elif by is Measure.VALIDATION:
        ranking = run_tables.by_validation(paths, step)
    else:
        ranking = run_tables.by_reward(paths, step or _REWARD_STEP)
    document = {"format": "judgeloop.comparison", "format_version": 1, **ranking.document}
    print(json.dumps(document, indent=2) if as_json else "\n".join(ranking.lines))


def _model_lines(results: Sequence["ModelResult"]) -> list[str]:
    def spread(value: float | None, interval: tuple[float, float] | None, sign: str) -> str:
        bounds = f" [{interval[0]:{sign}.3f}, {interval[1]:{sign}.3f}]" if interval else " [too few]"
        return "baseline" if value is None else f"{value:{sign}.3f}{bounds}"

    table = [["task", "model", "rows", "score [95%]", "difference [95%]", "tokens", "truncated"]]
    for result in results:
        score = spread(result.score, result.interval, "")
        difference = spread(result.difference, result.difference_interval, "+")
        lengths = [f"{result.tokens:.0f}", f"{result.truncated_share:.0%}"]
        table.append([result.task, result.file, str(result.rows), score, difference, *lengths])
    lines = aligned(table)
    if left_out := max(result.rows_left_out for result in results):
        lines.append(f"Rows left out, because not every model has a score for them: {left_out}")
    return lines


def _with_sweeps_opened(paths: Sequence[Path]) -> list[Path]:
    """A sweep's folder stands for its runs. Its verdict cache, which a pattern may match, for nothing."""
    opened = []
    for path in paths:
        if not path.exists():
            raise InputError(f"There is no file or folder {path}.")
        if path.is_dir() and not documents.is_run(path):
            opened += sorted(filter(documents.is_run, path.iterdir())) or [path]
        elif not path.name.startswith(CACHE):
            opened.append(path)
    return opened or list(paths)


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel="Evaluate")(compare)
