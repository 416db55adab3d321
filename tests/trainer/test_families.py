"""What each family of models gets from the learner and the embedded engine, as docs/scale.md says."""

import numpy as np
import pytest

from judgeloop_common.model.pretrained import WINDOWED_ARCHITECTURES
from judgeloop_common.model.recurrence import RECURRENT_ARCHITECTURES
from judgeloop_trainer.algorithm.batch import PromptGroup
from tests.scale.test_quantized_and_experts import gap, sample
from tests.support.models import VOCAB_SIZE, save_tiny_model
from tests.support.reference import random_episode, random_group, reference_backward, relative_error
from tests.trainer.test_learner import gradients, make_learner, reference_for

QUICK = ["gemma3", "mistral", "qwen3_5_text", "lfm2", "gpt_oss"]
SHARING = sorted({*QUICK, *WINDOWED_ARCHITECTURES, *RECURRENT_ARCHITECTURES, "mistral3"})
NOT_SHARING = ["nemotron_h", "llama4_text"]
WINDOWS = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
"""Qwen's are off by default."""


EXPERT_FAMILIES = ["qwen3_moe", "gpt_oss", "qwen3_5_moe_text", "mixtral"]


def groups_and_their_turns():
    """Groups of unequal lengths and of episodes, and the same with each turn as a group of its own."""
    rng = np.random.default_rng(2)
    shapes = [(70, [1, 3, 50, 140]), (1, [5, 1]), (2, [9])]
    groups = [random_group(rng, prompt, lengths, VOCAB_SIZE) for prompt, lengths in shapes]
    prompt = rng.integers(3, VOCAB_SIZE, 12, dtype=np.int32)
    episodes, turns = zip(*(random_episode(rng, prompt) for _ in range(6)), strict=True)
    return [*groups, PromptGroup(prompt, list(episodes))], groups + [turn for each in turns for turn in each]


@pytest.mark.parametrize(
    "architecture",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.scale) for name in SHARING + NOT_SHARING],
)
async def test_gradients_are_the_plain_ones_and_the_engine_agrees(architecture, tmp_path, monkeypatch):
    monkeypatch.setattr("judgeloop_common.model.attention._QUERIES_PER_BLOCK", 32)
    changes = WINDOWS if architecture in ("qwen2", "qwen3", "qwen3_moe") else {}
    model = save_tiny_model(tmp_path / "model", architecture, **changes)
    learner = make_learner(model, activation_checkpointing=architecture != "mistral")
    groups, turns = groups_and_their_turns()
    assert (learner.policy.unshared_reason is None) == (architecture in SHARING)
    expected = reference_backward(reference_for(learner, tmp_path), turns)
    assert relative_error(gradients(learner, [groups]), expected) < 1e-4
    assert gap(learner, await sample(model, tmp_path / "adapter")) < 1e-5


@pytest.mark.parametrize(
    "architecture",
    [pytest.param(name, marks=() if name == "qwen3_moe" else pytest.mark.scale) for name in EXPERT_FAMILIES],
)
async def test_an_adapter_on_experts_has_pefts_gradient_and_the_engine_serves_it(architecture, tmp_path):
    model = save_tiny_model(tmp_path / "model", architecture)
    learner, (groups, _) = make_learner(model, target_modules=["q_proj", "experts"]), groups_and_their_turns()
    assert sum(".experts." in name for name in learner.parameters) == 2 * 4
    expected = reference_backward(reference_for(learner, tmp_path), groups[:3])
    assert relative_error(gradients(learner, [groups[:3]]), expected) < 1e-4
    resumed = make_learner(model, adapter=tmp_path / "adapter")
    assert gap(resumed, await sample(model, tmp_path / "adapter")) < 1e-5
