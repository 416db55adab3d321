"""`judgeloop launch hf-jobs` against the Hub's stand-in. The job's command runs for real."""

import io
import json
import os
import shutil
import subprocess
import tarfile
import venv
from types import SimpleNamespace

import pytest

from judgeloop.launch.hf_jobs import archive
from judgeloop.launch.hf_jobs.launcher import launch
from judgeloop.launch.hf_jobs.requirements import extras
from judgeloop_common.errors import InputError, UnavailableError
from judgeloop_common.recipe import Recipe, load_recipe
from tests.deploy.hub import READ_TOKEN, TOKEN, Hub, Repo
from tests.deploy.namespace import ROOT
from tests.support.provider import Provider
from tests.support.runs import write_recipe
from tests.support.services import judgeloop

pytestmark = pytest.mark.deploy

KEY = "sk-judge-0123456789"
REPO = "ada/judgeloop-jobs"
GRADER = """
from pathlib import Path
import iniconfig
from letters import share

def score(response):
    return share(response, Path(__file__).with_name("vowels.txt").read_text())
"""
LETTERS = "def share(text, wanted):\n    return sum(map(text.count, wanted)) / (len(text) + 1)\n"


@pytest.fixture
def user(tiny_model, tmp_path, monkeypatch):
    project = tmp_path / "project"
    shutil.copytree(tiny_model, project / "tiny")
    files = {
        "grader.py": GRADER,
        "letters.py": LETTERS,
        "vowels.txt": "aeiou",
        "needs.txt": "iniconfig # a note\n",
    }
    for name, text in files.items():
        (project / name).write_text(text)
    parts = {
        "own": {"grader": "python", "file": "grader.py"},
        "asked": {"grader": "rubric", "criteria": ["Good."]},
    }
    recipe = write_recipe(
        project,
        "./tiny",
        judge={"tasks": {"task": {"grader": "weighted", "parts": parts}}},
        train={"steps": 2, "max_staleness": 1},
        hf_jobs={"flavor": "cpu-basic", "requirements": "needs.txt"},
    )
    recipe.write_text(recipe.read_text() + "launch_files: [vowels.txt]\n")
    with Hub() as hub, Provider(key=KEY) as provider:
        hub.capture(monkeypatch, tmp_path / "hf-home")
        keys = {
            "JUDGE_API_KEY": KEY,
            "JUDGE_API_BASE": provider.url,
            "JUDGE_MODEL": "m",
            "OPENAI_API_KEY": "x",
        }
        for name, value in keys.items():
            monkeypatch.setenv(name, value)
        yield SimpleNamespace(project=project, recipe=recipe, hub=hub, provider=provider)


def submit(user, *arguments):
    result = judgeloop("launch", "hf-jobs", user.recipe, *arguments, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_job(user, image, folder):
    """As the Hub would: the command in an empty folder, with only its own variables and a Python."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    job = user.hub.jobs[-1]
    env = {name: value for name, value in os.environ.items() if name.startswith(("PIP_", "SSL_"))}
    env |= user.hub.env(folder / ".hf") | {"HF_TOKEN": "", "HOME": str(folder), "OMP_NUM_THREADS": "1"}
    env |= {"PATH": f"{image}/bin", "PIP_CONSTRAINT": str(ROOT / "constraints.txt")}
    env |= job["environment"] | job["secrets"]
    result = subprocess.run(job["command"], cwd=folder, env=env, capture_output=True, text=True)
    job["status"]["stage"] = "ERROR" if result.returncode else "COMPLETED"
    print(result.stdout[-3000:], result.stderr[-3000:])
    return result.returncode, result.stdout + result.stderr


def mirrored(user, name):
    (content,) = [text for path, text in user.hub.repos[REPO].files.items() if path.split("/", 2)[-1] == name]
    return [json.loads(line) for line in content.splitlines()] if name.endswith("l") else json.loads(content)


def test_a_job_trains_and_uploads_and_the_next_resumes_from_the_mirror_alone(user, tmp_path):
    image, disk = tmp_path / "image", tmp_path / "disk"
    venv.create(image, with_pip=True)
    dry = submit(user, "--dry-run")
    assert (user.hub.jobs, user.hub.repos) == ([], {})
    assert "would cost 12.00 USD" in dry and "the job's own machine" in dry and KEY not in dry

    submit(user, "hf_jobs.flavor=l40sx1")  # which this machine lacks, so the run fails while it starts
    code, output = run_job(user, image, disk)
    assert (code, "==> rollout.log <==" in output, "device `cuda`" in output) == (2, True, True)
    user.hub.jobs.clear()

    submit(user)
    (job,) = user.hub.jobs
    assert all(word in dry for word in job["command"][3:])
    assert (job["dockerImage"], job["timeoutSeconds"], job["schedulingTimeoutSeconds"]) == (
        "python:3.12",
        14400,
        1800,
    )
    assert job["secrets"].keys() == {"HF_TOKEN", "JUDGE_API_KEY", "JUDGE_API_BASE", "JUDGE_MODEL"}
    assert not any(secret in json.dumps(job | {"secrets": None}) for secret in (KEY, TOKEN))
    assert "Wait for it, or cancel it" in judgeloop("launch", "hf-jobs", user.recipe).stderr
    user.project.rename(tmp_path / "away")
    assert run_job(user, image, disk)[0] == 0
    (tmp_path / "away").rename(user.project)
    assert mirrored(user, "summary.json")["status"] == "finished"
    first = mirrored(user, "metrics.jsonl")
    assert [line["step"] for line in first] == [1, 2]

    assert "step 2 is restored from" in submit(user, "train.steps=4")
    assert run_job(user, image, disk)[0] == 0
    assert [start["from_step"] for start in mirrored(user, "manifest.json")["starts"]] == [0, 2]
    assert (mirrored(user, "metrics.jsonl")[:2], len(mirrored(user, "metrics.jsonl"))) == (first, 4)
    assert any(name.endswith("/adapter/adapter_model.safetensors") for name in user.hub.repos[REPO].files)

    # A failure is uploaded too. This one comes when the run has 60 more verdicts.
    submit(user, "train.steps=100")
    calls = user.provider.calls

    def revoke_key(_):
        if user.provider.calls > calls + 60:
            user.provider.key = "another"

    user.provider.reply = revoke_key
    assert run_job(user, image, disk)[0] == 2
    assert (mirrored(user, "summary.json")["status"], len(mirrored(user, "metrics.jsonl")) > 4) == (
        "failed",
        True,
    )

    user.provider.key, user.provider.reply = KEY, None
    submit(user, "train.steps=100000", "hf_jobs={timeout: 4m, checkpoint_margin_seconds: 60}")
    assert run_job(user, image, disk)[0] == 75
    summary = mirrored(user, "summary.json")
    assert "Stopped by SIG" in summary["reason"]
    files = user.hub.repos[REPO].files
    assert any(f"/global_step_{summary['step']}/" in name for name in files)
    for name, content in files.items():
        if name.endswith(".tar.gz"):
            with tarfile.open(fileobj=io.BytesIO(content)) as carried:
                content = b"".join(carried.extractfile(member).read() for member in carried)
        assert KEY.encode() not in content and TOKEN.encode() not in content
    assert user.hub.repos[REPO].private


def test_a_job_installs_bitsandbytes_only_if_it_is_used(user):
    for change in ("model.quantization=nf4", "train.optimizer=adamw8bit"):
        assert extras(load_recipe(Recipe, user.recipe, [change])) == ["train", "quantize"]
    assert extras(load_recipe(Recipe, user.recipe)) == ["train"]


def test_a_job_that_would_fail_is_not_submitted(user, monkeypatch):
    def refusal(*overrides, kind=InputError):
        with pytest.raises(kind) as raised:
            launch(load_recipe(Recipe, user.recipe, overrides), dry_run=False)
        return str(raised.value)

    for change, cause in {
        "hf_jobs.flavor=null": "one of: cpu-basic",
        "hf_jobs.image=''": "hf_jobs.image",
        "hf_jobs.timeout=5m": "longer than `checkpoint_margin_seconds`",
        "hf_jobs.namespace=eve": "no write access under eve",
        "hf_jobs.requirements=null": "imports iniconfig, which the job would lack",
        "hf_jobs.secret_variables=[UNSET]": "is not set",
        "rollout.engine=vllm": "needs a GPU",
        "train.nodes=2": "A job is one machine",
        "rollout={engine: vllm, vllm: {command: [/opt/vllm]}}": "will have no `/opt/vllm`",
        "mirror=file:///somewhere": "does not last",
        "mirror=hf://datasets/eve/runs/a": "cannot create",
        "data.train=lost.jsonl": "no data file",
        "judge.tasks.task.parts.own.function=other": "other",
    }.items():
        assert cause in refusal(change)
    assert "needs 5 GPUs, and the flavor a100x4 has 4" in refusal(
        "hf_jobs.flavor=a100x4", "train.ranks_per_node=5"
    )
    for line, cause in {"pydantic==1.10": "judgeloop needs", "-e .": "line 2: write one package"}.items():
        (user.project / "bad.txt").write_text(f"iniconfig\n{line}\n")
        assert cause in refusal(f"hf_jobs.requirements={user.project}/bad.txt")
    with monkeypatch.context() as patch:
        patch.setattr(archive, "MAX_BYTES", 100_000)
        assert "model.safetensors. Put it on the Hub" in refusal()
        patch.setenv("HF_TOKEN", READ_TOKEN)
        assert "Check HF_TOKEN" in refusal()
        patch.delenv("HF_TOKEN")
        assert "hf auth login" in refusal()
    assert user.hub.repos == {}
    user.hub.repos[REPO] = Repo(private=False)
    assert "is public" in refusal()
    user.hub.refuse = lambda method, path: 503
    assert "again later" in refusal(kind=UnavailableError)
    assert (user.hub.jobs, user.hub.repos[REPO].files) == ([], {})
