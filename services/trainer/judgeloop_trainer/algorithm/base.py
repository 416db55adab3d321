"""The seam between an algorithm and the rest of the trainer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from judgeloop_store.tokens import TokenValues

if TYPE_CHECKING:
    from torch import Tensor

    from judgeloop_store.records import Group, Sample


@dataclass(frozen=True)
class LossInputs:
    """What a loss is computed from, for the samples of one packed row.

    Every tensor but `lengths` has the shape [tokens], with an entry for each sampled token and no padding.
    """

    logprobs: "Tensor"
    """The learner's logprobs, with gradients."""
    old_logprobs: "Tensor"
    """The learner's logprobs before this step's first update. Unless needed, they equal `logprobs`."""
    sampler_logprobs: "Tensor"
    """The logprobs that the engine sampled with. For a row's own answer they equal `old_logprobs`."""
    advantages: "Tensor"
    """Each token has the advantage of its sample."""
    entropies: "Tensor"
    lengths: "Tensor"
    """The number of tokens in each sample, in order, with the shape [samples]."""
    reference_logprobs: "Tensor | None" = None
    """The logprobs under the weights that the run began with, if they are needed."""
    teacher_logprobs: "Tensor | None" = None
    """The logprobs under the teacher, if there is one."""
    token_values: "Mapping[str, Tensor]" = field(default_factory=dict)
    """The algorithm's own values for each token, by name."""

    def mean_over_sample(self, values: "Tensor") -> "Tensor":
        """Replace each token's value by the mean over its sample. Both tensors have the shape [tokens]."""
        samples = self.lengths.new_tensor(range(len(self.lengths)))
        sample_of_token = samples.repeat_interleave(self.lengths, output_size=len(values))
        sums = values.new_zeros(len(self.lengths)).index_add(0, sample_of_token, values)
        return (sums / self.lengths)[sample_of_token]


@dataclass(frozen=True)
class Needs:
    """What an algorithm needs of the trainer. Each of these costs time, so none is given unasked."""

    whole_step: bool = False
    """`advantages` is given all of a step's groups at once, so the learner waits for the last of them."""
    old_logprobs: bool = False
    """With several updates in a step, a forward pass fixes `old_logprobs` before the first."""
    reference_logprobs: bool = False
    """A forward pass under the run's first weights gives `reference_logprobs`."""
    entropy_gradient: bool = False
    """`entropies` has gradients."""
    zero_advantage_samples: bool = False
    """Samples whose advantage is 0 are computed too. Otherwise they only count in the denominator."""
    teacher: str | None = None
    """The learner holds this model too, and a forward pass under it gives `teacher_logprobs`."""
    row_history: bool = False
    """Each row's rewards are kept in the metrics, and `skips` is asked before a row is sampled."""
    token_values: Sequence[str] = ()
    """The names of the values that `Algorithm.token_values` returns."""


class Algorithm(ABC):
    """Gives each sample an advantage, and each token a loss.

    One object serves two processes. The coordinator calls all methods but `loss`, and has no torch. Each
    rank of the learner gets a pickled copy, and calls `loss`. An update minimises the sum over its tokens of
    `loss` times `token_weight`, divided by `denominator`.
    """

    updates_per_step: int = 1
    """A step's groups are split over this many optimizer updates."""

    @property
    def needs(self) -> Needs:
        return Needs()

    def skips(self, history: Sequence[Sequence[float]]) -> bool:
        """Tell whether to pass over a row, given its rewards each time that a finished step drew it."""
        return False

    def keeps(self, group: "Group") -> bool:
        """Tell whether to train on a scored group. If not, the next row takes its place in the step."""
        return True

    @abstractmethod
    def advantages(self, groups: Sequence["Group"]) -> list[list[float | None]]:
        """Return an advantage for each sample of each group, in order. None keeps one out of the loss."""

    def step_metrics(self, groups: Sequence["Group"]) -> dict[str, float | None]:
        """Return further keys for the step's line of metrics, given the groups that it trained on."""
        return {}

    def token_values(self, group: "Group", sample: "Sample") -> Mapping[str, TokenValues]:
        """Return further values for each of the sample's tokens, which reach `loss` under the same names."""
        return {}

    def token_weight(self, length: int) -> float:
        """Return what each token's loss is multiplied by, in a sample of this length."""
        return 1.0

    def denominator(self, lengths: Sequence[int]) -> float:
        """Return what an update's sum is divided by, given the lengths of its samples with an advantage."""
        return sum(lengths)

    @abstractmethod
    def loss(self, inputs: LossInputs) -> "tuple[Tensor, dict[str, Tensor]]":
        """Return each token's loss, and any measures whose means go into the metrics. All are [tokens]."""
