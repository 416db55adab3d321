"""The demo's two runs: a short supervised warm start, and then RL from its result."""

from collections.abc import Sequence
from pathlib import Path

from judgeloop.run.display import say
from judgeloop.run.local import run_locally
from judgeloop_common.recipe import Recipe, load_recipe
from judgeloop_store.run import documents, layout

_FOLDER = Path(__file__).parents[1] / "demo"
_WARM_START, _SECOND_STAGE = _FOLDER / "warm-start.yaml", _FOLDER / "after-warm-start.yaml"
_ONE_STAGE = _FOLDER / "recipe.yaml"


def run_demo(overrides: Sequence[str]) -> Recipe:
    """Run both stages, and return the second's recipe. The warm start takes only the `model` overrides."""
    overrides = ["run_dir=runs/demo", *overrides]
    recipe = load_recipe(Recipe, _SECOND_STAGE, overrides)
    first = recipe.run_dir.with_name(f"{recipe.run_dir.name}-warm-start")
    begun = documents.read_recipe(recipe.run_dir)
    if begun and not first.exists():  # as `docker compose up`, or an earlier release, leaves the folder
        return run_locally(_ONE_STAGE, overrides)
    if not any((first / result).is_dir() for result in layout.RESULTS):
        say("Stage 1 of 2: a supervised warm start, which teaches the model to name the customer's problem.")
        of_model = [each for each in overrides if each.startswith(("model.", "model="))]
        run_locally(_WARM_START, [*of_model, f"run_dir={first}"])
    say("\nStage 2 of 2: reinforcement learning, in which a judge pays for an apology and a refund.")
    return run_locally(_SECOND_STAGE, [*overrides, f"model.name={first}", "model.adapter=null"])
