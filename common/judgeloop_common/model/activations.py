"""Estimates the memory of a forward and backward pass, by arithmetic on the model's config.

The learner sizes its passes by this, and `check` reports it. A test holds it to a trace of Qwen3-8B.
"""

from dataclasses import dataclass
from typing import Any, Self

LOGITS_PER_CHUNK = {"cuda": 2**27, "other": 2**23}
"""How many logits exist at once, by the type of device."""
_BYTES_PER_LOGIT = 24
"""A chunk's logits, logprobs, probabilities and gradients."""
CPU_ACTIVATION_BYTES = 6 * 2**30
"""What a pass may take where running out cannot be caught. It is fixed, so that a run repeats anywhere."""
ROUND_TOKENS = 8192
"""By default a rank's micro-batch is filled with whole groups up to this many tokens."""


@dataclass(frozen=True)
class Activations:
    """The bytes that each token of a packed row keeps for the backward pass."""

    layers: int
    inside_layer: int
    between_layers: int

    @classmethod
    def of(cls, config: Any, dtype_bytes: int) -> Self:
        """Estimate them from a text decoder's config, for a model that computes in `dtype_bytes`."""

        def get(key: str, default: int = 0) -> int:
            value = getattr(config, key, None) or default
            return max(value) if isinstance(value, list) else int(value)  # some give one for each layer

        hidden = get("hidden_size", 1)
        feed_forward = get("intermediate_size", 4 * hidden)
        if used := get("num_experts_per_tok"):  # each expert also has its own copies of the token
            feed_forward = used * (get("moe_intermediate_size", feed_forward) + hidden // 2)
        values = 12 * hidden + 4 * feed_forward
        return cls(get("num_hidden_layers", 1), dtype_bytes * values, dtype_bytes * hidden)

    def per_token(self, checkpointing: bool) -> int:
        """Return a token's bytes. With `checkpointing`, only one layer's inside exists at a time."""
        if checkpointing:
            return self.layers * self.between_layers + self.inside_layer
        return self.layers * self.inside_layer


def working_weight_bytes(config: Any, parameters: int, dtype_bytes: int, *, full: bool, ranks: int) -> float:
    """Return the bytes of the copies of weights that exist only during a pass.

    Each of several ranks gathers the embeddings and two layers, with their gradients under full tuning. A
    single rank that trains all weights casts them to 16 bits.
    """
    if ranks == 1:
        return 2 * parameters if full and dtype_bytes == 2 else 0
    gathered = 2 * config.vocab_size * config.hidden_size + 2 * parameters / config.num_hidden_layers
    return float(gathered * (2 * dtype_bytes + 4 if full else dtype_bytes))


def logit_bytes(device_type: str) -> int:
    """Return the bytes that a chunk of logits takes, with all that is computed from it."""
    return _BYTES_PER_LOGIT * LOGITS_PER_CHUNK.get(device_type, LOGITS_PER_CHUNK["other"])
