"""The numbers that `compare` prints."""

from collections.abc import Sequence

import numpy as np

_RESAMPLES = 10_000
FEWEST_ROWS = 10
"""With fewer rows, an interval would be far too narrow."""
_EMA_SPAN = 5
_SLOPE_STEPS = 10


def bootstrap_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Return the mean's 95% percentile interval. Given each row's difference, it is the paired interval."""
    if len(values) < FEWEST_ROWS:
        return None
    population, generator = np.asarray(values), np.random.default_rng(0)
    means = [generator.choice(population, len(population)).mean() for _ in range(_RESAMPLES)]
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)


def ema(rewards: Sequence[float]) -> float:
    """Return the exponential moving average at the last step, begun at the first step's reward."""
    average = rewards[0]
    for reward in rewards[1:]:
        average += (reward - average) * 2 / (_EMA_SPAN + 1)
    return average


def final_slope(rewards: Sequence[float]) -> float:
    """Return the least-squares gain in reward per step, over the last ten steps."""
    last = rewards[-_SLOPE_STEPS:]
    return float(np.polyfit(np.arange(len(last)), last, 1)[0]) if len(last) > 1 else 0.0
