"""`judgeloop eval`."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from judgeloop.arguments import EnvFiles, RecipeFile, named_values, split_paths
from judgeloop.run.display import say
from judgeloop_common.errors import InputError, UnavailableError, require_extra
from judgeloop_common.recipe import JudgeRecipe, load_recipe

if TYPE_CHECKING:
    from judgeloop.evaluate.evaluation import Evaluation
    from judgeloop.evaluate.head_to_head import HeadToHead


def evaluate(
    recipe_file: RecipeFile,
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="ANSWERS... [KEY=VALUE]...",
            help="Files of answers, from `infer` or from elsewhere, and changes to the recipe.",
        ),
    ],
    against: Annotated[
        Path | None, typer.Option(metavar="BASELINE", help="Give the win rate over this file's answers.")
    ] = None,
    column: Annotated[
        list[str] | None, typer.Option(metavar="NAME=COLUMN", help="The file's own name: response=reply")
    ] = None,
    episodes: Annotated[
        bool, typer.Option("--episodes", help="Judge all turns of a conversation, and not its last alone.")
    ] = False,
    env_file: EnvFiles = None,
) -> None:
    """Judge the answers in NAME.jsonl into NAME.scores.jsonl. Running the same command again resumes."""
    paths, overrides = split_paths(arguments)
    if not paths:
        raise InputError("Name the files of answers: judgeloop eval RECIPE ANSWERS.")
    recipe = load_recipe(JudgeRecipe, recipe_file, overrides)
    require_extra("data", "numpy", "`eval`")
    from judgeloop.evaluate.evaluation import SCORES_SUFFIX, Evaluation
    from judgeloop.evaluate.head_to_head import HeadToHead, with_pairwise_judge
    from judgeloop.evaluate.imported import Importer

    # When `eval RECIPE *.jsonl` is run again, the pattern matches its own results too.
    answers = [path for path in paths if not path.endswith(SCORES_SUFFIX)] or paths
    importer = Importer(recipe.data, named_values("--column", column), episodes=episodes)
    evaluations = [Evaluation(path) for path in dict.fromkeys(map(importer.as_outputs, map(Path, answers)))]
    if against is None:
        return _judge_all(recipe, evaluations)
    baseline = Evaluation(importer.as_outputs(against))
    others = [each for each in evaluations if not each.outputs.samefile(baseline.outputs)]
    if not others:
        raise InputError(f"Name other answers to set against {against}.")
    return _judge_all(with_pairwise_judge(recipe), [HeadToHead(each, baseline) for each in others])


def _judge_all(recipe: JudgeRecipe, jobs: Sequence["Evaluation | HeadToHead"]) -> None:
    from judgeloop.judges import open_judge

    async def count_failures() -> int:
        failures = 0
        async with open_judge(recipe) as judge:
            scorer = await judge.scorer(recipe.train.outage_seconds)
            for job in jobs:
                tally = await job.judge(scorer, at_once=2 * recipe.judge.max_concurrency)
                say(f"{job.scores}: " + "\n".join(job.describe(tally)))
                failures += tally.statuses["failed"] - job.failed_episodes
        return failures

    problems = []
    if failures := asyncio.run(count_failures()):
        problems.append(
            f"The judge gave no verdict on {failures:,} of the answers, and they are in no mean. "
            "Each line's `reason` says why. The same command asks for them again."
        )
    if episodes := sum(job.failed_episodes for job in jobs):
        problems.append(
            f"{episodes:,} of the episodes could not be played, and they are in no mean. "
            "To include them, run `infer` again, and move the scores file away."
        )
    if problems:
        raise UnavailableError(" ".join(problems))


def register(app: typer.Typer) -> None:
    app.command("eval", rich_help_panel="Evaluate")(evaluate)
