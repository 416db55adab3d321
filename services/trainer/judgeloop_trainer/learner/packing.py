"""A round as one row without padding: [prompt | completion | completion | ... | next prompt | ...]."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from judgeloop_trainer.learner.messages import Bundle, Completion

Layout = list[list[int]]
"""For each bundle in a row, the length of its prompt and then of each of its branches."""


@dataclass(frozen=True)
class PackedRow:
    input_ids: Tensor
    position_ids: Tensor
    layout: Layout
    predictors: Tensor
    """For each trained token, the place in the row whose output predicts it."""
    targets: Tensor
    completions: list[Completion]


def pack(bundles: list[Bundle], device: torch.device) -> PackedRow:
    inputs, positions, predictors, layout = [], [], [], []
    end = 0
    for bundle in bundles:
        prompt_length = len(bundle.prompt)
        inputs.append(bundle.prompt)
        positions.append(np.arange(prompt_length))
        layout.append([prompt_length])
        end += prompt_length
        prompt_end = end
        for completion in bundle.completions:
            predictors.append(np.array([prompt_end - 1]))
            branch = completion.tokens[:-1]  # the last token predicts nothing
            if len(branch):
                inputs.append(branch)
                positions.append(prompt_length + np.arange(len(branch)))
                predictors.append(end + np.arange(len(branch)))
                layout[-1].append(len(branch))
                end += len(branch)
    completions = [completion for bundle in bundles for completion in bundle.completions]
    input_ids, position_ids, predictor_places, targets = (
        torch.from_numpy(np.concatenate(parts, dtype=np.int64)).to(device)
        for parts in (inputs, positions, predictors, [completion.tokens for completion in completions])
    )
    return PackedRow(input_ids[None], position_ids[None], layout, predictor_places, targets, completions)
