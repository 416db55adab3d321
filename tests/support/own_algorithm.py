"""Algorithms that are none of the presets. The learner's process imports them too."""

import threading

import numpy as np

from judgeloop_trainer.algorithm.base import Algorithm, Needs


class ImitateTheBest(Algorithm):
    """Learns each group's best sample by its likelihood, with later tokens counting for less."""

    needs = Needs(token_values=["discount"])

    def advantages(self, groups):
        best = [max(group.in_order(), key=lambda sample: sample.reward) for group in groups]
        return [
            [1.0 if sample is winner else None for sample in group.in_order()]
            for group, winner in zip(groups, best, strict=True)
        ]

    def token_values(self, group, sample):
        return {"discount": np.float32(0.9) ** np.arange(len(sample.tokens), dtype=np.float32)}

    def loss(self, inputs):
        discount = inputs.token_values["discount"]
        return -discount * inputs.logprobs, {"discount": discount}


class Hangs(ImitateTheBest):
    """Its loss never returns."""

    def loss(self, inputs):
        threading.Event().wait()
