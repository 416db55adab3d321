"""`judgeloop launch hf-jobs`."""

from typing import Annotated

import typer

from judgeloop.arguments import EnvFiles, Overrides, RecipeFile
from judgeloop_common.recipe import Recipe, load_recipe

DryRun = Annotated[bool, typer.Option("--dry-run", help="Check, and print the job instead of submitting it.")]


def hf_jobs(
    recipe: RecipeFile, overrides: Overrides = None, dry_run: DryRun = False, env_file: EnvFiles = None
) -> None:
    """Train on Hugging Face Jobs, with the run mirrored to the Hub. The same command again resumes."""
    from judgeloop.launch.hf_jobs.launcher import launch

    launch(load_recipe(Recipe, recipe, overrides or []), dry_run=dry_run)


def register(app: typer.Typer) -> None:
    app.command("hf-jobs")(hf_jobs)
