"""Bytes on the GPU and on disk, by arithmetic on the model's shape."""

import math
from dataclasses import dataclass
from typing import Any

from judgeloop.preflight.report import size
from judgeloop_common.recipe import Recipe

_LOGIT_CHUNK_BYTES = 3 * 2**30
_STATE_BYTES = 12
"""For each trained number, in float32: itself and AdamW's two moments."""


@dataclass(frozen=True)
class Shape:
    config: Any
    parameters: int
    trained: int

    def get(self, key: str, default: int = 1) -> int:
        return getattr(self.config, key, None) or default


def checkpoint_bytes(recipe: Recipe, shape: Shape) -> int:
    """The kept ones, the best, the one being written, and the final adapter."""
    return shape.trained * (_STATE_BYTES * (recipe.train.keep_checkpoints + 2) + 4)


def describe_gpu_memory(recipe: Recipe, shape: Shape, longest_prompt: int) -> str:
    width = 4 if recipe.model.dtype == "float32" else 2
    weights = width * shape.parameters
    activations = width * _activations(recipe, shape, longest_prompt)
    learner = weights + (_STATE_BYTES + 4) * shape.trained + activations + _LOGIT_CHUNK_BYTES
    cache = width * _keys_and_values(recipe, shape, longest_prompt)
    return (
        f"about {size(learner)} for the learner; for rollout {size(weights)}, "
        f"and up to {size(cache)} of cache for {recipe.rollout.batch_size} samples"
    )


def _activations(recipe: Recipe, shape: Shape, longest_prompt: int) -> int:
    """The numbers that the largest round keeps for its backward pass."""
    train, sample = recipe.train, longest_prompt + recipe.rollout.max_new_tokens
    tokens = max(sample, min(train.micro_batch_tokens, train.prompts_per_step * train.group_size * sample))
    layers, hidden = shape.get("num_hidden_layers"), shape.get("hidden_size")
    layer = 12 * hidden + 4 * shape.get("intermediate_size", 4 * hidden)
    return tokens * (layers * hidden + layer if train.activation_checkpointing else layers * layer)


def _keys_and_values(recipe: Recipe, shape: Shape, longest_prompt: int) -> int:
    """The numbers that a full batch caches, with one copy of each group's prompt."""
    batch, heads = recipe.rollout.batch_size, shape.get("num_attention_heads")
    tokens = (
        math.ceil(batch / recipe.train.group_size) * longest_prompt + batch * recipe.rollout.max_new_tokens
    )
    key = shape.get("num_key_value_heads", heads) * shape.get("head_dim", shape.get("hidden_size") // heads)
    return tokens * shape.get("num_hidden_layers") * 2 * key
