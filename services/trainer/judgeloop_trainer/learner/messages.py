"""What the coordinator and the learner say to each other. Neither side's libraries appear here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
"""Where an image stands, each of its tokens is the image's mark: a negative number that comes from its hash.
So sequences that are equal also show the same images."""
Logprobs = NDArray[np.float32]

WEIGHT_SHARDS, OPTIMIZER_SHARDS = "weights", "optimizer"
"""Folders in a checkpoint."""


@dataclass(frozen=True)
class Image:
    data: bytes
    """The file."""
    tokens: int
    """How often its mark stands in a sequence for each time that it is shown."""


@dataclass(frozen=True)
class PolicySettings:
    model: str
    tuning: Literal["lora", "full"] = "lora"
    rank: int = 16
    alpha: float = 32
    target_modules: list[str] | None = None
    adapter: Path | None = None
    trust_remote_code: bool = False
    dtype: str = "auto"
    quantization: str | None = None
    device: str = "auto"
    gpu_memory_share: float = 1
    activation_checkpointing: bool = False
    temperature: float = 1
    top_p: float = 1
    seed: int = 0


@dataclass(frozen=True)
class LossSettings:
    loss: Literal["cispo", "clip"] = "cispo"
    ratio: Literal["token", "sequence"] = "token"
    clip_low: float = 0.2
    clip_high: float = 0.2
    ratio_cap: float = 5
    kl_coef: float = 0
    entropy_coef: float = 0


@dataclass(frozen=True)
class LearnerSettings:
    policy: PolicySettings
    loss: LossSettings = LossSettings()
    optimizer: str = "adamw"
    weight_decay: float = 0
    max_grad_norm: float = 1


@dataclass(frozen=True)
class Turn:
    """One message of the policy, and the context in which it was sampled."""

    keep: int
    """How many tokens of the last sequence, or at first of the prompt, the context begins with."""
    given: Tokens
    """The rest of the context. It carries no loss."""
    sampled: int
    """How many of the completion's tokens follow."""


def common_length(first: Tokens, second: Tokens) -> int:
    """How many tokens both begin with."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


@dataclass
class Completion:
    tokens: Tokens
    """The policy's own, of all turns."""
    sampler_logprobs: Logprobs
    advantage: float
    weight: float = 1
    """What each token's loss is multiplied by, before the update divides the sum."""
    old_logprobs: Logprobs | None = None
    """The learner's own before the step. None means that the weights have not moved since."""
    turns: Sequence[Turn] = ()
    """Without any, the tokens simply follow the prompt."""

    @property
    def size(self) -> int:
        return len(self.tokens) + sum(len(turn.given) for turn in self.turns)


@dataclass
class Bundle:
    """Completions of one prompt, which the learner computes once."""

    prompt: Tokens
    completions: list[Completion]
    images: Mapping[int, Image] = field(default_factory=dict)
    """By their marks."""

    @property
    def size(self) -> int:
        return len(self.prompt) + sum(completion.size for completion in self.completions)


MicroBatch = list[Bundle]
Round = list[MicroBatch]
"""One micro-batch for each rank. Some may be empty."""


@dataclass(frozen=True)
class Update:
    """What one optimizer update saw. A value that is missing or not finite is None."""

    applied: bool = False
    non_finite: bool = False
    loss: float | None = None
    grad_norm: float | None = None
    tokens: int = 0
    token_means: dict[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Adapter:
    """The two files of a PEFT adapter."""

    config_json: str
    weights: bytes


@dataclass(frozen=True)
class ProbeResult:
    top_logprobs: list[float]
    """After each prefix, the likeliest token's. Unlike the token itself, that is steady under rounding."""
    float32: bool
