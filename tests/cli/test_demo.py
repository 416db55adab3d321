"""The demo itself, with its real models."""

from statistics import fmean

import pytest

from judgeloop.run.command import DEMO_RECIPE
from judgeloop_store.run.rollout_log import RolloutLog
from tests.support.runs import read_json
from tests.support.services import judgeloop

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def demo(tmp_path, *overrides):
    result = judgeloop("demo", f"run_dir={tmp_path}/run", *overrides, timeout=1700)
    assert result.returncode == 0, result.stderr
    return read_json(tmp_path / "run/summary.json")


def test_the_demo_learns_answers_that_name_the_problem_and_vary(tmp_path):
    summary = demo(tmp_path)
    assert summary["val_reward_after"] >= summary["val_reward_before"] + 0.3
    assert summary["alarms"] == []
    groups = RolloutLog.read(tmp_path / f"run/rollouts/val_{summary['step']:06d}.jsonl").groups.values()
    samples = [sample for group in groups for sample in group.in_order()]
    assert fmean(sample.verdict.components["forgets_the_problem"] for sample in samples) < 0.15
    assert len({sample.text.split(". ")[-1] for sample in samples}) >= 3


def test_without_its_repetition_rule_the_demo_raises_the_alarm(tmp_path):
    overrides = [f"run_dir={tmp_path}/run", "judge.tasks.support.parts.repetition.weight=0"]
    result = judgeloop("run", DEMO_RECIPE, *overrides, timeout=1700)
    assert result.returncode == 0, result.stderr
    assert "repetition" in read_json(tmp_path / "run/summary.json")["alarms"]
