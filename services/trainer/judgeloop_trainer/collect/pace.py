"""Tells how long the learner can do without a group's verdicts. The judge uses that time to spend less."""

from collections import deque

from judgeloop_common.recipe import Recipe
from judgeloop_common.service.ledger import Ledger
from judgeloop_trainer.algorithm.base import Algorithm

_RECENT_STEPS = 5


class LearnerPace:
    """Foresees when the learner reaches a group, if it never waits and is as quick as it has lately been."""

    def __init__(self, recipe: Recipe, algorithm: Algorithm, ledger: Ledger) -> None:
        self._ledger = ledger
        self._groups_per_step = recipe.train.prompts_per_step
        self._waits_for_whole_step = algorithm.needs.whole_step or algorithm.updates_per_step > 1
        # A filtered group's replacement needs time too. A deterministic run judges one group after another.
        self._share = 0 if recipe.train.deterministic else 0.5 if recipe.algorithm.dynamic_sampling else 1
        self._step = 0
        self._began_at_compute = 0.0
        self._step_seconds: deque[float] = deque(maxlen=_RECENT_STEPS)

    def begin(self, step: int) -> None:
        """Note that the learner turns to this step, having ended the one before it."""
        compute, _ = self._ledger.totals()
        if compute > self._began_at_compute:  # a step that was replayed is not timed
            self._step_seconds.append(compute - self._began_at_compute)
        self._step, self._began_at_compute = step, compute

    def slack_seconds(self, step: int, slot: int) -> float:
        """Return how long the learner has other work, before it needs the group in this slot of this step."""
        if not self._step:
            return 0
        computed = self._ledger.totals()[0] - self._began_at_compute
        # Until a step has ended, all that is known is that one takes as long as this one has so far.
        step_seconds = min(self._step_seconds, default=computed)
        place = 0 if self._waits_for_whole_step else slot / self._groups_per_step
        if step <= self._step:
            return self._share * max(place * step_seconds - computed, 0)
        rest_of_this_step = max(step_seconds - computed, 0)
        return self._share * (rest_of_this_step + (step - self._step - 1 + place) * step_seconds)
