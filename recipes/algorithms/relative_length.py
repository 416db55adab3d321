"""Scales each reward by its answer's length relative to its group, so that length must earn its place.

It suits rewards that are never negative. Use it with: algorithm: {file: relative_length.py}
"""

from statistics import fmean

STRENGTH = 0.2
"""An answer of its group's mean length keeps 1 / (1 + STRENGTH) of its reward, and a longer one less."""


def scales(samples):
    mean_length = fmean(len(sample.tokens) for sample in samples)
    return [1 / (1 + STRENGTH * len(sample.tokens) / mean_length) for sample in samples]


def advantages(samples):
    rewards = [sample.reward * scale for sample, scale in zip(samples, scales(samples), strict=True)]
    return [reward - fmean(rewards) for reward in rewards]


def metrics(samples):
    return {"scale_spread": max(scales(samples)) - min(scales(samples))}
