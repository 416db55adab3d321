"""Lets a rank whose pass was cut short get back in step with the others, who wait for it in a collective.

Every pass makes the same collectives in the same order. So the rank makes a tiny pass, in which it leaves out
as many of them as it has already made. The gradients of that pass are wrong on all ranks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter


class Lockstep:
    """Counts the collectives that FSDP makes for one model."""

    def __init__(self) -> None:
        self._made = 0
        self._left_out = 0

    def watch(self, module: FSDPModule) -> None:
        module.set_custom_all_gather(_AllGather(self))
        module.set_custom_reduce_scatter(_ReduceScatter(self))

    def begin_pass(self) -> None:
        self._made = 0

    @contextmanager
    def catching_up(self) -> Iterator[None]:
        """In the block's pass, leave out the collectives that were made since `begin_pass`."""
        self._left_out = self._made
        try:
            yield
        finally:
            self._left_out = 0

    def make(self, collective: Any, output: Tensor, *arguments: Any, **options: Any) -> Any:
        """Make the collective, or fill its `output` with zeros if it is left out."""
        if self._left_out:
            self._left_out -= 1
            output.zero_()
            return None
        work = collective(output, *arguments, **options)
        self._made += 1
        return work


class _AllGather(DefaultAllGather):
    def __init__(self, lockstep: Lockstep) -> None:
        self._lockstep = lockstep

    def __call__(self, output_tensor: Tensor, *arguments: Any, **options: Any) -> Any:
        return self._lockstep.make(super().__call__, output_tensor, *arguments, **options)


class _ReduceScatter(DefaultReduceScatter):
    def __init__(self, lockstep: Lockstep) -> None:
        self._lockstep = lockstep

    def __call__(self, output_tensor: Tensor, *arguments: Any, **options: Any) -> Any:
        return self._lockstep.make(super().__call__, output_tensor, *arguments, **options)
