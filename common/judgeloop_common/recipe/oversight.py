"""The recipe's `oversight` section."""

from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from judgeloop_common.recipe.base import Section, Share

AlarmKind = Literal["divergence", "length", "repetition", "entropy", "flat"]


class OversightConfig(Section):
    second_judge: dict[str, str] = {}
    """For a task that is trained on, another of the judge's tasks, which scores a few of the same samples
    and is never trained against."""
    share: Share = 0.05
    """The share of the groups that the second judge sees."""
    window: PositiveInt = 5
    """Alarms compare the mean of the last so many steps with that of the first so many."""
    mute: list[AlarmKind] = []
    """Alarms that are never raised, such as `length` where longer answers are the aim."""

    @model_validator(mode="after")
    def _second_judge_is_another(self) -> Self:
        if trained := set(self.second_judge) & set(self.second_judge.values()):
            raise ValueError(f"`{min(trained)}` cannot be both trained on and a `second_judge`.")
        return self
