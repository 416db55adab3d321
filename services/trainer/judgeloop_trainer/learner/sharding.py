"""Shards the model over the ranks with FSDP2, and saves and loads shards."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import safetensors
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from judgeloop_common.errors import InputError, JudgeloopError, summarize
from judgeloop_common.model.pretrained import language_model, language_parameters
from judgeloop_trainer.learner import distributed
from judgeloop_trainer.learner.loading import Shards
from judgeloop_trainer.learner.lockstep import Lockstep

T = TypeVar("T")

_FILE_BYTES = 2**30
"""torch holds a file in main memory, twice, while it writes it."""


class FsdpRoot(torch.nn.Module):
    """Calls `work` as one forward pass, for which FSDP gathers the weights outside the decoder's layers."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.lockstep = Lockstep()

    def forward(self, work: Callable[[], T]) -> T:
        return work()


def decoder_layers(model: Any) -> list[torch.nn.Module]:
    return [each for each in language_model(model).modules() if isinstance(each, GradientCheckpointingLayer)]


def shard(root: FsdpRoot, device: torch.device, dtype: torch.dtype, shards: Shards) -> None:
    """Move the model to `device` a layer at a time, keeping only this rank's shard of each weight.

    Placeholders get their rows from `shards`, which is emptied. Each rank keeps a whole image encoder, which
    only some may need in a round, and whole 4-bit weights.
    """
    shardable = {each for each in language_parameters(root.model) if type(each) is torch.nn.Parameter}
    apply = partial(
        fully_shard,
        mesh=distributed.mesh(device),
        mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        ignored_params=set(root.parameters()) - shardable,
        reshard_after_forward=True,  # also the root's, or a pass without gradients would leave them stale
    )
    del shardable  # it would keep the whole weights alive
    for module in (*decoder_layers(root.model), root):
        rows = {name: shards.pop(each) for name, each in module.named_parameters() if each in shards}
        for name in rows:
            placeholder = module.get_parameter(name)
            placeholder.data = torch.empty(placeholder.shape, dtype=placeholder.dtype, device=device)
        sharded = apply(module)
        for name in list(rows):
            distributed.local_shard(module.get_parameter(name)).copy_(rows.pop(name))
        sharded.set_reduce_scatter_unused_params(
            True, recurse=False
        )  # experts that only some ranks have used
        root.lockstep.watch(sharded)
    root.to(device)


def save_shards(tensors: dict[str, Tensor], folder: Path) -> None:
    """Have each rank write its shards as safetensors files, whose headers say where each shard belongs.

    The tensors may have any shape, and may be sharded or whole.
    """
    ends = itertools.accumulate(tensor.numel() * tensor.element_size() for tensor in tensors.values())
    files = {
        name: 1 + end // (_FILE_BYTES * distributed.world_size())
        for name, end in zip(tensors, ends, strict=True)
    }
    with _plain_errors():
        writer = dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
        dcp.save(tensors, storage_writer=writer, process_group=distributed.long_timeout_group())


def load_shards(tensors: dict[str, Tensor], folder: Path) -> None:
    """Fill `tensors`, which have the global shapes that were saved, however many ranks saved them."""
    reader = dcp.HuggingFaceStorageReader(str(folder))
    try:
        stored: dict[str, Any] = reader.read_metadata().state_dict_metadata
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read the shards in {folder}: {summarize(error)}") from None
    for name in sorted(tensors.keys() | stored.keys()):
        # torch would leave a part that is in no file as it was.
        found = sum(math.prod(chunk.sizes) for chunk in stored[name].chunks) if name in stored else 0
        if name not in tensors or found != tensors[name].numel():
            raise InputError(f"{folder} lacks a shard, or is of another model, starting at {name}.")
    with _plain_errors():
        dcp.load(tensors, storage_reader=reader, process_group=distributed.long_timeout_group())


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Unwrap a rank's error, such as a full disk, from torch's wrapper, which is not even an Exception."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that there is only one rank
            yield
    except dcp.CheckpointException as wrapped:
        error, _ = next(iter(wrapped.failures.values()))
        raise (error if isinstance(error, OSError) else JudgeloopError(summarize(error))) from None
