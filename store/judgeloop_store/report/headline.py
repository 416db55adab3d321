"""Chooses the figure that leads a run's page."""

from judgeloop_store.run import totals
from judgeloop_store.run.reader import RunReader


def headline_key(run: RunReader) -> str:
    """Return the key of the metric that says how the run goes: the reward, or what stands for it."""
    lines = run.steps or run.validations
    return totals.headline_key(lines[0]) if lines else "reward_mean"
