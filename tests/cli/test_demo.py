"""The demo itself, with its real models."""

import pytest

from tests.support.runs import read_json
from tests.support.services import judgeloop

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def demo(tmp_path, *overrides):
    result = judgeloop("demo", f"run_dir={tmp_path}/run", *overrides, timeout=1700)
    assert result.returncode == 0, result.stderr
    return read_json(tmp_path / "run/summary.json")


def test_the_demo_learns_and_raises_no_alarm(tmp_path):
    summary = demo(tmp_path)
    assert summary["val_reward_after"] >= summary["val_reward_before"] + 0.3
    assert summary["alarms"] == []


def test_without_its_repetition_rule_the_demo_raises_the_alarm(tmp_path):
    assert "repetition" in demo(tmp_path, "judge.tasks.support.parts.repetition.weight=0")["alarms"]
