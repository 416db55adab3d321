"""`judgeloop sweep`."""

import asyncio
import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from judgeloop.arguments import EnvFiles, RecipeFile
from judgeloop.launch import command as launchers
from judgeloop.run.display import say
from judgeloop.sweep.grid import Combination, split_overrides
from judgeloop.tables import from_here
from judgeloop_common.errors import InputError, JudgeloopError, UnavailableError
from judgeloop_common.recipe import Recipe, load_recipe
from judgeloop_common.recipe.loading import default_run_dir
from judgeloop_store.run import documents

CACHE = "verdicts.sqlite"


class Launcher(StrEnum):
    SLURM = "slurm"
    KUBERNETES = "kubernetes"
    HF_JOBS = "hf-jobs"


def sweep(
    recipe_file: RecipeFile,
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="KEY=A,B,C... [KEY=VALUE]...", help="The values to try, and changes for all."),
    ],
    launch: Annotated[
        Launcher | None, typer.Option(help="Submit all runs there. By default they run here, one by one.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the runs.")] = False,
    env_file: EnvFiles = None,
) -> None:
    """Train each combination in a folder of its own, and rank them. The same command again resumes."""
    shared, combinations = split_overrides(arguments)
    folder = _folder(
        recipe_file, load_recipe(Recipe, recipe_file, [*shared, *combinations[0].overrides]), launch
    )
    # Every recipe is read before any run starts, so that a wrong value is not found tomorrow.
    runs = {each.name: _overrides(recipe_file, shared, each, folder, launch) for each in combinations}
    recipes = {name: load_recipe(Recipe, recipe_file, overrides) for name, overrides in runs.items()}
    say(f"{len(runs)} runs in {folder}:" + "".join(f"\n  {name}" for name in runs))
    if dry_run:
        return
    failures: dict[str, JudgeloopError] = {}
    for number, (name, overrides) in enumerate(runs.items(), 1):
        say(f"\nrun {number} of {len(runs)}: {name}")
        try:
            _start(recipe_file, overrides, recipes[name], launch)
        except JudgeloopError as error:
            if isinstance(error.__context__, asyncio.CancelledError):  # a signal is for the whole sweep
                raise
            say(f"note: {name} did not {'start' if launch else 'finish'}: {error}")
            failures[name] = error
    if launch in (None, Launcher.SLURM):
        _rank(folder, [recipe for name, recipe in recipes.items() if name not in failures])
    if failures:
        kind = InputError if all(isinstance(e, InputError) for e in failures.values()) else UnavailableError
        listed = "".join(f"\n  {name}: {str(error).splitlines()[0]}" for name, error in failures.items())
        raise kind(f"{len(failures)} of {len(runs)} runs failed. The same command tries them again.{listed}")


def _folder(recipe_file: Path, recipe: Recipe, launch: Launcher | None) -> Path:
    """Return the folder of the runs' folders: `run_dir`, or beside the default one, which may hold a run."""
    if recipe.run_dir != default_run_dir(recipe_file):
        if documents.is_run(recipe.run_dir):
            raise InputError(f"{recipe.run_dir} is a run's folder. Give the sweep another run_dir.")
        return recipe.run_dir
    if launch is Launcher.SLURM:
        from judgeloop.launch.remote import run_name
        from judgeloop.launch.slurm.launcher import scratch_folder

        return scratch_folder(recipe) / "runs" / f"{run_name(recipe)}-sweep"
    return recipe.run_dir.with_name(f"{recipe.run_dir.name}-sweep")


def _overrides(
    recipe_file: Path, shared: list[str], combination: Combination, folder: Path, launch: Launcher | None
) -> list[str]:
    """Give one run its values, places of its own, and the sweep's verdict cache."""
    overrides = [*shared, *combination.overrides]
    recipe, name = load_recipe(Recipe, recipe_file, overrides), combination.name
    places = {"run_dir": folder / name, "mirror": recipe.mirror and f"{recipe.mirror}/{name}"}
    if launch and recipe.discovery:  # runs at the same time must not find each other's services
        places["discovery"] = recipe.discovery / name
    if launch in (None, Launcher.SLURM) and not recipe.judge.cache:
        places["judge.cache"] = folder / CACHE
    typed = {key: json.dumps(str(place), ensure_ascii=False) for key, place in places.items() if place}
    return [*overrides, *(f"{key}={text}" for key, text in typed.items())]


def _start(recipe_file: Path, overrides: list[str], recipe: Recipe, launch: Launcher | None) -> None:
    from judgeloop.check.checks import check_recipe
    from judgeloop.run.local import run_locally

    if _has_finished(recipe):
        check_recipe(recipe, runs_here=False)  # which refuses it if its rows or its reward have changed since
        say("It has finished already.")
    elif launch is None:
        run_locally(recipe_file, overrides)
    elif launch is Launcher.SLURM:
        launchers.slurm(recipe_file, overrides)
    elif launch is Launcher.KUBERNETES:
        launchers.kubernetes(recipe_file, overrides)
    else:
        launchers.hf_jobs(recipe_file, overrides)


def _has_finished(recipe: Recipe) -> bool:
    trained = documents.read_recipe(recipe.run_dir).get("train", {})
    is_as_long = (trained.get("steps"), trained.get("epochs")) == (recipe.train.steps, recipe.train.epochs)
    return is_as_long and documents.read_summary(recipe.run_dir).get("status") == "finished"


def _rank(folder: Path, recipes: list[Recipe]) -> None:
    """Rank the runs that have finished: by validation if they have one, and else by their last rewards."""
    from judgeloop.compare import run_tables

    finished = [recipe for recipe in recipes if _has_finished(recipe)]
    folders = [Path(from_here(recipe.run_dir)) for recipe in finished]
    by_validation = all(recipe.data.val for recipe in recipes)
    try:
        if finished and by_validation:
            say("\n".join(["", *run_tables.by_validation(folders, None).lines]))
        elif finished:
            step = min(documents.read_summary(each)["step"] for each in folders)
            say("\n".join(["", *run_tables.by_reward(folders, step).lines]))
    except InputError as refusal:
        say(f"\nnote: {refusal}")
    if len(finished) < len(recipes):
        say(f"\nTo rank them later: judgeloop compare {folder}{' --by validation' if by_validation else ''}")


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel="Train")(sweep)
