"""Estimates the memory of a forward and backward pass, by arithmetic on the model's config.

The learner sizes its passes by this, and `check` reports it. A test holds it to a trace of Qwen3-8B.
"""

import importlib.util
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, Self

from judgeloop_common.model.config import layer_configs, size_in

LOGITS_PER_CHUNK = {"cuda": 2**27, "other": 2**23}
"""How many logits exist at once, by the type of device."""
_BYTES_PER_LOGIT = 16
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
    def of(cls, config: Any, dtype_bytes: int, *, full: bool, ranks: int) -> Self:
        """Estimate them from a text decoder's config, for a model that computes in `dtype_bytes`."""
        layers = layer_configs(config)
        inside = round(dtype_bytes * fmean(map(_values_inside, layers)))
        between = dtype_bytes * size_in(config, "hidden_size", 1)
        if "linear_attention" in (getattr(config, "layer_types", None) or ()):
            per_value = 20 if importlib.util.find_spec("fla") else 90  # transformers' own code keeps far more
            values = size_in(config, "linear_num_value_heads") * size_in(config, "linear_value_head_dim")
            inside += per_value * values
        if full and ranks == 1 and dtype_bytes == 2:  # what lies between the products stays in float32
            inside, between = round(1.35 * inside), 2 * between
        elif full:  # the norms' own weights need their inputs too
            inside = round(1.15 * inside)
        return cls(len(layers), inside, between)

    def per_token(self, checkpointing: bool) -> int:
        """Return a token's bytes. With `checkpointing`, only one layer's inside and gradients exist."""
        if checkpointing:
            return self.layers * self.between_layers + 3 * self.inside_layer // 2
        return self.layers * self.inside_layer


def _values_inside(layer: Any) -> int:
    """Count the values that a layer with this config keeps for each token."""
    get = partial(size_in, layer)
    hidden, heads = get("hidden_size", 1), get("num_attention_heads", 1)
    norms = 6 * hidden
    attention = get("head_dim", hidden // heads) * (4 * heads + 7 * get("num_key_value_heads", heads))
    feed_forward = 4 * get("intermediate_size", 4 * hidden)
    if used := get("num_experts_per_tok"):
        feed_forward = used * (3 * get("moe_intermediate_size", feed_forward // 4) + 2 * hidden)
        feed_forward += 4 * get("shared_expert_intermediate_size")
    return norms + attention + feed_forward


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
