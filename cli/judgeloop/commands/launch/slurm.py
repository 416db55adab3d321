"""`judgeloop launch slurm`."""

from typing import Annotated

import typer

from judgeloop.arguments import EnvFiles, Overrides, RecipeFile
from judgeloop_common.recipe import Recipe, load_recipe

DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Check, and print the scripts instead of submitting.")
]


def slurm(
    recipe: RecipeFile, overrides: Overrides = None, dry_run: DryRun = False, env_file: EnvFiles = None
) -> None:
    """Submit the services as Slurm jobs. The same command again resumes."""
    from judgeloop.launch.slurm.launcher import launch

    launch(recipe, load_recipe(Recipe, recipe, overrides or []), dry_run=dry_run)


def register(app: typer.Typer) -> None:
    app.command()(slurm)
