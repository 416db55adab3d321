"""`judgeloop serve judge`."""

from judgeloop.arguments import Announce, EnvFiles, RecipeAndOverrides, split_recipe
from judgeloop.lifetime import run_service
from judgeloop_common.recipe import JudgeRecipe, load_recipe


def judge(arguments: RecipeAndOverrides = None, env_file: EnvFiles = None, announce: Announce = None) -> None:
    """Score responses over HTTP and gRPC."""
    recipe = load_recipe(JudgeRecipe, *split_recipe(arguments))
    from judgeloop_judge.service import serve

    run_service(serve(recipe.judge, announce))
