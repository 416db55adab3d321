"""What `check` says of this machine's GPUs, through pynvml."""

import json
import sys
from dataclasses import replace

import pytest
import torch

from judgeloop.check import hardware
from judgeloop.check.memory import MemoryEstimate
from judgeloop.check.report import Report
from judgeloop_common.errors import InputError
from judgeloop_common.process.vllm_server import start_vllm
from judgeloop_common.recipe import Recipe, load_recipe
from judgeloop_common.recipe.vllm import VllmLaunch
from tests.support.nvml import install_gpus
from tests.support.runs import write_recipe

GIB = 2**30
NEEDS = MemoryEstimate(
    learner_gpu=60 * GIB,
    learner_gpu_least=30 * GIB,
    rollout_gpu=16 * GIB,
    rollout_cache=256 * GIB,
    learner_main=GIB,
    rollout_main=GIB,
)


@pytest.fixture
def check(tmp_path, monkeypatch):
    path = write_recipe(tmp_path, "lab/model", rollout={"engine": "vllm"})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)

    def lines(*overrides, needs=NEEDS):
        report = Report()
        hardware.check_this_machine(load_recipe(Recipe, path, overrides), needs, report)
        return "\n".join(report.lines())

    return lines


def test_each_service_is_compared_with_its_own_part_of_its_own_gpus(check, monkeypatch):
    assert check() == ""
    install_gpus(monkeypatch, [80, 80])
    assert check() == "GPUs        trainer has 80.0 GiB on 0; rollout has 72.0 GiB on 1"
    assert "learner needs at least 32.6 GiB of a GPU, and has 32.0" in check("train.gpu_memory_share=0.4")

    install_gpus(monkeypatch, [16, 40])
    assert "learner needs" in check() and "Rollout needs" not in check()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-1,GPU-0")
    assert "Rollout needs" in check() and "learner needs" not in check()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert "trainer has 18.0 GiB on 1; rollout has 18.0 GiB on 1" in check()
    assert "needs 2 GPUs, and this machine has 1" in check("train.ranks_per_node=2")
    assert "of main memory together" in check(needs=replace(NEEDS, learner_main=2**50))

    install_gpus(monkeypatch, [None])
    assert check() == ""


def test_idle_gpus_are_named_unless_the_run_wants_none(check, monkeypatch):
    install_gpus(monkeypatch, [80] * 4)
    assert "leaves 2 of the 4 GPUs of this machine idle" in check()
    assert "Warning" not in check("train.ranks_per_node=2", "rollout.replicas=2")
    assert check("model.device=cpu", "rollout.engine=embedded") == ""


def test_a_driver_that_is_too_old_is_an_error_unless_the_cpu_can_stand_in(check, monkeypatch):
    install_gpus(monkeypatch, [80, 80], driver="550.54.15", cuda=12040)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for overrides in ([], ["rollout.engine=embedded", "model.device=cuda"]):
        with pytest.raises(InputError, match=r"needs driver 580 or later, and this machine has 550\.54\.15"):
            check(*overrides)
    assert "`device: auto` is the CPU" in check("rollout.engine=embedded")
    for built_for, cause in (("12.8", "torch.cuda.init"), (None, "built without CUDA")):
        monkeypatch.setattr(torch.version, "cuda", built_for)
        with pytest.raises(InputError, match=cause):
            check()


def test_a_missing_c_compiler_is_named(check, monkeypatch):
    install_gpus(monkeypatch, [80, 80])
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    assert "need a C compiler" in check()
    assert "compiler" not in check("rollout.engine=embedded")


def test_a_local_judge_counts_in_main_memory(tiny_model, tmp_path):
    asked = {"grader": "rubric", "criteria": ["It is kind."]}
    path = write_recipe(tmp_path, "lab/model", judge={"tasks": {"task": asked}})

    def judge(backend):
        return hardware.main_memory(load_recipe(Recipe, path, [f"judge.backend={backend}"]), NEEDS).get(
            "judge"
        )

    assert judge("{kind: openai}") is None
    assert judge("{kind: vllm, model: m, vllm: {tensor_parallel: 2}}") == 18 * GIB
    weights = judge(f"{{kind: embedded, model: {tiny_model}, device: cpu}}") - 6 * GIB
    assert 0.4 < weights / (tiny_model / "model.safetensors").stat().st_size <= 1


async def test_vllm_on_a_gpu_chooses_its_own_threads_and_compiles_no_sampler(monkeypatch):
    async def variables(**env):
        script = "import json, os, sys; sys.exit('Error: ' + json.dumps([*map(os.environ.get, {!r})]))"
        names = ["OMP_NUM_THREADS", "VLLM_USE_FLASHINFER_SAMPLER"]
        launch = VllmLaunch(command=[sys.executable, "-S", "-c", script.format(names)], env=env)
        with pytest.raises(Exception, match="Error: ") as raised:
            async with start_vllm(launch, "model", []):
                pass
        return json.loads(str(raised.value).rpartition("Error: ")[2])

    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    assert await variables() == ["8", None]
    install_gpus(monkeypatch, [80])
    assert await variables() == [None, "0"]
    assert await variables(OMP_NUM_THREADS="2") == ["2", "0"]
