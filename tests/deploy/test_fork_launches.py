"""What `check` says of a fork, and what the launchers carry of its parent: the run that 177173f made."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from judgeloop.check.checks import check_recipe
from judgeloop.launch.bundle import LaunchBundle
from judgeloop.launch.hf_jobs import launcher as hf_jobs
from judgeloop.launch.kubernetes import launcher as kubernetes
from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe, load_recipe
from judgeloop_store.mirror.mirror import Mirror
from judgeloop_store.run import manifest
from judgeloop_store.run.fork import inherit
from judgeloop_store.run.lock import exclusive
from tests.deploy.hub import Hub
from tests.support.runs import read_json, read_lines

STORED = Path(__file__).parents[1] / "released/177173f"
RECIPE = """
model: {name: ./model, lora: {rank: 8}}
data: {train: train.jsonl, val: val.jsonl, max_prompt_tokens: 128}
rollout: {max_new_tokens: 12}
judge: {tasks: {sums: {grader: regex, pattern: w}}}
train: {steps: 6, prompts_per_step: 2, group_size: 4}
fork: {run: run, step: 3}
"""
SECRET = "sk-0123456789abcdef"


@pytest.fixture
def path(tmp_path):
    """The fork's recipe, in a copy of the stored project."""
    project = shutil.copytree(STORED, tmp_path / "project")
    for file in (project / "run/manifest.json", project / "run/recipe.yaml"):
        file.write_text(file.read_text().replace("/srv/project", str(project)))
    (project / "mended.yaml").write_text(RECIPE)
    return project / "mended.yaml"


def begin(recipe):
    with exclusive(recipe.run_dir):
        inherit(recipe)


def test_check_says_where_a_fork_begins_and_refuses_other_rows(path):
    recipe, parent = load_recipe(Recipe, path), path.with_name("run")
    found = dict(check_recipe(recipe).findings)
    assert found["Fork"].startswith(f"step 3 of {parent}, rebuilt by replaying its log from the checkpoint")
    assert found["Steps"].endswith("3 are done")
    rows = path.with_name("train.jsonl")
    rows.write_text("".join(reversed(rows.read_text().splitlines(keepends=True))))
    with pytest.raises(InputError, match=r"does not fit its parent .*\n  data\.train: the rows of"):
        check_recipe(recipe)
    assert not recipe.run_dir.exists()


def test_a_bundle_has_only_what_the_fork_reads_and_no_secret_of_an_old_manifest(path, tmp_path):
    stored = read_json(path.with_name("run") / "manifest.json")
    stored["settings"]["rollout.vllm.args"] = ["--api-key", SECRET]
    (path.with_name("run") / "manifest.json").write_text(json.dumps(stored))
    bundle, job = LaunchBundle(load_recipe(Recipe, path), inputs=True), tmp_path / "job"
    carried = {name.removeprefix("parent/run/") for name in bundle.files if name.startswith("parent/")}
    assert {name for name in carried if not name.startswith("checkpoints/global_step_2/")} == {
        *("manifest.json", "metrics.jsonl", "validation.jsonl"),
        *("rollouts/step_000003.jsonl", "rollouts/val_000000.jsonl"),
    }
    for name, file in bundle.files.items():
        (job / name).parent.mkdir(parents=True, exist_ok=True)
        assert SECRET.encode() not in shutil.copy(file, job / name).read_bytes()
    (job / "recipe.yaml").write_text(bundle.recipe_text())
    shutil.rmtree(path.parent)
    there = load_recipe(Recipe, job / "recipe.yaml", [f"run_dir={job}/runs/fork"])
    begin(there)
    shutil.rmtree(job / "parent")
    assert dict(check_recipe(there).findings)["Fork"] == f"began at step 3 of {job}/parent/run"
    assert read_lines(there.run_dir / "metrics.jsonl") == read_lines(STORED / "run/metrics.jsonl")


@pytest.mark.deploy
def test_a_job_carries_the_parent_until_the_mirror_has_the_fork(path, tmp_path, monkeypatch, capsys):
    with Hub() as hub:
        hub.capture(monkeypatch, tmp_path / "hf-home")
        mirror = "hf://datasets/ada/runs/mended"
        recipe = load_recipe(Recipe, path, ["hf_jobs.flavor=cpu-basic", f"mirror={mirror}"])
        hf_jobs.launch(recipe, dry_run=True)
        assert "- parent/run/rollouts/step_000003.jsonl" in capsys.readouterr().out
        begin(recipe)
        manifest.record_start(recipe, {}, {}, from_step=2, total_steps=6)
        Mirror(mirror, recipe.run_dir).restore()
        Mirror(mirror, recipe.run_dir).push()
        for _ in ("with the parent", "without it"):
            hf_jobs.launch(recipe, dry_run=True)
            output = capsys.readouterr().out
            assert "step 3 is restored from" in output and "parent/" not in output
            shutil.rmtree(path.with_name("run"), ignore_errors=True)


@pytest.mark.deploy
def test_only_the_trainers_pod_mounts_the_parents_claim(path, capsys):
    settings = ["kubernetes={registry: localhost, claims: {first: /first}}", "fork.run=/first/run"]
    kubernetes.launch(load_recipe(Recipe, path, settings), check=True, dry_run=True)
    output = capsys.readouterr()
    assert "Only the cluster has /first/run" in output.err
    objects = list(yaml.safe_load_all(output.out))
    assert [item["kind"] for item in objects if "'claimName': 'first'" in repr(item)] == ["Job"]
    assert yaml.safe_load(objects[0]["data"]["recipe.yaml"])["fork"] == {"run": "/first/run", "step": 3}


@pytest.mark.deploy
def test_slurm_jobs_read_the_parent_where_it_is(path, tmp_path, controller):
    launch = ("launch", "slurm", path, f"slurm.scratch={tmp_path / 'scratch'}", "--dry-run")
    output = controller.judgeloop(*launch).stdout
    assert f"step 3 of {path.with_name('run')}, rebuilt" in output
    assert f"fork:\n  run: {path.with_name('run')}\n  step: 3" in output
    refused = controller.judgeloop(*launch, "fork.step=4", check=False)
    assert refused.returncode == InputError.exit_code and "Nothing was submitted" in refused.stderr
    assert "fork.step is 4, but the last step" in refused.stderr
