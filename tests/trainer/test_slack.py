"""What the trainer tells the judge about how long a verdict can wait."""

import asyncio

import pytest

from judgeloop_common import clock as clock_module
from judgeloop_common.recipe import Recipe, load_recipe
from judgeloop_common.service.ledger import COMPUTE, WAITING, Ledger
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_trainer.algorithm.policy_gradient import make_algorithm
from judgeloop_trainer.collect.pace import LearnerPace
from tests.support.runs import write_recipe


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], [0, 20, 70, 220]),
        (["algorithm.updates_per_step=2"], [0, 0, 70, 170]),
        (["algorithm.dynamic_sampling=true"], [0, 10, 35, 110]),
        (["train.deterministic=true", "train.max_staleness=0"], [0, 0, 0, 0]),
    ],
)
def test_slack_is_the_work_that_the_learner_has_before_a_group(tmp_path, monkeypatch, overrides, expected):
    now = [0.0]
    monkeypatch.setattr(clock_module, "source", lambda: now[0])
    recipe = load_recipe(Recipe, write_recipe(tmp_path, "model"), ["train.prompts_per_step=4", *overrides])
    ledger = Ledger("test", [])
    pace = LearnerPace(recipe, make_algorithm(recipe.algorithm, 16), ledger)
    assert pace.slack_seconds(3, 0) == 0, "nothing is known yet"
    for step, computing, waiting in [(1, 100, 500), (2, 140, 0), (3, 30, 500)]:
        pace.begin(step)
        for activity, seconds in ((COMPUTE, computing), (WAITING, waiting)):
            ledger.switch(activity)
            now[0] += seconds
    assert [pace.slack_seconds(*place) for place in [(3, 0), (3, 2), (4, 0), (5, 2)]] == expected


async def test_later_steps_have_slack_a_validation_has_none_and_savings_reach_the_metrics(rig, clock):
    async def learn(*_):
        """Take ten seconds, in which the judge is asked about every step that has been admitted."""
        samples = min(len(rig.learner.updates) + 3, 5) * 8
        await rig.until(
            lambda: sum(len(r.responses) for r in rig.judge.requests if not r.no_dropout) >= samples
        )
        clock.jump(10)

    async def verdict(*_):
        return pb.Verdict(status=pb.VERDICT_STATUS_SCORED, score=1, usage=pb.Usage(calls=1, flex_saving=0.5))

    rig.learner.before["update"], rig.judge.before["verdict"] = learn, verdict
    rig.engine.before["sample"] = lambda _: asyncio.sleep(0.05)  # slower than the learner is in real time
    metrics = await rig.train("train.max_staleness=2", "train.steps=5")
    assert all(request.HasField("slack_seconds") for request in rig.judge.requests)
    assert {request.slack_seconds for request in rig.judge.requests if request.no_dropout} == {0}
    assert 10 < max(request.slack_seconds for request in rig.judge.requests) < 31
    assert metrics[0]["judge_usage"] == {
        "calls": metrics[0]["samples"],
        "flex_saving": metrics[0]["samples"] / 2,
    }
