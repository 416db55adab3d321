"""`judgeloop run` and `judgeloop demo`."""

import os
from pathlib import Path

import typer

from judgeloop.arguments import EnvFiles, Overrides, RecipeFile
from judgeloop.run.display import reward, say

DEMO_RECIPE = Path(__file__).parents[1] / "demo" / "recipe.yaml"
_EXAMPLES = 4


def run(recipe: RecipeFile, overrides: Overrides = None, env_file: EnvFiles = None) -> None:
    """Train on this machine. Running the same command again resumes."""
    from judgeloop.run.local import run_locally

    run_locally(recipe, overrides or [])


def demo(overrides: Overrides = None, env_file: EnvFiles = None) -> None:
    """Teach a small model to answer complaints, on a CPU and without keys."""
    from judgeloop.run.demo_stages import run_demo

    os.environ.pop("REWARD_URL", None)  # a judge that was started for something else lacks the demo's task
    _show_answers(run_demo(overrides or []).run_dir)


def _show_answers(run_dir: Path) -> None:
    """Print a response to each of the first validation rows before and after training, whatever it scored."""
    from judgeloop_store.run.reader import RunReader
    from judgeloop_store.run.rollout_log import RolloutLog

    trained = RunReader(run_dir)
    steps = [step for step in trained.logged_steps("val") if step >= trained.fork_step]
    if len(steps) < 2:
        return
    before, after = (RolloutLog.read(trained.log_path("val", step)) for step in (steps[0], steps[-1]))
    for row in sorted(after.groups)[:_EXAMPLES] if after.committed else ():
        group = after.groups[row]
        say(f"\n{group.extra.get('complaint', group.prompt)}")
        for label, log in (("before", before), ("after", after)):
            sample = log.groups[row].samples[0]
            cut = "..." if sample.truncated else ""
            say(f"  {label:<6} {reward(sample.reward)}  {' '.join(sample.text.split())}{cut}")


def register(app: typer.Typer) -> None:
    for command in (demo, run):
        app.command(rich_help_panel="Train")(command)
