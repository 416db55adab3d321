"""The learner fits its passes to the memory, and goes on in smaller ones when it runs out."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from judgeloop_common.errors import InputError
from judgeloop_common.model.activations import Activations
from judgeloop_trainer.algorithm.batching import RoundPacker
from judgeloop_trainer.learner.fitting import Planner
from tests.support.models import VOCAB_SIZE
from tests.support.reference import random_group, relative_error
from tests.trainer.test_learner import make_groups, make_learner

ACTIVATIONS = Activations(layers=25, inside_layer=4, between_layers=1)
"""100 bytes a token, or 31 with checkpointing."""


class RunsOut(TorchDispatchMode):
    """Runs out of memory once, at the matrix product with this number."""

    def __init__(self, at=None):
        super().__init__()
        self.at, self.products = at, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.mm.default:
            self.products += 1
            if self.products == self.at:
                raise torch.OutOfMemoryError("CUDA out of memory")
        return func(*args, **(kwargs or {}))


def group(prompt, answers):
    return random_group(np.random.default_rng(0), prompt, answers, VOCAB_SIZE)


@pytest.mark.parametrize(
    ("shapes", "free", "settings", "sizes", "checkpointing"),
    [
        ([(10, [10] * 4)] * 2, 10_000, (None, False), [100], False),
        ([(10, [10] * 4)] * 2, 9_000, (None, False), [50, 50], False),  # between groups, which is free
        ([(2, [20] * 4)], 5_000, (None, False), [42, 42], False),  # a short prompt is cheap to repeat
        ([(40, [10] * 4)], 5_000, (None, False), [80], True),  # and a long one is not
        ([(40, [10] * 4)], 5_000, (False, False), [50] * 4, False),
        ([(40, [10] * 4)], 1_900, (None, False), [60, 60], True),
        ([(40, [10] * 2)], 1, (None, False), [50, 50], True),  # the estimate may be wrong, so it is tried
        ([(10, [10] * 4)] * 2, 9_000, (None, True), [100], True),  # the recipe has given the size
        ([(10, [10])], 10_000, (True, False), [20], True),
    ],
)
def test_the_fastest_plan_that_fits_is_chosen(shapes, free, settings, sizes, checkpointing):
    groups = [group(*shape) for shape in shapes]
    plan = Planner(ACTIVATIONS, *settings).plan(groups, free, shares_prompts=True, training=True)
    assert [sum(part.size for part in each) for each in plan.passes] == sizes
    assert plan.checkpointing == checkpointing
    planned = [id(one) for each in plan.passes for part in each for one in part.completions]
    assert planned == [id(one) for each in groups for one in each.completions]


def test_by_default_the_learner_gets_a_large_group_whole():
    ((micro_batch,),) = RoundPacker(None, 1).add(group(3500, [2000] * 8))
    assert [part.size for part in micro_batch] == [19_500]


@pytest.mark.parametrize("share_done", [0.2, 0.9], ids=["forward", "backward"])
def test_an_update_that_runs_out_halfway_has_the_same_gradient(tiny_model, share_done, caplog):
    calm, troubled = make_learner(tiny_model), make_learner(tiny_model)
    large, *small = make_groups()
    for learner in (calm, troubled):
        learner.policy.chunk_tokens = 1000
        learner.accumulate([large])  # of an earlier update, which must not be done again
        learner.update(1, 0)
        learner.accumulate(small)
    with RunsOut() as counted:
        calm.accumulate([large])
    with RunsOut(at=int(share_done * counted.products)):
        troubled.accumulate([large])

    assert "ran out of memory" in caplog.text
    found, expected = ({name: p.grad for name, p in each.parameters.items()} for each in (troubled, calm))
    assert relative_error(found, expected) < 1e-5
    assert troubled.update(1, 0).tokens == calm.update(1, 0).tokens == 269
    rows = list(troubled.policy.rows([large]))
    assert len(rows) > 1 or rows[0].checkpointing, "later rounds must stay smaller"


def test_the_run_ends_only_when_one_sample_does_not_fit_with_checkpointing(tiny_model):
    learner, tried = make_learner(tiny_model), []

    def never_fits(row, **_):
        tried.append((len(row.completions), row.checkpointing))
        raise torch.OutOfMemoryError("CUDA out of memory")

    learner.policy.logprobs = never_fits
    with pytest.raises(InputError, match="out of GPU memory on a single sample"):
        learner.accumulate(make_groups())
    assert (tried[0], tried[-1]) == ((7, False), (1, True))
