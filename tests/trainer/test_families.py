"""What each family of models gets from the learner and the embedded engine, as docs/scale.md says."""

import re
from contextlib import suppress
from pathlib import Path

import pytest
import safetensors.torch
import torch

from judgeloop.check import memory
from judgeloop_common.errors import InputError
from judgeloop_common.model.activations import Activations
from judgeloop_common.model.pretrained import WINDOWED_ARCHITECTURES
from judgeloop_common.model.recurrence import RECURRENT_ARCHITECTURES
from tests.scale.test_quantized_and_experts import gap, sample
from tests.support.estimates import checked_shape, estimated_memory
from tests.support.models import save_tiny_model, tiny_config
from tests.support.reference import (
    groups_and_their_turns,
    reference_backward,
    relative_error,
)
from tests.trainer.test_learner import gradients, make_learner, reference_for

QUICK = ["gemma3", "gemma4_text", "mistral", "qwen3_5_text", "lfm2", "gpt_oss"]
SHARING = sorted({*QUICK, *WINDOWED_ARCHITECTURES, *RECURRENT_ARCHITECTURES, "mistral3"})
NOT_SHARING = ["nemotron_h", "llama4_text", "llama4"]
WINDOWS = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
"""Qwen's are off by default."""


EXPERT_FAMILIES = ["qwen3_moe", "gpt_oss", "qwen3_5_moe_text", "mixtral"]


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
    _, shape, _ = checked_shape(tmp_path, model, f"model.adapter={tmp_path / 'adapter'}")
    _, new, _ = checked_shape(tmp_path, model, "model.lora={rank: 4, target_modules: [q_proj, experts]}")
    assert shape.trained == new.trained == sum(each.numel() for each in learner.parameters.values())
    assert gap(resumed, await sample(model, tmp_path / "adapter")) < 1e-5


def documented_families():
    """Each architecture of the table in the docs, with its row's last three cells."""
    section = (Path(__file__).parents[2] / "docs/scale.md").read_text().split("## Model families")[1]
    lines = [line for line in section.split("\n## ")[0].splitlines() if line.startswith("|")]
    for line in lines[2:]:
        _, architectures, *cells = (cell.strip() for cell in line.strip("|").split("|"))
        yield from ((name, *cells) for name in re.findall(r"`(\w+)`", architectures))


def config_only(folder, architecture, **changes):
    tiny_config(architecture, **changes).save_pretrained(folder / "model")
    (folder / "model/model.safetensors").touch()
    return folder / "model"


@pytest.mark.parametrize(("architecture", "engines", "shares", "experts"), list(documented_families()))
def test_the_table_of_families_says_what_check_finds(architecture, engines, shares, experts, tmp_path):
    model = config_only(tmp_path, architecture)

    def accepting(*overrides):
        accepted = []
        for engine in ("embedded", "vllm"):
            with suppress(InputError):
                checked_shape(tmp_path, model, f"rollout.engine={engine}", *overrides)
                accepted.append(engine)
        return {0: "No", 1: "Embedded", 2: "Both"}[len(accepted)]

    recipe, shape, report = checked_shape(tmp_path, model)
    assert memory.estimate(recipe, shape, 64).learner_gpu > 2 * shape.parameters
    assert accepting() == engines
    assert ("No" if "cannot share" in " ".join(report.warnings) else "Yes") == shares
    assert (accepting("model.lora.target_modules=[experts]") if shape.experts else "") == experts


def test_layers_of_different_sizes_are_each_estimated_at_their_own(tmp_path):
    def estimates(name, **sizes):
        model = config_only(tmp_path / name, "gemma4_text", **sizes)
        activations = Activations.of(tiny_config("gemma4_text", **sizes), 4, full=False, ranks=1)
        return estimated_memory(tmp_path / name, model, 64, 32, 8).rollout_cache, activations.inside_layer

    small, large = (estimates(str(size), head_dim=size, global_head_dim=size) for size in (32, 128))
    mixed = estimates("mixed", head_dim=32, global_head_dim=128)  # in two layers of four
    for least, between, most in zip(small, mixed, large, strict=True):
        assert least < between == (least + most) / 2


@pytest.mark.parametrize(
    ("method", "said"), [("fbgemm_fp8", "which has no backward pass"), ("unheard_of", "cannot load here")]
)
def test_a_format_that_cannot_be_trained_is_refused(method, said, tmp_path):
    model = config_only(tmp_path, "llama", quantization_config={"quant_method": method})
    with pytest.raises(InputError, match=f"quantised as {method}, .*{said}"):
        checked_shape(tmp_path, model)


def test_gpt_oss_in_mxfp4_is_unpacked_and_trains(tmp_path):
    model = save_tiny_model(tmp_path / "model", "gpt_oss", quantization_config={"quant_method": "mxfp4"})
    tensors = safetensors.torch.load_file(model / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0x22, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 127 - 6, dtype=torch.uint8)
    safetensors.torch.save_file(tensors, model / "model.safetensors")
    checked_shape(tmp_path, model)
    learner = make_learner(model, dtype="bfloat16")
    assert (learner.policy.model.model.layers[0].mlp.experts.down_proj == 2**-6).all()  # 0x2 stands for 1
    learner.accumulate(groups_and_their_turns()[0][1:])
    assert learner.update(1, 1e-3).applied


@pytest.mark.scale
def test_experts_that_are_trained_in_full_compute_in_bfloat16(tmp_path):
    model, products = save_tiny_model(tmp_path, "qwen3_moe"), set()
    exact, rough = (make_learner(model, tuning="full", dtype=dtype) for dtype in ("float32", "bfloat16"))
    for layer in rough.policy.model.model.layers:
        layer.mlp.experts.act_fn.register_forward_hook(lambda _, inputs, __: products.add(inputs[0].dtype))
    rounds = [groups_and_their_turns()[0]]
    assert relative_error(gradients(rough, rounds), gradients(exact, rounds)) < 0.3
    assert products == {torch.bfloat16}
