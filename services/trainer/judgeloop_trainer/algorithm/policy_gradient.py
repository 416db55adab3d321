"""Policy gradients with a group baseline: CISPO, GRPO, Dr. GRPO, DAPO and GSPO.

Supervised tuning and distillation are such gradients too, with other advantages.

A preset only fills in the recipe's `algorithm` section, whose keys are the fields of `PolicyGradient`.
To add a loss:

1. Subclass `PolicyGradient` with its `policy_loss`, and list the class in `LOSSES`.
2. Add its name to `loss` in judgeloop_common/recipe/algorithm.py.
3. Add any new key both there and to `PolicyGradient`, and run `make docs`.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from judgeloop_trainer.algorithm.advantages import OverlongPenalty, centre, is_flat
from judgeloop_trainer.algorithm.base import Algorithm, LossInputs, Needs

if TYPE_CHECKING:
    from torch import Tensor

    from judgeloop_common.recipe.algorithm import AlgorithmConfig
    from judgeloop_store.records import Group, Sample

Loss = Callable[[LossInputs], "tuple[Tensor, dict[str, Tensor]]"]

_LARGEST_LOG_RATIO = 20.0  # keeps exp() finite, far beyond any clip


@dataclass(frozen=True)
class PolicyGradient(Algorithm):
    """All that the presets share. `AlgorithmConfig` says what each field means."""

    dynamic_sampling: bool = False
    overlong_shaping: OverlongPenalty | None = None
    overlong_filter: bool = False
    baseline: Literal["group", "step"] = "group"
    divide_by_std: bool = False
    leave_one_out: bool = False

    teacher: str | None = None
    teacher_coef: float = 1
    reward_coef: float = 1

    ratio: Literal["token", "sequence"] = "token"
    clip_low: float = 0.2
    clip_high: float = 0.2
    ratio_cap: float = 5
    kl_coef: float = 0
    entropy_coef: float = 0

    reduction: Literal["token_mean", "sequence_mean", "constant_length", "token_sum"] = "token_mean"
    max_new_tokens: int = 1
    """The length that the reduction `constant_length` takes every sample to have."""
    updates_per_step: int = 1

    uses_old_logprobs = False

    @property
    def needs(self) -> Needs:
        return Needs(
            whole_step=self.baseline == "step",
            old_logprobs=self.uses_old_logprobs,
            reference_logprobs=bool(self.kl_coef),
            entropy_gradient=bool(self.entropy_coef),
            zero_advantage_samples=bool(self.kl_coef or self.entropy_coef or self.teacher),
            teacher=self.teacher,
        )

    def keeps(self, group: "Group") -> bool:
        """Dynamic sampling drops a group whose rewards are all equal, since its advantages would all be 0."""
        return not (self.dynamic_sampling and is_flat([sample.reward for sample in group.in_order()]))

    def advantages(self, groups: Sequence["Group"]) -> list[list[float | None]]:
        samples = [group.in_order() for group in groups]
        centred = self.centre_rewards([[self._shaped_reward(sample) for sample in each] for each in samples])
        return self.weighted(samples, centred)

    def weighted(
        self, samples: Sequence[Sequence["Sample"]], centred: Sequence[Sequence[float | None]]
    ) -> list[list[float | None]]:
        """Apply `reward_coef` and `overlong_filter` to each group's advantages."""
        return [
            [
                None
                if advantage is None or (self.overlong_filter and sample.truncated)
                else self.reward_coef * advantage
                for sample, advantage in zip(group_samples, group_advantages, strict=True)
            ]
            for group_samples, group_advantages in zip(samples, centred, strict=True)
        ]

    def centre_rewards(self, rewards: Sequence[Sequence[float | None]]) -> list[list[float | None]]:
        """Subtract the baseline from each group's rewards: the group's own mean, or that of all groups."""
        options = {"divide_by_std": self.divide_by_std, "leave_one_out": self.leave_one_out}
        if self.baseline == "group":
            return [centre(group, **options) for group in rewards]
        together = iter(centre([reward for group in rewards for reward in group], **options))
        return [[next(together) for _ in group] for group in rewards]

    def token_weight(self, length: int) -> float:
        return 1 / length if self.reduction == "sequence_mean" else 1.0

    def denominator(self, lengths: Sequence[int]) -> float:
        return {
            "token_mean": sum(lengths),
            "sequence_mean": len(lengths),
            "constant_length": len(lengths) * self.max_new_tokens,
            "token_sum": 1,
        }[self.reduction]

    def loss(self, inputs: LossInputs) -> "tuple[Tensor, dict[str, Tensor]]":
        return self.loss_around(self._preset_loss, inputs)

    def _preset_loss(self, inputs: LossInputs) -> "tuple[Tensor, dict[str, Tensor]]":
        losses, clipped = self.policy_loss(inputs)
        return losses, {"clipped_share": clipped.float()}

    def loss_around(self, policy_loss: Loss, inputs: LossInputs) -> "tuple[Tensor, dict[str, Tensor]]":
        """Put the teacher into the advantages, take `policy_loss`, and add the KL and entropy terms.

        On the policy's own samples, the teacher's part gives the gradient of each token's reverse KL.
        """
        teacher_measures = {}
        if inputs.teacher_logprobs is not None:
            teacher_measures["teacher_kl"] = gap = inputs.logprobs.detach() - inputs.teacher_logprobs
            inputs = replace(inputs, advantages=inputs.advantages - self.teacher_coef * gap)
        losses, measures = policy_loss(inputs)
        measures |= teacher_measures
        if inputs.reference_logprobs is not None:
            measures["kl"] = k3(inputs.logprobs, inputs.reference_logprobs)
            losses = losses + self.kl_coef * measures["kl"]
        if self.entropy_coef:
            losses = losses - self.entropy_coef * inputs.entropies
        return losses, measures

    @abstractmethod
    def policy_loss(self, inputs: LossInputs) -> "tuple[Tensor, Tensor]":
        """Return each token's loss before the KL and entropy terms, and whether its ratio was clipped."""

    def importance_ratio(self, log_ratios: "Tensor", inputs: LossInputs) -> "Tensor":
        """Return each token's own ratio, or with `ratio: sequence` the geometric mean over its sample."""
        if self.ratio == "sequence":
            log_ratios = inputs.mean_over_sample(log_ratios)
        return log_ratios.clamp(max=_LARGEST_LOG_RATIO).exp()

    def _shaped_reward(self, sample: "Sample") -> float | None:
        if not self.reward_coef:  # no judge was asked, and only the teacher gives advantages
            return None if sample.lacks_episode else 0.0
        if sample.reward is None or self.overlong_shaping is None:
            return sample.reward
        return sample.reward - self.overlong_shaping.of(len(sample.tokens))


class Cispo(PolicyGradient):
    """Weights each token's logprob by its capped ratio to the sampler. A capped token keeps a gradient."""

    def policy_loss(self, inputs: LossInputs) -> "tuple[Tensor, Tensor]":
        ratio = self.importance_ratio(inputs.logprobs.detach() - inputs.sampler_logprobs, inputs)
        losses = -ratio.clamp(max=self.ratio_cap) * inputs.advantages * inputs.logprobs
        return losses, ratio > self.ratio_cap


class PpoClip(PolicyGradient):
    """Clips around the learner's own old policy, and weights by that policy's capped ratio to the sampler.

    Clipping around a stale sampler would pull the policy back towards it.
    """

    uses_old_logprobs = True

    def policy_loss(self, inputs: LossInputs) -> "tuple[Tensor, Tensor]":
        ratio = self.importance_ratio(inputs.logprobs - inputs.old_logprobs, inputs)
        unclipped = ratio * inputs.advantages
        clipped = ratio.clamp(1 - self.clip_low, 1 + self.clip_high) * inputs.advantages
        weight = (inputs.old_logprobs - inputs.sampler_logprobs).clamp(max=math.log(self.ratio_cap)).exp()
        return -weight * unclipped.minimum(clipped), clipped < unclipped


class Supervised(PolicyGradient):
    """Cross-entropy, which is the gradient of a policy that is told that every answer is right."""

    def advantages(self, groups: Sequence["Group"]) -> list[list[float | None]]:
        return [[1.0] * len(group.samples) for group in groups]

    def policy_loss(self, inputs: LossInputs) -> "tuple[Tensor, Tensor]":
        return -inputs.advantages * inputs.logprobs, inputs.logprobs.new_zeros(inputs.logprobs.shape)


LOSSES: dict[str, type[PolicyGradient]] = {"cispo": Cispo, "clip": PpoClip, "sft": Supervised}


def make_algorithm(config: "AlgorithmConfig", max_new_tokens: int) -> PolicyGradient:
    """Build the algorithm that a recipe's `algorithm` section describes, leaving aside its `file`."""
    settings = config.model_dump(exclude={"preset", "file", "loss", "max_sampling_batches"})
    if config.overlong_shaping:
        settings["overlong_shaping"] = OverlongPenalty(**settings["overlong_shaping"])
    return LOSSES[config.loss](**settings, max_new_tokens=max_new_tokens)


def k3(logprobs: "Tensor", reference_logprobs: "Tensor") -> "Tensor":
    """Estimate each token's KL divergence from the reference, in a way that is never negative."""
    difference = (reference_logprobs - logprobs).clamp(max=_LARGEST_LOG_RATIO)
    return difference.expm1() - difference
