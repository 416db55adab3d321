"""A researcher's whole job, from ABForge's raw rows to a comparison, with the recipe that is shipped."""

import json
import subprocess
import threading
from pathlib import Path

import psutil
import pytest

from tests.support.models import save_tiny_model
from tests.support.provider import Provider
from tests.support.services import COMMAND, wait_for

SHIPPED = Path(__file__).parents[2] / "recipes/abforge/both.yaml"
RUN = Path("runs/small")


def read(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()] if Path(path).exists() else []


@pytest.mark.story
def test_prepare_check_train_kill_resume_extend_merge_infer_eval_compare(
    cli, write, raw_row, tmp_path, monkeypatch
):
    raw = write("raw.jsonl", [raw_row(number) for number in range(6)])
    tasks = ("abforge_task1", "abforge_task2")
    for task in tasks:
        cli("prepare", task, raw, "--out", task, "--val-rows", 2)
    small = {
        "extends": str(SHIPPED),
        "model": {"name": str(save_tiny_model(tmp_path / "base"))},
        "data": {split: [f"{task}/{split}.parquet" for task in tasks] for split in ("train", "val")},
        "rollout": {"engine": "embedded", "max_new_tokens": 8},
        "train": {
            "prompts_per_step": 2,
            "group_size": 4,
            "learning_rate": 0.01,
            "max_staleness": 0,
            "save_every": 1,
        },
    }
    recipe, killed = write("small.yaml", small), threading.Event()

    def latency(_):
        """The judge falls silent after step 2, so that the kill finds the run in the middle of step 3."""
        return 600 if len(read(RUN / "metrics.jsonl")) >= 2 and not killed.is_set() else 0

    with Provider(latency) as provider:
        monkeypatch.setenv("JUDGE_API_BASE", provider.url)
        monkeypatch.setenv("JUDGE_MODEL", "judge")
        assert "4, each of 2 prompts x 4 samples" in cli("check", recipe)
        assert provider.calls == 2

        with subprocess.Popen([*COMMAND, "run", recipe]) as first:
            try:
                wait_for(lambda: first.poll() is not None or len(read(RUN / "metrics.jsonl")) >= 2)
                assert first.poll() is None
                family = psutil.Process(first.pid).children(recursive=True)
                for process in family:
                    process.suspend()
                for process in family:
                    process.kill()
            finally:
                first.kill()
        psutil.wait_procs(family, timeout=60)
        killed.set()
        before = read(RUN / "metrics.jsonl")
        assert 2 <= len(before) < 4

        assert "finished at step 4 of 4" in cli("run", recipe)
        assert "finished at step 8 of 8" in cli("run", recipe, "train.epochs=2")
        steps = read(RUN / "metrics.jsonl")
        assert steps[: len(before)] == before
        assert [(step["step"], step["epoch"]) for step in steps] == [(n + 1, n // 4) for n in range(8)]
        assert any(step["grad_norm"] > 0 for step in steps)

        cli("merge", RUN, "--out", "merged")
        cli("infer", recipe, "--out", "base.jsonl")
        cli("infer", recipe, "--model", "merged", "--out", "merged.jsonl")
        base, merged = (
            {line["key"]: line["response"] for line in read(f"{name}.jsonl")[1:]}
            for name in ("base", "merged")
        )
        assert base.keys() == merged.keys()
        assert base != merged
        assert cli("eval", recipe, "base.jsonl", "merged.jsonl").count("(4 scored)") == 2

    *_, overall = results = json.loads(cli("compare", "base.scores.jsonl", "merged.scores.jsonl", "--json"))[
        "results"
    ]
    assert {result["task"] for result in results} == {*tasks, "(all)"}
    base, merged = (
        sum(line["score"] for line in read(f"{name}.scores.jsonl")[1:]) / 4 for name in ("base", "merged")
    )
    assert overall["rows"] == 4
    assert abs(overall["difference"] - (merged - base)) < 1e-9
    assert "EMA at step 8" in cli("compare", RUN, "--step", 8)
