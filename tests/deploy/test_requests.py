"""What the launchers ask a cluster for, and what they notice that a job will lack."""

import os
import subprocess

import pytest

from judgeloop.launch.hf_jobs.requirements import extras
from judgeloop.launch.kubernetes.workloads import workloads
from judgeloop.launch.logins import missing_logins
from judgeloop.launch.remote import cuda_overrides
from judgeloop.launch.slurm.jobs import plan_jobs, with_memory
from judgeloop.launch.slurm.scripts import Scripts
from judgeloop.launch.variables import needed_variables
from judgeloop_common.recipe import Recipe, load_recipe
from tests.support.runs import write_recipe

ASKED = {"grader": "rubric", "criteria": ["It is kind."]}


@pytest.fixture
def load(tmp_path):
    path = write_recipe(tmp_path, "lab/tiny", judge={"tasks": {"task": ASKED}})
    return lambda *overrides: load_recipe(Recipe, path, overrides)


def test_every_model_on_auto_is_pinned_to_cuda(tmp_path):
    embedded, reward = {"kind": "embedded", "model": "a/b"}, {"grader": "reward_model", "model": "a/c"}
    tasks = {
        "default": ASKED,
        'v1.2 "é"': reward,
        "own": ASKED | {"backend": embedded | {"model": "a/own"}},
        "mixed": {
            "grader": "weighted",
            "backend": embedded | {"model": "a/outer"},
            "parts": {"asked": ASKED, "reward": reward | {"model": "a/part"}},
        },
        "chosen": reward | {"model": "a/cpu", "device": "cpu"},
    }
    path = write_recipe(tmp_path, "lab/tiny", judge={"backend": embedded, "tasks": tasks})
    pinned = load_recipe(Recipe, path, cuda_overrides(load_recipe(Recipe, path)))
    devices = {backend.model: backend.device for backend in pinned.judge.backends}
    assert devices == dict.fromkeys(["a/b", "a/c", "a/own", "a/outer", "a/part"], "cuda") | {"a/cpu": "cpu"}
    assert (pinned.model.device, cuda_overrides(pinned)) == ("cuda", [])


def test_a_run_starts_only_the_services_that_its_algorithm_uses(load, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-key")
    monkeypatch.setenv("JUDGE_MODEL", "m")
    assert "OPENAI_API_KEY" in needed_variables(load())
    recipe = load("algorithm.preset=sft", "rollout.engine=vllm")
    assert (
        [job.role for job in plan_jobs(recipe)] == [pods.service for pods in workloads(recipe)] == ["trainer"]
    )
    assert (extras(recipe), "OPENAI_API_KEY" in needed_variables(recipe)) == (["train"], False)
    recipe = load("algorithm={preset: distill, teacher: lab/large}")
    assert [job.role for job in plan_jobs(recipe)] == ["rollout", "trainer"]
    assert [pods.service for pods in workloads(recipe)] == ["trainer", "rollout"]


def test_slurm_jobs_ask_for_the_estimate_unless_the_user_has_asked(load, monkeypatch):
    def memory(*overrides):
        recipe, estimates = load(*overrides), {"trainer": 70, "rollout": 12}
        return [with_memory(job, recipe, estimates).resources.memory for job in plan_jobs(recipe)]

    assert memory() == [None, "12G", "70G"]
    assert memory("slurm.one_allocation=true", "rollout.replicas=2") == ["94G"]
    assert memory("slurm.trainer.memory=1T", "slurm.rollout.options=[--mem-per-gpu=9G]") == [None, None, "1T"]
    monkeypatch.setenv("SBATCH_MEM_PER_CPU", "8G")
    assert memory() == [None] * 3


def test_kernels_are_compiled_into_a_private_folder_of_the_node(load, tmp_path):
    def triton_cache():
        command = [
            "bash",
            "-c",
            script,
            "python.sh",
            "-Sc",
            "import os; print(os.environ['TRITON_CACHE_DIR'])",
        ]
        return subprocess.check_output(
            command, env=os.environ | {"SLURM_TMPDIR": str(node)}, text=True
        ).strip()

    (node := tmp_path / "node").mkdir()
    script = Scripts(load(), "name", tmp_path, []).python(tmp_path / "scratch", tmp_path)
    folder = node / f"judgeloop-kernels-{os.getuid()}"
    assert triton_cache() == triton_cache() == f"{folder}/triton"
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.rmdir()
    folder.symlink_to(tmp_path)
    script = f"export TMPDIR={tmp_path}\n{script}"
    assert triton_cache().startswith(f"{tmp_path}/tmp.")


@pytest.mark.parametrize(
    ("override", "name", "value"),
    [
        ("tracking.wandb.project=p", "WANDB_API_KEY", "key"),
        ("tracking.wandb.project=p", "WANDB_MODE", "offline"),
        ("mirror=s3://bucket/run", "AWS_SECRET_ACCESS_KEY", "key"),
        (
            "judge.backend={auth: entra, model: m, url: 'https://a.openai.azure.com'}",
            "AZURE_CLIENT_SECRET",
            "key",
        ),
    ],
)
def test_a_login_is_missing_until_its_variable_goes_along(load, monkeypatch, override, name, value):
    for unset in ("WANDB_API_KEY", "WANDB_MODE", name):
        monkeypatch.delenv(unset, raising=False)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    recipe = load(override)
    assert len(list(missing_logins(recipe, needed_variables(recipe), "names"))) == 1
    monkeypatch.setenv(name, value)
    assert list(missing_logins(recipe, needed_variables(recipe), "names")) == []
