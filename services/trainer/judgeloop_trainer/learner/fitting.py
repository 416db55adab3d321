"""Cuts a micro-batch into passes that fit the memory, and decides whether they checkpoint activations."""

import math
from dataclasses import dataclass, replace

import torch

from judgeloop_common.model.activations import CPU_ACTIVATION_BYTES, Activations, logit_bytes
from judgeloop_trainer.algorithm.batch import MicroBatch
from judgeloop_trainer.learner.packing import PackedRow

_CHECKPOINTING_COST = 1.4
"""How much longer a pass takes if its forward half is computed twice."""
_USABLE_SHARE = 0.92
"""The rest of a GPU is left for fragmentation and for kernels' workspace."""
_SHRINK = 0.75


@dataclass(frozen=True)
class Plan:
    """The contents of each pass, with the completions in their order."""

    passes: list[MicroBatch]
    checkpointing: bool = False


class Planner:
    """Plans passes by an estimate of their memory, and makes them smaller each time that one runs out.

    `checkpointing` of None leaves that choice open. With `trusts_size` nothing is cut until memory runs out.
    """

    def __init__(self, activations: Activations, checkpointing: bool | None, trusts_size: bool) -> None:
        self._activations = activations
        self._choices = [False, True] if checkpointing is None else [checkpointing]
        self._trusts_size = trusts_size
        self._ceiling = math.inf

    def plan(self, groups: MicroBatch, free_bytes: float, *, shares_prompts: bool, training: bool) -> Plan:
        """Return the fastest plan that fits, or else the smallest.

        Cutting between groups costs nothing. Cutting a group repeats its prompt, which may cost more or less
        than checkpointing does.
        """
        room = min(free_bytes, self._ceiling)
        fitting = {}
        for checkpointing in self._choices if training else [False]:
            per_token = (
                self._activations.per_token(checkpointing) if training else self._activations.inside_layer
            )
            most_tokens = room / per_token
            limit = math.inf if self._trusts_size else most_tokens
            plan = Plan(_cut(groups, limit if shares_prompts else 0), checkpointing)
            sizes = [sum(group.size for group in each) for each in plan.passes]
            if max(sizes, default=0) <= most_tokens:
                fitting[sum(sizes) * (_CHECKPOINTING_COST if checkpointing else 1)] = plan
        return fitting[min(fitting)] if fitting else plan

    def shrink_below(self, row: PackedRow) -> bool:
        """Plan less than this row from now on. Return False if nothing less is possible."""
        estimate = row.input_ids.numel() * self._activations.per_token(row.checkpointing)
        self._ceiling = min(self._ceiling, _SHRINK * estimate)
        self._trusts_size = False
        return len(row.completions) > 1 or row.checkpointing != self._choices[-1]


def free_bytes(device: torch.device, share: float, promised: float) -> float:
    """Return the bytes that activations may take now, if `promised` more will be needed for other things."""
    if device.type != "cuda":
        return CPU_ACTIVATION_BYTES
    unused, total = torch.cuda.mem_get_info(device)
    own = min(share * total, unused + torch.cuda.memory_reserved(device))
    return _USABLE_SHARE * own - torch.cuda.memory_allocated(device) - logit_bytes("cuda") - promised


def _cut(groups: MicroBatch, limit: float) -> list[MicroBatch]:
    """Fill passes of at most `limit` tokens in order. Only a group that is over the limit itself is cut."""
    parts: MicroBatch = []
    for group in groups:
        for number, completion in enumerate(group.completions):
            if number == 0 or parts[-1].size + completion.size > limit:
                parts.append(replace(group, completions=[]))
            parts[-1].completions.append(completion)
    passes: list[MicroBatch] = []
    filled = 0
    for part in parts:
        if not passes or filled + part.size > limit:
            passes.append([])
            filled = 0
        passes[-1].append(part)
        filled += part.size
    return passes
