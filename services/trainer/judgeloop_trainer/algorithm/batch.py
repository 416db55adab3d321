"""What the learner computes a loss on. The coordinator makes these, so nothing here needs torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from judgeloop_store.tokens import Logprobs, Tokens, TokenValues, Turn


@dataclass(frozen=True)
class Image:
    """An image that a prompt or an observation shows."""

    data: bytes
    """The contents of its file."""
    tokens: int
    """How often its placeholder id stands in a sequence for each time that it is shown."""


@dataclass
class Completion:
    """A sample as the loss sees it."""

    tokens: Tokens
    """The tokens that the policy sampled, over all turns."""
    sampler_logprobs: Logprobs
    advantage: float
    weight: float = 1
    """What each token's loss is multiplied by, before the update divides the sum."""
    old_logprobs: Logprobs | None = None
    """The learner's logprobs before the step. None means that the weights have not moved since."""
    teacher_logprobs: Logprobs | None = None
    """The learner fills these in, if it has a teacher."""
    turns: Sequence[Turn] = ()
    """The turns of an episode. Without any, the tokens simply follow the prompt."""
    token_values: Mapping[str, TokenValues] = field(default_factory=dict)
    """The algorithm's own values for each token, by name."""

    @property
    def size(self) -> int:
        """The number of tokens that it adds to a packed row."""
        return len(self.tokens) + sum(len(turn.given) for turn in self.turns)


@dataclass
class PromptGroup:
    """Completions of one prompt, which the learner computes once for all of them."""

    prompt: Tokens
    completions: list[Completion]
    images: Mapping[int, Image] = field(default_factory=dict)
    """The images in the prompt and the completions, by their placeholder ids."""

    @property
    def size(self) -> int:
        return len(self.prompt) + sum(completion.size for completion in self.completions)


MicroBatch = list[PromptGroup]
Round = list[MicroBatch]
"""One micro-batch for each rank. Some may be empty."""
