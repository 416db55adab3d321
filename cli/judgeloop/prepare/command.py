"""The command line of `judgeloop prepare`."""

from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from judgeloop.arguments import refuse_url
from judgeloop_common.errors import InputError, require_extra

_TASK_HELP = "abforge_task1 or abforge_task2, either with _sft for its supervised split, or `answers`."
_FILES_HELP = "ABForge's table or its raw rows, or for `answers` the .scores.jsonl files of `eval`."


class TaskName(StrEnum):
    TASK1 = "abforge_task1"
    TASK2 = "abforge_task2"
    TASK1_SFT = "abforge_task1_sft"
    TASK2_SFT = "abforge_task2_sft"
    ANSWERS = "answers"


def prepare(
    task: Annotated[TaskName, typer.Argument(metavar="TASK", help=_TASK_HELP)],
    files: Annotated[list[str], typer.Argument(metavar="RAW...", help=_FILES_HELP)],
    out: Annotated[
        Path,
        typer.Option(
            help="A folder for the training and validation files, or one .parquet file with no split.",
            callback=refuse_url,
        ),
    ],
    val_rows: Annotated[
        int | None,
        typer.Option(min=0, help="How many rows are held out for validation: 100, or of `answers` none."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Decides the order, and which rows are held out.")] = 42,
    min_score: Annotated[
        float | None, typer.Option(help="Keep the `answers` with at least this score.")
    ] = None,
) -> None:
    """Turn ABForge's raw rows, or answers that scored well, into files for training."""
    require_extra("data", "pyarrow", "`prepare`")
    if (task is TaskName.ANSWERS) == (min_score is None):
        raise InputError("`prepare answers` needs --min-score, and no other task takes it.")
    if min_score is not None:
        from judgeloop.prepare.answers import prepare_answers

        print(*prepare_answers(list(map(Path, files)), out, min_score, val_rows or 0, seed).lines(), sep="\n")
        return
    from judgeloop.prepare import splits as preparing
    from judgeloop.prepare.abforge import TASKS

    row_checks = {TaskName.TASK1: _problem_with_candidates, TaskName.TASK2: _problem_with_rubric}
    row_check, held_out = row_checks.get(task, lambda _: None), 100 if val_rows is None else val_rows
    print(*preparing.prepare(TASKS[task], files, out, held_out, seed, row_check).lines(), sep="\n")


# The judge's own parsers decide, so that no row is kept that it cannot grade.


def _problem_with_candidates(extra: Mapping[str, Any]) -> str | None:
    from judgeloop.prepare.abforge import MAX_REFERENCES
    from judgeloop_common.recipe.abforge import AbforgeTask1
    from judgeloop_judge.api import parse_candidates

    try:
        references = parse_candidates(extra["candidates"], AbforgeTask1(grader="abforge_task1"))
    except InputError as problem:
        return str(problem)
    return f"It has more than {MAX_REFERENCES} references." if len(references) > MAX_REFERENCES else None


def _problem_with_rubric(extra: Mapping[str, Any]) -> str | None:
    from judgeloop_judge.api import parse_rubric

    try:
        parse_rubric(extra["rubric"])
    except InputError as problem:
        return str(problem)
    return None


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel="Prepare")(prepare)
