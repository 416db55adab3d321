"""Watches committed steps for a reward that is being gamed, with a second judge and with alarms."""

from dataclasses import dataclass

from judgeloop_store.records import Group
from judgeloop_trainer.collect.scoring import Scoring
from judgeloop_trainer.monitor.alarms import Alarms
from judgeloop_trainer.monitor.second_judge import SecondJudge


@dataclass(frozen=True)
class Oversight:
    """Nothing here can delay a step or end the run. The coordinator acts on the alarms, if it is to."""

    alarms: Alarms
    second_judge: SecondJudge
    scoring: Scoring

    def add_step(self, number: int, groups: list[Group], *, is_new: bool) -> None:
        """Look at a committed step. One that was only replayed has been looked at by an earlier start."""
        groups = [group for group in groups if group.samples]  # the algorithm may have skipped some
        self.alarms.add(number, groups)
        if not is_new:
            return
        self.alarms.check()
        for group in groups:
            task = self.scoring.judge_task(group)
            self.second_judge.ask(number, group, task.name if task else group.task)

    async def finish(self) -> None:
        """Wait a little for the last second opinions, and check the alarms with them."""
        await self.second_judge.finish()
        self.alarms.check()

    def close(self) -> None:
        self.second_judge.close()
