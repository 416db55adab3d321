import asyncio
import json
import re
from pathlib import Path

import pytest

from judgeloop.sweep.grid import split_overrides
from judgeloop_common.errors import InputError, UnavailableError
from judgeloop_common.recipe import Recipe, load_recipe
from judgeloop_store.run.manifest import record_start
from tests.support import services
from tests.support.provider import Provider
from tests.support.runs import read_json, write_recipe


def test_values_are_split_only_outside_brackets_and_quotes():
    shared, runs = split_overrides(
        ["a.args=[x, y]", "a.text='one, two'", "b.lora={rank: 8, alpha: 1},{rank: 4}", 'c.say=it\'s,"a, b"']
    )
    assert shared == ["a.args=[x, y]", "a.text='one, two'"]
    assert [run.overrides for run in runs[:2]] == [
        ["b.lora={rank: 8, alpha: 1}", "c.say=it's"],
        ["b.lora={rank: 8, alpha: 1}", 'c.say="a, b"'],
    ]
    assert len({run.name for run in runs}) == 4


def test_a_folders_name_is_plain_and_does_not_depend_on_the_other_runs():
    def names(*arguments):
        return [run.name for run in split_overrides(arguments)[1]]

    assert names("train.seed=0,1", "train.learning_rate=1e-5,2")[0] == "learning_rate-1e-5_seed-0"
    assert "learning_rate-1e-5_seed-0" in names("train.learning_rate=3,1e-5", "train.seed=5,0")
    odd = names("model.name=../a/b,../a-b,..,a/B,a/b")
    assert len({name.lower() for name in odd}) == 5 and all(Path(name).name == name for name in odd)


@pytest.fixture
def recipe(write):
    data = {"train": "rows.jsonl", "val": "val.jsonl"}
    return write("r.yaml", {"model": {"name": "lab/a"}, "data": data, "mirror": "s3://bucket/r"})


@pytest.fixture
def finish(write):
    """Leave a finished run's files, whose last validation has this reward."""

    def finish(recipe, reward, best=0.0, val="v1"):
        recipe.run_dir.mkdir(parents=True, exist_ok=True)
        record_start(recipe, {"train": "d1", "val": val}, {"t": "g1"}, from_step=0, total_steps=2)
        rewards = enumerate([0, best, reward])
        write(
            recipe.run_dir / "validation.jsonl",
            [{"step": s, "reward_mean": r, "samples": 1} for s, r in rewards],
        )
        write(recipe.run_dir / "summary.json", [{"format_version": 1, "status": "finished", "step": 2}])

    return finish


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["train.seed=1"], "several values"),
        (["train.seed=1,1"], "same one twice"),
        (["train.seed=1,2", "train.learning_rate=1e-5,-1"], "greater than 0"),
        (["run_dir=a,b"], "cannot be swept"),
        ([f"train.{key}=1,2,3,4,5,6,7" for key in ("seed", "steps", "nodes")], "343 runs"),
    ],
)
def test_a_wrong_sweep_starts_nothing(cli, recipe, arguments, problem):
    with pytest.raises(InputError, match=problem):
        cli("sweep", recipe, *arguments)
    assert not Path("runs").exists()


def test_a_sweep_goes_on_after_a_failure_but_not_after_a_signal(cli, recipe, finish, monkeypatch):
    started, faults = [], {}

    def run_locally(path, overrides):
        started.append(run := load_recipe(Recipe, path, overrides))
        if fault := faults.pop(run.run_dir.name, None):
            raise fault
        finish(run, run.train.learning_rate + run.train.seed / 10, best=0.9 - run.train.learning_rate)

    monkeypatch.setattr("judgeloop.run.local.run_locally", run_locally)
    monkeypatch.setattr("judgeloop.check.checks.check_recipe", lambda recipe, runs_here: None)
    command = ["sweep", recipe, "train.learning_rate=0.1,0.5", "train.seed=0,2", "train.steps=2"]
    stopped = UnavailableError("Stopped by SIGINT.")
    stopped.__context__ = asyncio.CancelledError()
    faults.update(
        {"learning_rate-0.1_seed-2": stopped, "learning_rate-0.5_seed-0": UnavailableError("Memory")}
    )
    with pytest.raises(UnavailableError, match="SIGINT"):
        cli(*command)
    with pytest.raises(UnavailableError, match=r"1 of 4 runs failed.*\n  learning_rate-0.5_seed-0: Memory"):
        cli(*command)
    said = cli(*command)
    assert len(started) == 6 and said.count("finished already") == 3
    assert {run.judge.cache for run in started} == {Path("runs/r-sweep/verdicts.sqlite").resolve()}
    assert started[0].mirror == "s3://bucket/r/learning_rate-0.1_seed-0"
    assert [line.split() for line in said.splitlines()[-2:]] == [
        ["1", "2", "0.6000", "0.1000", "train.learning_rate=0.5"],
        ["2", "2", "0.2000", "0.1000", "train.learning_rate=0.1"],
    ]
    ranking = json.loads(cli("compare", "runs/r-sweep", "--by", "validation", "--json"))
    assert [run["value"] for run in ranking["results"]] == pytest.approx([0.7, 0.5, 0.3, 0.1])
    assert ranking["settings"][ranking["results"][0]["run"]] == {"train.seed": 2, "train.learning_rate": 0.5}


def test_each_run_is_handed_to_the_launcher_with_places_of_its_own(cli, recipe, monkeypatch, tmp_path):
    given = []
    monkeypatch.setattr("judgeloop.launch.slurm.launcher.launch", lambda _, run, **options: given.append(run))
    said = cli(
        "sweep", recipe, "train.seed=0,1", "slurm.scratch=scratch", "discovery=found", "--launch=slurm"
    )
    assert all(run.run_dir.is_relative_to(tmp_path / "scratch") for run in given)
    assert [len({getattr(run, key) for run in given}) for key in ("run_dir", "discovery", "mirror")] == [
        2
    ] * 3
    assert given[0].judge.cache == given[1].judge.cache and "To rank them later" in said


def test_runs_of_an_algorithm_that_was_edited_are_not_pooled_as_seeds(cli, recipe, finish):
    for seed, name in enumerate("ab"):
        Path("mine.py").write_text(f"SCALE = {seed}\n")
        changes = [f"run_dir={name}", f"train.seed={seed}", "algorithm.file=mine.py"]
        finish(load_recipe(Recipe, recipe, changes), 0.5)
    assert len(set(re.findall(r"mine.py@\w+", cli("compare", "a", "b", "--by=validation")))) == 2


def test_a_preset_is_shown_without_its_own_keys_and_other_validation_rows_are_refused(cli, recipe, finish):
    for name, *overrides in [["a", "algorithm.preset=grpo"], ["b", "algorithm={preset: dapo, kl_coef: 0.5}"]]:
        finish(load_recipe(Recipe, recipe, [f"run_dir={name}", *overrides]), 0.5)
    assert cli("compare", "a", "b", "--by=validation").endswith(
        "algorithm.preset=dapo algorithm.kl_coef=0.5\n"
    )
    finish(load_recipe(Recipe, recipe, ["run_dir=c"]), 0.5, val="v2")
    with pytest.raises(InputError, match="validated on different data"):
        cli("compare", "a", "c", "--by=validation")


@pytest.mark.slow
def test_real_runs_share_their_verdicts_and_are_not_trained_twice(tiny_model, tmp_path):
    with Provider() as provider:
        task = {"grader": "rubric", "criteria": ["It is kind.", "It is short."]}
        judge = {"backend": {"url": provider.url, "model": "m"}, "tasks": {"task": task}}
        recipe = write_recipe(
            tmp_path, tiny_model, judge=judge, train={"steps": 2, "deterministic": True, "max_staleness": 0}
        )
        command = ["sweep", recipe, "train.learning_rate=1e-2,1e-3"]
        first, second = (services.judgeloop(*command, timeout=900) for _ in range(2))
    print(first.stdout)
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert second.stdout.count("finished already") == 2 and "train.learning_rate=0.001" in second.stdout
    runs = [tmp_path / "run" / f"learning_rate-{rate}" for rate in ("1e-2", "1e-3")]
    assert [read_json(run / "summary.json")["status"] for run in runs] == ["finished"] * 2
    untrained = [(run / "rollouts/val_000000.jsonl").read_text() for run in runs]
    assert ['"calls":1' in text.replace(" ", "") for text in untrained] == [True, False]
