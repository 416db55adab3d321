"""What release 177173f stored opens and resumes, and a seeded run still has that release's losses."""

import os
import shutil
from pathlib import Path

import pytest

from judgeloop_common.recipe import Recipe, load_recipe
from judgeloop_judge.judge import Judge
from judgeloop_store.run.manifest import grader_hashes
from judgeloop_trainer.collect.episode_runner import environment_hashes
from judgeloop_trainer.environments import make_environment
from tests.judge.harness import Asker
from tests.support.provider import Provider
from tests.support.runs import read_json, read_lines, run, step_logs, tree_hashes
from tests.support.services import judgeloop

STORED = Path(__file__).with_name("177173f")
LOSSES = read_json(STORED / "losses.json")


@pytest.fixture
def project(tmp_path):
    """A copy of the stored project, as if it had always been at this path."""
    folder = shutil.copytree(STORED, tmp_path / "project")
    for path in folder.rglob("*"):
        if path.suffix in (".json", ".jsonl", ".yaml") and path.name != "adapter_config.json":
            path.write_bytes(path.read_bytes().replace(b"/srv/project", bytes(folder)))
    # An outputs file knows its weights by the adapter's files and the model's time, which git forgets.
    os.utime(folder / "model/model.safetensors", (1798528117, 1798528117))
    return folder


@pytest.fixture
def provider(monkeypatch):
    with Provider() as provider:
        for name in ("http_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, provider.root)
        yield provider


def succeeds(*arguments):
    done = judgeloop(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_same_losses(steps, stored):
    for name, values in stored.items():
        expected = [value if value is None else pytest.approx(value, rel=1e-3, abs=1e-5) for value in values]
        assert [step.get(name) for step in steps] == expected, name


@pytest.mark.parametrize("name", ["every_kind.yaml", "every_kind.resolved.yaml"])
def test_every_grader_and_environment_knows_its_released_hash(project, name):
    """If this fails, a run of that kind can no longer resume. See judgeloop_common.corrections."""
    recipe = load_recipe(Recipe, project / name)
    environments = {name: make_environment(config) for name, config in recipe.environments.items()}
    hashes = grader_hashes(task.info for task in Judge(recipe.judge).tasks.values())
    hashes |= environment_hashes(recipe, environments)
    for kind, released in read_json(STORED / "hashes.json")[name].items():
        assert released in (hashes[kind].current, *hashes[kind].corrections), kind


async def test_cached_verdicts_are_used_again(project, provider):
    ask = Asker(load_recipe(Recipe, project / "recipe.yaml").judge)
    scores = read_lines(project / "answers.scores.jsonl")[1:]
    answers = {line["row"]: line for line in read_lines(project / "answers.jsonl")[1:]}
    async with ask.judge.running():
        for scored in scores:
            answer = answers[scored["row"]]
            verdict = await ask(answer["response"], prompt=answer["prompt"], reference=answer["reference"])
            assert verdict.components["polite"] == scored["components"]["polite"]
    assert (len(scores), provider.calls) == (3, 0)


def test_the_killed_run_opens_whole(project):
    succeeds("report", project / "run", "--samples-csv", project / "samples.csv")
    assert (project / "samples.csv").read_text().count('"train"') == 28
    logged = [sum(len(group.samples) for group in log.groups.values()) for log in step_logs(project / "run")]
    assert logged == [8, 8, 8, 4]


def tear_last_line(path):
    path.write_bytes(path.read_bytes()[:-40])


def test_a_scores_file_resumes(project, provider):
    for name in ("answers.jsonl", "answers.scores.jsonl"):  # as stored, since one holds the other's hash
        shutil.copy(STORED / name, project)
    tear_last_line(project / "answers.scores.jsonl")
    assert "(3 scored)" in succeeds("eval", project / "recipe.yaml", project / "answers.jsonl")
    scores = [
        {line["row"]: line["score"] for line in read_lines(folder / "answers.scores.jsonl") if "row" in line}
        for folder in (project, STORED)
    ]
    assert scores[0] == scores[1]


@pytest.mark.story
def test_the_killed_run_and_its_outputs_resume(project, provider):
    recipe, answers = project / "recipe.yaml", project / "answers.jsonl"
    whole = read_lines(answers)
    tear_last_line(answers)
    succeeds("infer", recipe, "--model", project / "run/checkpoints/global_step_2", "--out", answers)
    *kept, redone = read_lines(answers)
    assert [*kept, redone] == [*whole[:-1], whole[-1] | {"original": {}, "token_ids": [19] * 12}]

    assert_same_losses(run(recipe), LOSSES["cispo"])
    first, resumed = read_json(project / "run/manifest.json")["starts"]
    assert resumed["from_step"] == 2
    assert bool(resumed["corrections"]) == (resumed["grader_hashes"] != first["grader_hashes"])


@pytest.mark.story
@pytest.mark.parametrize(
    ("name", "overrides"), [("cispo", []), ("gspo", ["algorithm={preset: gspo, kl_coef: 0.05}"])]
)
def test_a_seeded_run_has_the_stored_losses(project, provider, name, overrides):
    shutil.rmtree(project / "run")
    assert_same_losses(run(project / "recipe.yaml", *overrides), LOSSES[name])


CISPO_RESTATED = """
def advantages(samples):
    rewards = [sample.reward for sample in samples]
    return [reward - sum(rewards) / len(rewards) for reward in rewards]

def loss(inputs):
    ratio = (inputs.logprobs.detach() - inputs.sampler_logprobs).exp()
    return -ratio.clamp(max=5) * inputs.advantages * inputs.logprobs, {"ratio": ratio}
"""


@pytest.mark.slow
def test_a_file_that_restates_a_preset_has_its_stored_losses(project, provider):
    shutil.rmtree(project / "run")
    (project / "mine.py").write_text(CISPO_RESTATED)
    steps = run(project / "recipe.yaml", f"algorithm.file={project}/mine.py")
    assert_same_losses(steps, {name: LOSSES["cispo"][name] for name in ("loss", "grad_norm", "reward_mean")})
    assert [step["algorithm/ratio"] for step in steps] == pytest.approx([1] * 6, abs=1e-3)


@pytest.mark.story
def test_a_fork_of_the_killed_run_ends_with_the_adapter_of_its_resume(project, provider):
    recipe, parent = project / "recipe.yaml", project / "run"
    before = tree_hashes(parent)
    for step, source in ((3, "the checkpoint of step 2"), (1, "the start")):
        folder = project / f"fork-{step}"
        output = succeeds("run", recipe, f"run_dir={folder}", f"fork.run={parent}", f"fork.step={step}")
        assert f"step {step} of {parent}, rebuilt by replaying its log from {source}" in output
        assert "validation at step 0" not in output
        assert_same_losses(read_lines(folder / "metrics.jsonl"), LOSSES["cispo"])
    assert tree_hashes(parent) == before

    # The stored logprobs and checkpoint have another machine's rounding, which only this fork shares.
    (parent / "rollouts/step_000004.jsonl").unlink()
    run(recipe)
    weights = "adapter/adapter_model.safetensors"
    assert (project / "fork-3" / weights).read_bytes() == (parent / weights).read_bytes()
