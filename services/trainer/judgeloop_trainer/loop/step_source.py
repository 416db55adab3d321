"""Where a training step's groups come from.

A `StepSource` answers "give me step k's groups". `SampledSteps` collects them from the policy and the judge,
and replays the steps that the log holds already. `supervised.py` and `rebuild.py` have the other sources.
"""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Protocol, Self

from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.train import TrainConfig
from judgeloop_store.records import Group
from judgeloop_store.run.folder import RunFolder
from judgeloop_store.run.origin import DataPosition
from judgeloop_store.run.rollout_log import RolloutLog
from judgeloop_trainer.algorithm import schedule
from judgeloop_trainer.algorithm.base import Algorithm
from judgeloop_trainer.collect.collector import Collector
from judgeloop_trainer.collect.generation import SamplingParams
from judgeloop_trainer.collect.groups import GroupFactory
from judgeloop_trainer.collect.pace import LearnerPace
from judgeloop_trainer.collect.stage_timer import StageTimer
from judgeloop_trainer.loop.controls import Controls
from judgeloop_trainer.monitor.rejections import is_mostly_rejected

if TYPE_CHECKING:
    from judgeloop_store.data import Dataset, Row


class Step:
    """One training step's groups, which arrive in any order. Each fills a slot that was announced first."""

    def __init__(self, number: int, log: RolloutLog, *, is_sampled: bool = True) -> None:
        self.number = number
        self.log = log
        self.is_sampled = is_sampled
        """Whether the learner may have to wait for its groups. Supervised rows are all there at once."""
        self._timers: dict[int, StageTimer | None] = {}
        """The slots that the learner has not yet taken, each with the timer of its samples if it has one."""
        self._arrivals: asyncio.Queue[tuple[int, Group | None]] = asyncio.Queue()
        self._last_taken: StageTimer | None = None
        self._is_waiting = False

    @classmethod
    def replayed(cls, number: int, log: RolloutLog) -> Self:
        """Make a committed step again from its log, with its groups in the order of their training."""
        assert log.committed
        step = cls(number, log)
        for entry in log.committed["groups"]:
            group = log.groups[entry["group"]]
            step.expect(group.slot)
            step.deliver(group.slot, group)
        return step

    def expect(self, slot: int, timer: StageTimer | None = None) -> None:
        self._timers[slot] = timer

    def deliver(self, slot: int, group: Group | None) -> None:
        """Fill a slot with its scored group, or with None if that was filtered and the rows ran out."""
        self._arrivals.put_nowait((slot, group))

    @property
    def has_more(self) -> bool:
        return bool(self._timers)

    async def next_group(self) -> Group | None:
        """Wait for the next slot to be filled."""
        self._is_waiting = True
        slot, group = await self._arrivals.get()
        self._is_waiting = False
        self._last_taken = self._timers.pop(slot)
        return group

    def awaited_stages(self) -> dict[str, float]:
        """Return the seconds by stage of the group that the learner last waited for, or still waits for.

        It is empty for a group that came whole from the log.
        """
        timer = next(iter(self._timers.values())) if self._is_waiting else self._last_taken
        return timer.stage_seconds() if timer else {}


class StepSource(Protocol):
    """Supplies the training loop with its steps."""

    @property
    def rows_drawn(self) -> int:
        """How far into the data the source has got, which a checkpoint records."""

    @property
    def rows_left_out(self) -> dict[str, int]:
        """How many rows were not drawn, by the reason, for the run's summary."""

    def version_made(self, version: int) -> None:
        """Learn that this policy version has been published, and begin the steps that it allows."""

    def take(self, number: int) -> Step | None:
        """Return the step, which may still be filling, or None if the run has no more steps or rows."""


class RowStream:
    """The epochs' rows end to end, less each epoch's remainder. Its whole state is `drawn`.

    A fork begins with any rows that its parent's steps had passed over, which `first` lists.
    """

    def __init__(self, data: "Dataset", config: TrainConfig, drawn: int, first: DataPosition) -> None:
        self.drawn = drawn
        self._first = first
        self._data = data
        self._seed = config.seed
        self._per_epoch = schedule.steps_per_epoch(data.epoch_length, config) * config.prompts_per_step
        self._limit = None if config.steps else (config.epochs or 1) * self._per_epoch
        self._epoch = -1
        self._order: Sequence[int] = ()

    @property
    def left_out(self) -> dict[str, int]:
        """The rows that did not fill a step at the end of a finished epoch, and those that are too long."""
        finished_epochs = self.drawn // self._per_epoch
        remainder = finished_epochs * (self._data.epoch_length - self._per_epoch)
        return {"remainder": remainder, "overlong": self._data.overlong}

    def draw(self) -> "tuple[int, int, Row] | None":
        """Return how many rows were drawn before, the epoch, and the next row. None ends the data."""
        if self._limit is not None and self.drawn >= self._limit:
            return None
        epoch, place = divmod(self._first.place(self.drawn), self._per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._data.order(self._seed, epoch)
        self.drawn += 1
        return self.drawn - 1, epoch, self._data[int(self._order[place])]


class SampledSteps:
    """Assigns rows to steps in data order, and starts a step's groups once their policy is recent enough.

    This admission is what bounds staleness, so no sample has to be dropped for being slow.
    """

    def __init__(
        self,
        recipe: Recipe,
        algorithm: Algorithm,
        steps: range,
        rows: RowStream,
        groups: GroupFactory,
        collector: Collector,
        folder: RunFolder,
        controls: Controls,
        pace: LearnerPace,
    ) -> None:
        self._recipe = recipe
        self._algorithm = algorithm
        self._pace = pace
        self._to_admit = steps
        self._rows = rows
        self._groups = groups
        self._collector = collector
        self._folder = folder
        self._controls = controls
        self._admitted: dict[int, Step] = {}
        self._history: defaultdict[int, list[list[float]]] = defaultdict(list)
        """Each row's rewards in the first `_steps_in_history` steps, if the algorithm needs them."""
        self._steps_in_history = 0

    @property
    def rows_drawn(self) -> int:
        return self._rows.drawn

    @property
    def rows_left_out(self) -> dict[str, int]:
        return self._rows.left_out

    def version_made(self, version: int) -> None:
        """Step k makes version k, so it may sample from version k - 1 - max_staleness on."""
        last_allowed = version + 1 + self._recipe.train.max_staleness
        while self._to_admit and self._to_admit[0] <= last_allowed:
            number, self._to_admit = self._to_admit[0], self._to_admit[1:]
            log = self._folder.open_step_log(number)
            step = Step.replayed(number, log) if log.committed else self._begin(number, log, version)
            self._admitted[number] = step

    def take(self, number: int) -> Step | None:
        self._pace.begin(number)
        step = self._admitted.pop(number, None)
        return step if step and step.log.groups else None

    def _begin(self, number: int, log: RolloutLog, version: int) -> Step:
        """Start collecting each slot: its logged group if a crash left one, and else the next row."""
        step = Step(number, log)
        params = SamplingParams.for_training(self._recipe, version)
        logged = {group.slot: group for group in log.groups.values()}  # a replacement overwrites the filtered
        for slot in range(self._recipe.train.prompts_per_step):
            if group := logged.get(slot) or self._draw_group(log, slot):
                timer = self._collector.new_timer(partial(self._pace.slack_seconds, number, slot))
                step.expect(slot, timer)
                self._controls.spawn(self._fill_slot(step, group, params, timer))
        return step

    async def _fill_slot(self, step: Step, first: Group, params: SamplingParams, timer: StageTimer) -> None:
        """Collect groups for one slot until the algorithm keeps one."""
        group: Group | None = first
        async with self._collector.one_at_a_time:
            while group:
                if not self._is_skipped(group):
                    await self._collector.complete(group, step.log, params, timer)
                    if not self._is_filtered(group):
                        break
                self._refuse_endless_filtering(step)
                group = self._draw_group(step.log, first.slot)
        step.deliver(first.slot, group)

    def _draw_group(self, log: RolloutLog, slot: int) -> Group | None:
        if (drawn := self._rows.draw()) is None:
            return None
        number, epoch, row = drawn
        return log.add_group(self._groups.new_group(row, id=number, slot=slot, epoch=epoch))

    def _is_skipped(self, group: Group) -> bool:
        """A skipped row stays in the log as a group without samples, so that it counts as drawn."""
        if group.samples or not self._algorithm.needs.row_history:
            return False
        for metrics in self._folder.steps[self._steps_in_history :]:
            for row, rewards in metrics.get("row_rewards", ()):
                self._history[row].append(rewards)
        self._steps_in_history = len(self._folder.steps)
        return self._algorithm.skips(self._history[group.row])

    def _is_filtered(self, group: Group) -> bool:
        """A group that the judge failed on or mostly rejected stays, so that a resume can mend it."""
        if self._algorithm.keeps(group) or is_mostly_rejected([group], self._recipe.train):
            return False
        return not any(sample.verdict and sample.verdict.status == "failed" for sample in group.in_order())

    def _refuse_endless_filtering(self, step: Step) -> None:
        rows = len(step.log.groups)
        if rows >= self._recipe.algorithm.max_sampling_batches * self._recipe.train.prompts_per_step:
            cause = "nearly every group's rewards are all equal"
            if file := self._recipe.algorithm.file:
                cause += f", or {file.name} skips or drops it"
            raise InputError(
                f"Dynamic sampling drew {rows} rows without filling step {step.number}: {cause}. "
                "Look at the task, or raise algorithm.max_sampling_batches."
            )
