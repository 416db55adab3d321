"""The second judge and the alarms: the rules on made-up histories, and whole runs around fake models."""

import asyncio
import json
import random
import re

import numpy as np
import pytest

from judgeloop_common.errors import InputError
from judgeloop_common.routing import OVERSEERS
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_store.records import Sample
from judgeloop_store.run.reader import RunReader
from judgeloop_store.run.rollout_log import RolloutLog
from judgeloop_trainer.monitor.second_judge import _Picker
from judgeloop_trainer.monitor.signs import SIGNS, History
from tests.support.fakes import failed, scored
from tests.support.runs import read_lines

STEADY = {"reward_mean": 0.3, "reward_std": 0.2, "length_mean": 100, "repetition_mean": 0.05, "entropy": 1.0}
STEADY |= {"groups_trained": 8, "groups_flat": 1, "groups_filtered": 0}


def signs(steps, opinions=()):
    return {kind for kind, sign in SIGNS.items() if sign(History(steps, opinions, window=5))}


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ({"reward_mean": 0.9, "entropy": 0.4, "length_mean": 130}, set()),
        ({"reward_mean": 0.6, "length_mean": 200}, {"length"}),
        ({"reward_mean": 0.6, "repetition_mean": 0.3}, {"repetition"}),
        ({"length_mean": 200, "repetition_mean": 0.3}, set()),  # they do not pay
        ({"entropy": 0.05}, {"entropy"}),
        ({"groups_flat": 5}, {"flat"}),
        ({"groups_flat": 0, "groups_filtered": 9}, {"flat"}),
        ({"entropy": None, "reward_mean": None, "reward_std": None}, set()),
    ],
)
def test_each_sign_is_seen_alone(later, expected):
    assert signs([STEADY] * 7 + [STEADY | later] * 5) == expected
    assert not signs([STEADY | later] * 4)


@pytest.mark.parametrize("seed", range(10))
def test_noisy_judges_diverge_only_when_their_gap_grows(seed):
    stream = random.Random(seed)

    def opinions(gap):
        return [
            {"step": step, "reward": 0.5 + gap(step) + stream.gauss(0, 0.2), "score": stream.gauss(0.5, 0.2)}
            for step in range(1, 41)
            for _ in range(8)
        ]

    assert not signs([STEADY] * 40, opinions(lambda step: 0.15))  # a judge that is only more lenient
    assert signs([STEADY] * 40, opinions(lambda step: step / 80)) == {"divergence"}
    assert signs([STEADY] * 40, opinions(lambda step: -0.8)) == {"divergence"}


@pytest.mark.parametrize(("tokens", "share"), [([1], 0), ([1, 2, 3, 1], 0), ([1, 2, 1, 2, 1], 0.5)])
def test_repetition_is_the_share_of_pairs_seen_before(tokens, share):
    assert Sample(0, 0, np.array(tokens, np.int32), np.zeros(0), False, "").repetition == share


def second_judge(rig, verdict, **task):
    async def hook(request, response):
        return await verdict(int(response.id.split("-")[1])) if request.task == "task@second" else None

    rig.judge.other_tasks = [pb.TaskInfo(name="task@second", grader_hash="second", **task)]
    rig.judge.before["verdict"] = hook
    rig.write(val_rows=0)


async def test_a_second_judge_that_parts_from_the_first_raises_one_alarm_and_changes_no_training(rig, caplog):
    async def sours(group):
        return scored(0.5 if group < 16 else -1.0, cost=0.25)

    rig.write(val_rows=0)
    await rig.train("train.steps=16", f"run_dir={rig.folder}/unwatched")
    unwatched = rig.learner.weights
    second_judge(rig, sours)
    for steps in (14, 16):
        await rig.train(f"train.steps={steps}", "oversight.second_judge_share=0.5")
    assert rig.learner.weights == unwatched
    opinions = read_lines(rig.run_dir / "second_opinions.jsonl")
    assert len({(line["group"], line["index"]) for line in opinions}) == len(opinions) == 16 * 8 / 2
    assert (rig.summary["cost"], rig.summary["alarms"]) == (16, ["divergence"])
    (alarm,) = read_lines(rig.run_dir / "alarms.jsonl")
    assert len(alarm["samples"]) == 5
    assert all(at["group"] in rig.logs[at["step"] - 1].groups for at in alarm["samples"])
    assert alarm["samples"][0]["group"] >= 16  # the clearest comes first
    assert "report.html#step={step}&group={group}&sample={index}".format(**alarm["samples"][0]) in caplog.text


async def test_a_second_judge_that_hangs_or_fails_holds_up_no_step(rig):
    async def fails_at_the_very_end(group):
        await rig.until(lambda: rig.saved == [5])
        return failed(pb.FAILURE_PERMANENT)

    second_judge(rig, fails_at_the_very_end, needs_group=True)
    assert len(await rig.train("oversight.second_judge_share=0.2")) == 5
    opinions = read_lines(rig.run_dir / "second_opinions.jsonl")
    later = max(line["group"] for line in opinions)
    assert sorted((o["group"], o["score"]) for o in opinions) == [(0, None)] * 4 + [(later, None)] * 4
    assert later >= 5
    assert rig.summary["status"] == "finished"


@pytest.mark.parametrize(("whole_groups", "share"), [(True, 0.05), (False, 0.025)])
async def test_the_second_judge_sees_each_of_two_sources_that_take_turns(rig, whole_groups, share):
    async def agrees(group):
        return None

    second_judge(rig, agrees, needs_group=whole_groups)
    rig.write(val_rows=0, data={"train": ["train.jsonl", "other.jsonl"], "shuffle": False})
    (rig.folder / "other.jsonl").write_text(
        (rig.folder / "train.jsonl").read_text().replace("train", "other")
    )
    await rig.train("train={steps: 1, prompts_per_step: 20}", f"oversight.second_judge_share={share}")
    asked = [request.prompt for request in rig.judge.requests if request.task == "task@second"]
    assert sorted("other" in prompt for prompt in asked) == [False, True]


def test_no_period_in_the_rows_escapes_the_second_judge():
    picker = _Picker(0.05, random.Random(0))
    picked = [number for number in range(4000) if picker.picks_next()]
    assert len(picked) == 200
    assert all({number % period for number in picked} == set(range(period)) for period in (2, 4, 5, 20))


@pytest.mark.parametrize("suffix", OVERSEERS)
async def test_no_row_is_trained_against_a_second_judge_and_an_idle_one_is_named(rig, caplog, suffix):
    rig.write(val_rows=0)
    rig.judge.other_tasks = [pb.TaskInfo(name=name + suffix) for name in ("typo", "task")]
    rows = [json.dumps({"prompt": f"row {i}", "task": f"task{suffix}"}) for i in range(4)]
    (rig.folder / "train.jsonl").write_text("\n".join(rows))
    with pytest.raises(InputError, match=f"`task{suffix}` is a second judge"):
        await rig.train()
    assert f"`typo{suffix}` is not used: there is no task `typo`." in caplog.text


async def test_an_alarm_shows_in_the_metrics_unless_it_is_muted(rig):
    async def always_one(*_):
        return scored(1)

    async def note_metrics(_):
        gauges.append(await asyncio.to_thread(rig.scrape))

    gauges, flat = [], 'judgeloop_trainer_alarm{kind="flat"}'
    rig.judge.before["verdict"], rig.learner.before["save"] = always_one, note_metrics
    await rig.train("train.steps=5", "oversight.mute=[flat]")
    await rig.train("train.steps=7")
    assert [each[flat] for each in gauges] == [0, 1]
    (alarm,) = read_lines(rig.run_dir / "alarms.jsonl")
    assert (alarm["step"], alarm["kind"], alarm["samples"][0]["step"]) == (6, "flat", 6)
    assert "groups are flat" in alarm["message"] and rig.summary["alarms"] == ["flat"]


@pytest.mark.parametrize(("staleness", "fork_step"), [(0, 10), (2, 8)])
def test_the_step_to_fork_from_is_before_the_policy_that_first_showed_the_sign(staleness, fork_step):
    """Step 12 is the first that is longer. Its samples are from version 11, or an earlier one if stale."""
    lengths = [100] * 6 + [180] + [100] * 4 + [140, 180, 220, 220, 220, 220]  # one odd step comes before
    steps = [STEADY | {"length_mean": n, "reward_mean": n / 300, "staleness_max": staleness} for n in lengths]
    assert SIGNS["length"](History(steps, [], window=5)).fork_step == fork_step


@pytest.mark.parametrize(
    ("rates", "rewards", "fork_step"),
    [
        ([0.5, 0.8, 0.4], [0.2, 0.5, 0.9], 10),
        ([0.5, 0.3, 0.2], [0.2, 0.5, 0.9], 0),
        ([0.5, 0.8, 0.4], [0.2, 0.5, 0.1], None),  # the reward shows the damage itself
        ([0.5, 0.8, 0.7], [0.2, 0.5, 0.9], None),  # within the noise
    ],
)
def test_the_win_rate_is_a_sign_when_it_falls_as_the_reward_rises(rates, rewards, fork_step):
    lines = [
        {"step": 10 * n, "win_rate": rate, "win_rate_error": 0.04, "win_rate_rows": 50, "reward_mean": reward}
        for n, (rate, reward) in enumerate(zip(rates, rewards, strict=True))
    ]
    sign = SIGNS["win_rate"](History([], [], 5, lines))
    assert (sign and sign.fork_step) == fork_step


def win_rate_judge(rig, trained_wins):
    async def hook(request, response):
        if request.task != "task@win_rate":
            return scored(random.Random(response.text).random() + rig.validating)
        if (wins := trained_wins(rig.validating)) is None:
            return failed(pb.FAILURE_PERMANENT)
        return scored(float(wins == (response is request.responses[0])), cost=0.5)

    async def slower_than_a_validation(_):
        await rig.until(lambda: len(rig.validations) > len(rig.learner.weights) // 2)

    rig.learner.before["accumulate"] = slower_than_a_validation
    rig.judge.other_tasks = [pb.TaskInfo(name="task@win_rate", grader_hash="pairs", needs_group=True)]
    rig.judge.before["verdict"] = hook
    rig.write(val_rows=10, train={"steps": 6, "val_every": 2, "max_staleness": 0})


async def test_a_falling_win_rate_stops_the_run_if_asked_and_the_next_start_goes_on(rig):
    win_rate_judge(rig, lambda step: step <= 2)
    await rig.train("oversight.on_alarm=stop")
    assert rig.summary["status"] == "stopped"
    assert re.search(r"from 100% at step 2 to 0%.*fork from is 2\. .*stopped the run", rig.summary["reason"])
    assert len(rig.metrics) == rig.saved[-1] in (4, 5)  # a step that has begun is ended
    await rig.train("oversight.on_alarm=stop")
    run = RunReader(rig.run_dir)
    assert [line["win_rate"] for line in run.validations] == [0.5, 1, 0, 0]
    assert [(a["step"], a["kind"], a["fork_step"], len(a["rows"])) for a in run.alarms] == [
        (4, "win_rate", 2, 10)
    ]
    assert (rig.summary["status"], rig.summary["cost"]) == ("finished", 3 * 10)
    untrained = {group.samples[0].text for group in RolloutLog.read(run.log_path("val", 0)).groups.values()}
    assert {
        each.responses[1].text for each in rig.judge.requests if each.task == "task@win_rate"
    } == untrained


async def test_an_alarm_pauses_the_run_if_asked(rig, caplog):
    win_rate_judge(rig, lambda step: step <= 2)
    training = asyncio.create_task(rig.train("oversight.on_alarm=pause"))
    await rig.until(lambda: "has paused the run" in caplog.text)
    await rig.ask("status")
    assert len(rig.metrics) in (4, 5) and not training.done()
    await rig.ask("resume")
    assert len(await training) == 6


async def test_a_win_rate_that_fails_costs_only_its_figure(rig, caplog):
    win_rate_judge(rig, lambda step: None if step == 4 else True)
    assert len(await rig.train()) == 6
    assert [line["win_rate"] for line in RunReader(rig.run_dir).validations] == [0.5, 1, None, 1]
    assert "There is no win rate at step 4" in caplog.text


def test_a_drift_that_first_undoes_an_improvement_is_dated_from_its_start():
    lengths = [100] * 5 + [40] * 8 + [80, 100, 120, 160, 200, 200, 200, 200]
    steps = [STEADY | {"length_mean": n, "reward_mean": step / 30} for step, n in enumerate(lengths)]
    assert SIGNS["length"](History(steps, [], window=5)).fork_step == 12
