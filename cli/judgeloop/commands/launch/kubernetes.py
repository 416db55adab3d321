"""`judgeloop launch kubernetes`."""

import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from judgeloop.arguments import EnvFiles, Overrides, RecipeFile
from judgeloop_common.errors import JudgeloopError
from judgeloop_common.recipe import Recipe, load_recipe


def kubernetes(
    recipe: RecipeFile,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the objects, and create none.")] = False,
    check: Annotated[bool, typer.Option(help="First run `judgeloop check` on this machine.")] = True,
    env_file: EnvFiles = None,
) -> None:
    """Train in the cluster of kubectl's current context. Running the same command again resumes."""
    from judgeloop.launch.kubernetes import describe, prepare, submit
    from judgeloop.launch.kubernetes.kubectl import Kubectl

    loaded = load_recipe(Recipe, recipe, overrides or [])
    run = prepare(loaded)
    if check:
        _check_here(loaded)
    if dry_run:
        print(describe(run), end="")
        return
    kubectl = Kubectl(loaded.kubernetes.namespace)
    submit(run, kubectl)
    print(f"Launched {run.name}.")
    for each in run.workloads:
        pods = f"{each.pods} x image judgeloop-{each.image}"
        print(f"  {each.service}{each.suffix}: {pods}, GPUs: {each.need.gpus}")
    claim = run.claim["spec"]
    print(f"  volume: {claim['resources']['requests']['storage']}, {claim['accessModes'][0]}")
    print(f"Follow it: {kubectl} logs --follow --pod-running-timeout=1h job/{run.name}-trainer")
    print(f"Stop it:   {kubectl} delete --cascade=foreground job {run.name}-trainer")


def _check_here(recipe: Recipe) -> None:
    from judgeloop.preflight import check_recipe

    # The pods get a token and a run folder of their own.
    listeners = {name: getattr(recipe, name) for name in ("judge", "rollout", "trainer")}
    closed = {name: each.model_copy(update={"host": "127.0.0.1"}) for name, each in listeners.items()}
    try:
        with tempfile.TemporaryDirectory() as empty:
            report = check_recipe(
                recipe.model_copy(update={"run_dir": Path(empty), **closed}), runs_here=False
            )
    except JudgeloopError as error:
        raise type(error)(f"{error}\nIf only the cluster can reach that, launch with --no-check.") from None
    print(*report.lines(), sep="\n", file=sys.stderr)


def register(app: typer.Typer) -> None:
    app.command()(kubernetes)
