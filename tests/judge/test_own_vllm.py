"""A judge that starts its own vLLM."""

import json

import psutil
import pytest

from judgeloop_client import JudgeClient
from judgeloop_common.recipe.backends import VllmBackend
from judgeloop_common.recipe.judge import JudgeConfig
from judgeloop_judge.backends.vllm import launch_settings
from tests.judge.harness import RUBRIC
from tests.support.models import save_tiny_model
from tests.support.services import VLLM_CPU, serving, wait_for
from tests.support.strangers import assert_vllm_is_private


def test_gpu_share(monkeypatch):
    def shares(*given):
        backends = [
            VllmBackend(kind="vllm", model=f"m{n}", vllm={"gpu_memory_share": s}) for n, s in enumerate(given)
        ]
        judge = JudgeConfig(tasks={each.model: RUBRIC | {"backend": each} for each in backends})
        return [launch_settings(each, judge).gpu_memory_share for each in backends]

    assert (shares(None), shares(0.5, None, None)) == ([0.9], [0.5, 0.2, 0.2])
    monkeypatch.setenv("_JUDGELOOP_GPU_SHARE", "0.25")
    assert (shares(None, None), shares(0.5, None)) == ([0.125, 0.125], [0.5, 0.25])


@pytest.mark.vllm
def test_random_model_gives_complete_verdicts_under_the_schema(tmp_path):
    """Its weights are noise, so only constrained decoding can make it write a verdict."""
    terse = RUBRIC | {"reasons": False, "partial_credit": True}
    tasks = {
        "rubric": terse,
        "expected": terse | {"expected_rating": True},
        "cramped": terse | {"max_output_tokens": 16},
        "greedy": terse | {"max_output_tokens": 2000},
    }
    context = 1536  # a character is a token, and the prompt has about a thousand
    model = save_tiny_model(tmp_path / "model", max_position_embeddings=context)
    backend = {"kind": "vllm", "model": str(model), "vllm": VLLM_CPU | {"max_model_len": context}}
    (tmp_path / "recipe.yaml").write_text(
        json.dumps({"judge": {"backend": backend, "tasks": tasks, "max_output_tokens": 200}})
    )
    with serving("judge", tmp_path, tmp_path / "recipe.yaml", timeout=600) as judge:
        client = JudgeClient(judge.url)
        for verdict in client.score_group(["Sorry.", "No.", "<|im_end|>"], task="rubric"):
            assert (verdict.status, verdict.usage["calls"]) == ("scored", 1), verdict
            first, second = (item["score"] for item in verdict.rationale)
            assert verdict.score == pytest.approx((first + 2 * second) / 3)
        marks = [item["score"] for item in client.score("Sorry.", task="expected").rationale]
        assert all(0 < mark < 1 and mark != 0.5 for mark in marks), marks
        assert client.score("Again.", task="rubric").usage["cached_tokens"] > 0
        assert client.score("x" * 2000, task="rubric").reason == "too_long"
        assert client.score("Hi.", task="cramped").failure == "no_verdict"
        assert client.score("Hi.", task="greedy").failure == "permanent", (
            "a wrong setting is not the sample's fault"
        )

        assert_vllm_is_private(psutil.Process(judge.process.pid))
        guard, *server = psutil.Process(judge.process.pid).children(recursive=True)
        server[0].kill()
        assert judge.process.wait(60) == 75
        wait_for(
            lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in [guard, *server])
        )
    assert "error: vLLM was killed" in judge.log.read_text()
