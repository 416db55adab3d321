"""`judgeloop serve judge`."""

from typing import Annotated

import typer

from judgeloop.arguments import Announce, EnvFiles, RecipeAndOverrides, split_recipe
from judgeloop.lifetime import run_service
from judgeloop_common.announcement import announcement_file
from judgeloop_common.recipe import JudgeRecipe, load_recipe

Tasks = Annotated[
    list[str] | None, typer.Option("--task", metavar="NAME", help="Serve only this task. May be repeated.")
]


def judge(
    arguments: RecipeAndOverrides = None,
    task: Tasks = None,
    env_file: EnvFiles = None,
    announce: Announce = None,
) -> None:
    """Score responses over HTTP and gRPC. Without a recipe, the environment names the model."""
    recipe = load_recipe(JudgeRecipe, *split_recipe(arguments))
    from judgeloop_judge.catalog import narrowed
    from judgeloop_judge.service import serve

    config = narrowed(recipe.judge, task) if task else recipe.judge
    run_service("judge", serve(config, announce or announcement_file(recipe.discovery, "judge")))
