"""Episodes through the whole trainer."""

import asyncio
import json

import pytest

from judgeloop_common.errors import InputError, UnavailableError
from judgeloop_common.v1 import judge_pb2 as pb
from tests.support.episodes import sequences
from tests.support.fakes import FakeEngine, scored

# What a test plants is in a file beside the class, since the class is loaded anew at each start.
GAME = """
import asyncio, json, pathlib

open_now = 0

class Environment:
    async def reset(self, row, seed):
        global open_now
        open_now += 1
        self.plan = json.loads(pathlib.Path(__file__).with_name("plan.json").read_text())
        self.row, self.steps, self.crowd = row["prompt"], 0, open_now
        if self.plan.get("down") in ("reset", self.row):
            raise ConnectionRefusedError("nobody home")
        if self.plan.get("bug") in ("all", self.row):
            raise KeyError("planted")
        return f"Seed {seed}."

    async def step(self, action):
        await asyncio.sleep(self.plan.get("delay", 0))
        self.steps += 1
        if self.plan.get("down") == "step":
            raise ConnectionRefusedError("nobody home")
        if action == self.plan.get("breaks_on"):
            raise {"bug": KeyError, "hang up": ConnectionResetError}[self.plan["by"]]("planted")
        if self.plan.get("misuse") == self.row:
            return None
        return "Go on.", len(action) / 100, self.steps == 3

    def finish(self, answer):
        return {"score": 0, "crowd": self.crowd}

    async def close(self):
        global open_now
        open_now -= 1
"""


def set_up(rig, plan=None, **settings):
    (rig.folder / "game.py").write_text(GAME)
    (rig.folder / "plan.json").write_text(json.dumps(plan or {}))
    game = {"kind": "python", "file": "game.py", **settings}
    rig.write(val_rows=0, data={"shuffle": False}, judge={"tasks": {}}, environments={"task": game})


def samples(rig):
    return [sample for log in rig.logs for group in log.groups.values() for sample in group.in_order()]


async def test_the_learner_gets_each_turn_with_its_context_and_the_judge_is_not_asked(rig):
    async def note(request, adapter):
        asked.append((list(request.prompt_ids), len(request.seeds)))
        async for sample in FakeEngine.generate(rig.engine, request, adapter):
            yield sample

    asked, rig.engine.generate = [], note
    set_up(rig, max_parallel=3)
    (metrics,) = await rig.train("train.steps=1")
    assert (metrics["turns_mean"], metrics["endings"], rig.judge.requests) == (3, {"done": 8}, [])
    assert max(sample.verdict.components["crowd"] for sample in samples(rig)) == 3
    assert set(rig.engine.generated.values()) == {1} and len(rig.engine.generated) == 24
    contexts = [context for context, _ in asked]
    for bundle in (bundle for bundles in rig.learner.rounds for bundle in bundles):
        assert bundle.prompt.tolist() in contexts  # the opening is shared too
        for completion in bundle.completions:
            turns = sequences(bundle.prompt, completion)
            assert [context in contexts for context, _ in turns] == [True] * 3
    assert rig.learner.updates[0][1] == metrics["tokens_generated"]


async def test_the_reward_combines_with_the_judges_verdict_on_the_transcript(rig):
    async def half(request, response):
        return scored(0.5)

    rig.judge.before["verdict"] = half
    set_up(rig, reward_weight=2, judge_weight=0.1)
    await rig.train("train.steps=1")
    for sample in samples(rig):
        assert sample.reward == pytest.approx(2 * sample.outcome.reward + 0.05)
        assert sample.verdict.components["judge"] == 0.5
    assert {request.responses[0].text for request in rig.judge.requests} == {s.text for s in samples(rig)}
    assert samples(rig)[0].text.count("[assistant]") == 3


async def test_a_slow_environment_is_named_in_the_idle_ledger(rig, clock):
    set_up(rig, {"delay": 20})
    clock.speed_up(0.5)
    (metrics,) = await rig.train("train.steps=1")
    assert metrics["idle_seconds"]["environment"] > 40


@pytest.mark.parametrize("by", ["bug", "hang up"])
@pytest.mark.usefixtures("short_back_offs")
async def test_a_failed_episode_is_never_a_score_and_a_resume_plays_only_that_one(rig, by):
    set_up(rig)
    await rig.train("train.steps=1", f"run_dir={rig.folder / 'unbroken'}")
    unbroken = samples(rig)
    set_up(rig, {"breaks_on": unbroken[1].outcome.messages[3]["content"], "by": by})
    with pytest.raises(UnavailableError, match=r"(?s)1 of its 2 rows .*planted"):
        await rig.train("train={steps: 1, max_failed_share: 0}")
    assert [sample.reward is None for sample in samples(rig)] == [index == 1 for index in range(8)]
    (masked,) = await rig.train("train.steps=1", f"run_dir={rig.folder / 'masked'}")
    assert (masked["samples_failed"], masked["endings"]) == (1, {"done": 7, "failed": 1})

    set_up(rig)
    rig.engine.generated.clear()
    await rig.train("train.steps=1")
    assert rig.engine.generated.total() == 3
    assert [sample.reward for sample in samples(rig)] == [sample.reward for sample in unbroken]


@pytest.mark.parametrize("name", ["task_v2", "task/night"])
async def test_an_environment_is_judged_by_the_task_that_its_name_begins_with(rig, name):
    set_up(rig)
    game = {"kind": "python", "file": "game.py", "judge_weight": 1}
    rig.write(val_rows=0, data={"train": {"path": "train.jsonl", "task": name}}, environments={name: game})
    rig.judge.other_tasks = [pb.TaskInfo(name="task@second", grader_hash="second")]
    await rig.train("train.steps=1")
    lines = await rig.train("train.steps=2")
    assert all({"judge", "environment"} <= line["components"].keys() for line in lines)
    assert {request.task for request in rig.judge.requests} == {"task", "task@second"}


@pytest.mark.parametrize("fault", ["down", "bug", "misuse"])
@pytest.mark.usefixtures("short_back_offs")
async def test_a_first_row_that_never_plays_is_set_aside_and_not_taken_for_an_outage(rig, fault):
    set_up(rig, {fault: "train question 0"})
    first, second = await rig.train("train={steps: 2, prompts_per_step: 1, max_staleness: 0}")
    assert (first["endings"], second["endings"]) == ({"failed": 4}, {"done": 4})
    assert [row["origin"][-18:] for row in rig.summary["set_aside"]["rows"]] == ["train.jsonl, row 1"]


async def test_an_environment_that_raises_for_every_row_at_once_masks_nothing(rig, clock):
    async def break_down():
        clock.speed_up(1)
        (rig.folder / "plan.json").write_text('{"bug": "all"}')

    set_up(rig)
    rig.learner.before["update"] = break_down
    with pytest.raises(UnavailableError, match=r"has done no work .*planted"):
        await rig.train("train={steps: 3, max_staleness: 0, outage_seconds: 60}")
    assert [line["samples_failed"] for line in rig.metrics] == [0]


async def test_a_validation_that_lost_many_samples_has_no_reward(rig):
    set_up(rig, {"bug": "val question 1"})
    rows = [json.dumps({"prompt": f"val question {number}"}) for number in (0, 1, 1)]
    (rig.folder / "val.jsonl").write_text("\n".join(rows))
    await rig.train("train.steps=1", f"data.val={rig.folder / 'val.jsonl'}")
    assert [rig.summary[key] for key in ("status", "val_reward_after", "best_step")] == [
        "finished",
        None,
        None,
    ]


@pytest.mark.parametrize("where", ["reset", "step"])
async def test_an_outage_is_waited_out_up_to_the_limit(rig, clock, caplog, where):
    async def speed_up(_):
        clock.speed_up(1)

    rig.learner.before["export"] = speed_up
    set_up(rig, {"down": where})
    with pytest.raises(UnavailableError, match=r"environment `task` has done no work .*nobody home"):
        await rig.train("train={steps: 1, outage_seconds: 60}")
    clock.slow_down()
    del rig.learner.before["export"]
    caplog.clear()
    training = asyncio.create_task(rig.train("train.steps=1"))
    await rig.until(lambda: "Holding work for the environment" in caplog.text)
    (rig.folder / "mended.json").write_text("{}")
    (rig.folder / "mended.json").replace(rig.folder / "plan.json")
    assert (await training)[0]["endings"] == {"done": 8}


async def test_an_outage_of_the_rollout_service_fails_no_episode(rig, clock):
    async def go_away(seed):
        clock.speed_up(1)
        stopping.append(asyncio.create_task(rig.stop_rollout()))
        await asyncio.Future()

    stopping, rig.engine.before["sample"] = [], go_away
    set_up(rig)
    with pytest.raises(UnavailableError, match="The rollout service has done no work"):
        await rig.train("train={steps: 1, outage_seconds: 60}")
    await asyncio.gather(*stopping)
    assert samples(rig) == []


async def test_a_run_cannot_resume_under_another_environment(rig):
    set_up(rig)
    await rig.train("train.steps=1")
    await rig.train("train.steps=2", "environments.task.max_parallel=2")
    (rig.folder / "game.py").write_text(GAME.replace("/ 100", "/ 10"))
    with pytest.raises(InputError, match=r"environments\.task\.file: .*game\.py was edited"):
        await rig.train("train.steps=3")
