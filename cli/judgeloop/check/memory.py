"""Estimates the bytes on the GPU, in main memory and on disk, by arithmetic on the model's shape."""

import math
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from judgeloop.check.report import size
from judgeloop_common.model.activations import (
    CPU_ACTIVATION_BYTES,
    ROUND_TOKENS,
    Activations,
    logit_bytes,
    working_weight_bytes,
)
from judgeloop_common.model.config import layer_configs, size_in
from judgeloop_common.recipe import Recipe

_GIB = 2**30
_PROCESS_BYTES = {"coordinator": 2 * _GIB, "rank": 4 * _GIB, "engine": 4 * _GIB, "vllm worker": 6 * _GIB}
"""A process's main memory without any weights: its libraries, CUDA's context, and its buffers."""
_PINNED_ROUNDING = 1.5
"""torch rounds each tensor in pinned memory up to a power of two."""
_SAVED_BYTES = 12
"""A checkpoint's bytes for each trained parameter: itself and AdamW's two moments, in float32."""
_HELD_BYTES = {"adamw": 16, "adamw8bit": 10}
"""The learner's bytes for each trained parameter, by optimizer: itself, its gradient and the moments."""
_4_BIT_BYTES = 0.52


@dataclass(frozen=True)
class ModelShape:
    """A text decoder's config, and how many of its parameters are trained, in experts, and in 4 bits."""

    config: Any
    parameters: int
    trained: int
    experts: int
    in_4_bits: int

    def get(self, key: str, default: int = 1) -> int:
        return size_in(self.config, key, default)

    @property
    def active(self) -> float:
        """The parameters that a token passes through."""
        used = self.get("num_experts_per_tok") / self.get("num_experts", self.get("num_local_experts"))
        return self.parameters - self.experts * max(1 - used, 0)


def checkpoint_bytes(recipe: Recipe, shape: ModelShape) -> int:
    """Count the kept checkpoints, the best, a fork's first, the one being written, and the final weights.

    Full weights are also staged twice. A validation behind the learner holds one more of each.
    """
    has_sampled_validation = recipe.data.val and not (
        recipe.algorithm.is_supervised or recipe.algorithm.teacher
    )
    held = 1 if recipe.train.val_every and has_sampled_validation else 0
    staged = (3 + held) * _dtype_bytes(recipe) * shape.parameters
    copies = staged if recipe.model.tuning == "full" else 4 * shape.trained
    checkpoints = recipe.train.keep_checkpoints + held + (3 if recipe.fork else 2)
    return shape.trained * _SAVED_BYTES * checkpoints + copies


@dataclass(frozen=True)
class MemoryEstimate:
    """A run's bytes. The GPU figures leave out CUDA's context, fragmentation and kernels' workspace."""

    learner_gpu: int
    """A rank's GPU at its fastest, with its largest micro-batch in one pass."""
    learner_gpu_least: int
    """A rank's GPU with the longest sample alone, and checkpointing unless that is off. Less cannot train."""
    rollout_gpu: int
    """The weights on each of a rollout replica's GPUs."""
    rollout_cache: int
    """The keys and values on each of those GPUs, for a full batch of the longest samples."""
    learner_main: int
    """The main memory of the trainer's node, with the coordinator. The learner's other nodes need no more."""
    rollout_main: int
    """The main memory of one rollout replica."""


def estimate(recipe: Recipe, shape: ModelShape, longest_prompt: int) -> MemoryEstimate:
    """Estimate a run's memory. With `model.device: cpu`, main memory includes what a GPU would hold."""
    width, train = _dtype_bytes(recipe), recipe.train
    on_cpu, on_vllm = recipe.model.device == "cpu", recipe.rollout.engine == "vllm"
    activations = Activations.of(shape.config, width, full=recipe.model.tuning == "full", ranks=train.ranks)
    answer = _longest_answer(recipe, shape, longest_prompt)
    tokens = _micro_batch_tokens(recipe, longest_prompt, answer)
    fastest = tokens * activations.per_token(train.activation_checkpointing is True)
    least = (longest_prompt + answer) * activations.per_token(train.activation_checkpointing is not False)
    fixed = _learner_weights(recipe, shape) + logit_bytes("cpu" if on_cpu else "cuda")

    parts = recipe.rollout.vllm.tensor_parts if on_vllm else 1
    served = width * shape.parameters - (0 if on_vllm else (width - _4_BIT_BYTES) * shape.in_4_bits)
    cache = width * _kv_cache(recipe, shape, longest_prompt, answer)

    learner_main = _learner_main(recipe, shape)
    rollout_main: float = _PROCESS_BYTES["engine"] + (parts * _PROCESS_BYTES["vllm worker"] if on_vllm else 0)
    if on_cpu:
        in_a_pass = fastest if train.micro_batch_tokens else max(least, min(fastest, CPU_ACTIVATION_BYTES))
        learner_main += train.ranks_per_node * (fixed + in_a_pass)
        rollout_main += served + cache
    if recipe.algorithm.is_supervised:
        served = cache = rollout_main = 0
    figures = (fixed + fastest, fixed + least, served / parts, cache / parts, learner_main, rollout_main)
    return MemoryEstimate(*map(round, figures))


def describe_gpu_memory(recipe: Recipe, shape: ModelShape, longest_prompt: int) -> str:
    needs, ranks, rollout = estimate(recipe, shape, longest_prompt), recipe.train.ranks, recipe.rollout
    parts = rollout.vllm.tensor_parts if rollout.engine == "vllm" else 1
    text = f"about {size(needs.learner_gpu)} for {f'each of {ranks} ranks' if ranks > 1 else 'the learner'}"
    if size(needs.learner_gpu_least) != size(needs.learner_gpu):
        text += f", or down to {size(needs.learner_gpu_least)} in slower passes"
    if recipe.algorithm.is_supervised:
        return text
    engine = f"each of {parts} rollout GPUs" if parts > 1 else "rollout"
    return (
        f"{text}; for {engine} {size(needs.rollout_gpu)}, "
        f"and up to {size(needs.rollout_cache)} of cache for {rollout.batch_size} samples"
    )


def describe_main_memory(recipe: Recipe, shape: ModelShape, longest_prompt: int) -> str:
    needs = estimate(recipe, shape, longest_prompt)
    nodes = f"each of the learner's {recipe.train.nodes} nodes" if recipe.train.nodes > 1 else "the trainer"
    rollout = f", and {size(needs.rollout_main)} for a rollout replica" if needs.rollout_main else ""
    return f"about {size(needs.learner_main)} for {nodes}{rollout}"


def _dtype_bytes(recipe: Recipe) -> int:
    return 4 if recipe.model.dtype == "float32" else 2


def _learner_weights(recipe: Recipe, shape: ModelShape) -> float:
    """Count one rank's bytes of weights, gradients and moments."""
    width, ranks, full = _dtype_bytes(recipe), recipe.train.ranks, recipe.model.tuning == "full"
    frozen = shape.parameters - shape.in_4_bits - (shape.trained if full else 0)
    per_trained = _HELD_BYTES[recipe.train.optimizer] + (4 if recipe.algorithm.kl_coef else 0)
    working = working_weight_bytes(shape.config, shape.parameters, width, full=full, ranks=ranks)
    shards = (width * frozen + per_trained * shape.trained) / ranks
    return shards + working + _4_BIT_BYTES * shape.in_4_bits


def _learner_main(recipe: Recipe, shape: ModelShape) -> float:
    """Count the first node's bytes, while it writes a checkpoint and publishes weights at the same time."""
    train = recipe.train
    processes = _PROCESS_BYTES["coordinator"] + train.ranks_per_node * _PROCESS_BYTES["rank"]
    checkpoint = _SAVED_BYTES * shape.trained / train.nodes
    is_full = recipe.model.tuning == "full"
    published = (
        _PINNED_ROUNDING * _dtype_bytes(recipe) * shape.parameters if is_full else 3 * 4 * shape.trained
    )
    return processes + checkpoint + published


def _longest_answer(recipe: Recipe, shape: ModelShape, longest_prompt: int) -> int:
    """Count the most tokens that follow a prompt. In an episode they are all turns and observations."""
    if recipe.algorithm.is_supervised:  # the longest prompt is then the longest whole row
        return 0
    context = shape.get("max_position_embeddings", 2**31)
    episodes = [min(each.max_tokens, context) - longest_prompt for each in recipe.environments.values()]
    return max([recipe.rollout.max_new_tokens, *episodes])


def _micro_batch_tokens(recipe: Recipe, prompt: int, answer: int) -> int:
    """Count the tokens of the largest micro-batch that a rank is given."""
    train = recipe.train
    group = prompt + train.group_size * answer
    budget = train.micro_batch_tokens or max(ROUND_TOKENS, group)
    return max(prompt + answer, min(budget, train.prompts_per_step * group))


def _kv_cache(recipe: Recipe, shape: ModelShape, prompt: int, answer: int) -> int:
    """Count the values in a full batch's KV cache, with one copy of each group's prompt."""
    batch = recipe.rollout.batch_size
    tokens = math.ceil(batch / recipe.train.group_size) * prompt + batch * answer
    kinds = getattr(shape.config, "layer_types", None) or ()
    layers = zip_longest(layer_configs(shape.config), kinds)
    with_keys = [layer for layer, kind in layers if layer and kind not in ("conv", "linear_attention")]
    return tokens * 2 * sum(map(_key_width, with_keys))


def _key_width(layer: Any) -> int:
    heads = size_in(layer, "num_attention_heads", 1)
    head_size = size_in(layer, "head_dim", size_in(layer, "hidden_size", 1) // heads)
    return size_in(layer, "num_key_value_heads", heads) * head_size
