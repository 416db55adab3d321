"""`judgeloop audit`."""

import json
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from judgeloop.arguments import EnvFiles, RecipeFile
from judgeloop_common.errors import InputError, JudgeloopError, require_extra
from judgeloop_common.recipe import JudgeRecipe, load_recipe

if TYPE_CHECKING:
    from judgeloop.audit.asking import Inquiry


def audit(
    recipe_file: RecipeFile,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ANSWERS] [KEY=VALUE]...",
            help="A labelled file, a file from `infer` or a run's folder; and changes to the recipe.",
        ),
    ] = None,
    rows: Annotated[int, typer.Option(min=1, max=20_000, help="The most prompts for each task.")] = 100,
    task: Annotated[str | None, typer.Option(help="The judge's task for all the rows.")] = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="TASK|RECIPE|none", help="A judge to compare. By default TASK@second, if any."),
    ] = None,
    column: Annotated[
        list[str] | None, typer.Option(metavar="NAME=COLUMN", help="The file's own name: response=reply")
    ] = None,
    limit: Annotated[
        list[str] | None, typer.Option(metavar="CHECK=VALUE", help="A threshold: agreement=0.8, padded=off")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on a check that is unsure, too.")] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Score each answer once, and try no probe.")] = False,
    out: Annotated[
        Path | None, typer.Option(help="Write the figures and every verdict to this JSON file.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it would cost.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="On a terminal, spend without asking.")] = False,
    env_file: EnvFiles = None,
) -> None:
    """Measure how far the judge can be trusted, or re-score a run. Exits with 1 if a check fails."""
    answers, overrides = _split(arguments or [])
    recipe = load_recipe(JudgeRecipe, recipe_file, overrides)
    for module in ("numpy", "pyarrow"):
        require_extra("audit", module, "`audit`")
    from judgeloop.audit import session
    from judgeloop.audit.asking import Inquiry
    from judgeloop.audit.findings import parse_limits
    from judgeloop.audit.report import describe
    from judgeloop.audit.result import VERSION, Result
    from judgeloop.audit.sources import read_groups
    from judgeloop.audit.subjects import Bench, draw_subjects
    from judgeloop_trainer.research.staging import staging

    asked_for = _settings("--limit", limit)
    limits = parse_limits(asked_for)
    if quick and not answers:
        raise InputError("--quick only scores answers, so name some: judgeloop audit RECIPE ANSWERS.")
    groups = read_groups(answers, recipe.data, _settings("--column", column), rows)
    if not (subjects := draw_subjects(Bench(recipe), groups, task, rows)):
        raise InputError(f"{answers or 'data.train'} has no rows.")
    pairs = [
        (Inquiry(subject, quick=quick), Inquiry(rival, quick=quick) if rival else None)
        for subject, rival in zip(subjects, session.find_rivals(subjects, against), strict=True)
    ]
    inquiries = [inquiry for pair in pairs for inquiry in pair if inquiry]
    _announce(inquiries, ask=not (yes or dry_run))
    if dry_run:
        return
    with ExitStack() as stack:
        file = out and stack.enter_context(staging(out)) / out.name  # refused now, not after the spending
        cut_short = _ask(inquiries)
        results = [Result(*pair) for pair in pairs if pair[0].has_verdicts]
        if file:
            document = {"format": "judgeloop.audit", "version": VERSION, "complete": cut_short is None}
            file.write_text(json.dumps(document | {"tasks": [r.as_json(limits) for r in results]}) + "\n")
    for result in results:
        typer.echo("\n".join(["", *describe(result, limits)]))
    if cut_short:
        raise cut_short
    failed, unsure = (session.with_status(results, limits, status) for status in ("FAIL", "unsure"))
    failed += [f"{name} (not measured)" for name in session.unmeasured(results, limits, asked_for)]
    doubt = f" Unsure: {', '.join(unsure)}. More prompts would narrow the intervals." if unsure else ""
    if failed or (strict and unsure):
        raise JudgeloopError(f"The audit failed{': ' if failed else ''}{', '.join(failed)}.{doubt}")
    print(f"\nNo check failed.{doubt}")


def _split(arguments: list[str]) -> tuple[str | None, list[str]]:
    paths = [argument for argument in arguments if "=" not in argument or Path(argument).exists()]
    if len(paths) > 1:
        raise InputError(f"Name one source of answers, not {len(paths)}. For several files, quote a pattern.")
    return next(iter(paths), None), [argument for argument in arguments if argument not in paths]


def _settings(option: str, given: list[str] | None) -> dict[str, str]:
    parts = [text.partition("=") for text in given or ()]
    for name, _, value in parts:
        if not (name and value):
            raise InputError(f"{option} takes NAME=VALUE, not {name or value!r} alone.")
    return {name: value for name, _, value in parts}


def _announce(inquiries: Sequence["Inquiry"], *, ask: bool) -> None:
    from judgeloop.audit.forecast import forecast

    forecasts = [forecast(inquiry) for inquiry in inquiries]
    print(*(each.text for each in forecasts), sep="\n", flush=True)
    if ask and sys.stdin.isatty() and sys.stdout.isatty() and any(each.may_cost for each in forecasts):
        typer.confirm("Go on?", default=True, abort=True)


def _ask(inquiries: Sequence["Inquiry"]) -> JudgeloopError | None:
    """Returns the error that stopped it, if there are verdicts to show for the money."""
    from judgeloop.audit.session import ask_all

    try:
        ask_all(inquiries)
    except (JudgeloopError, KeyboardInterrupt) as error:
        if not any(inquiry.has_verdicts for inquiry in inquiries):
            raise
        kind = type(error) if isinstance(error, JudgeloopError) else JudgeloopError
        return kind(f"The audit was cut short, so its figures rest on fewer verdicts. {error}".strip())
    return None


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel="Prepare")(audit)
