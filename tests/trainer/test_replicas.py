"""Replicas come, go and move during a run, and a stall ends it."""

import asyncio
import json
import socket
from collections import Counter

import pytest

from judgeloop_client.endpoints import GrpcTarget
from judgeloop_client.judge_rpc import JudgeRpc
from judgeloop_client.replicas import ReplicaSet
from judgeloop_client.rollout_rpc import RolloutRpc
from judgeloop_common.errors import InputError, UnavailableError
from judgeloop_common.service.announcement import Announcement
from judgeloop_trainer.collect.generation import sample_seed
from tests.support.fakes import FakeEngine, FakeJudge
from tests.support.services import http_status


def no_failures(metrics, steps):
    return [(line["samples"], line["samples_failed"]) for line in metrics] == [(8, 0)] * steps


async def test_work_is_spread_over_replicas_and_a_group_stays_on_one(rig):
    async def until_all_have_work(*_):
        await rig.until(lambda: all(started.values()))

    def note(name):
        async def hook(*arguments):
            started[name].append(arguments[0])
            if "engine" in name:
                await rig.until(lambda: started["engine"] and started["other engine"])
            else:
                await until_all_have_work()

        return hook

    started = {"engine": [], "other engine": [], "judge": [], "other judge": []}
    engine, judge = FakeEngine(), FakeJudge()
    rig.engine.before["sample"], engine.before["sample"] = note("engine"), note("other engine")
    rig.judge.before["verdict"], judge.before["verdict"] = note("judge"), note("other judge")
    rig.write(val_rows=0)
    async with rig.another_rollout(engine) as rollout_address, judge.listening() as judge_address:
        urls = [
            f"judge.url=[{rig.judge_address}, {judge_address}]",
            f"rollout.url=[{rig.rollout_url}, {rollout_address}]",
        ]
        assert no_failures(await rig.train(*urls, "train.max_staleness=4"), 5)
    assert len(started["engine"]) == len(started["other engine"]) == 20
    for group in (group for log in rig.logs for group in log.groups.values()):
        seeds = {sample_seed(0, 0, group.row, index) for index in range(4)}
        assert len(seeds & set(started["engine"])) in (0, 4)


@pytest.mark.usefixtures("short_back_offs")
async def test_replicas_that_announce_themselves_take_over_from_those_that_leave(rig, tmp_path):
    async def pause_after_step_two(step):
        if step == 2:
            swap.set()
            await swapped.wait()

    swap, swapped, discovery = asyncio.Event(), asyncio.Event(), tmp_path / "discovery"
    judges, engines = [FakeJudge(), FakeJudge()], [FakeEngine(), FakeEngine()]
    rig.learner.before["export"] = pause_after_step_two
    found = [f"discovery={discovery}", "judge.url=null", "rollout.url=null", "train.max_staleness=0"]
    training = asyncio.create_task(rig.train(*found))  # before any service is there

    def replicas(number):
        judge = judges[number].listening(announce=discovery / f"judge-{number}.json")
        return judge, rig.another_rollout(engines[number], discovery / f"rollout-{number}.json")

    judge, rollout = replicas(0)
    async with judge, rollout:
        await swap.wait()
        left_behind = (discovery / "judge-0.json").read_text()
    (discovery / "judge-killed.json").write_text(left_behind)
    swapped.set()
    judge, rollout = replicas(1)
    async with judge, rollout:
        metrics = await training
    assert no_failures(metrics, 5)
    assert [line["staleness_max"] for line in metrics] == [0] * 5
    assert [len(judge.requests) for judge in judges] == [3 + 16, 24 + 3]
    assert [engine.generated.total() for engine in engines] == [3 + 16, 24 + 3]


def test_a_name_stands_for_each_of_its_addresses(monkeypatch):
    answers = [(socket.AF_INET, 0, 0, "", (f"127.0.0.{n}", 7010)) for n in (2, 3)]
    answers.append((socket.AF_INET6, 0, 0, "", ("::1", 7010, 0, 0)))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: answers)
    assert [str(each) for each in GrpcTarget("judge", 7010).replicas()] == [
        "127.0.0.2:7010",
        "127.0.0.3:7010",
    ]


@pytest.mark.usefixtures("short_back_offs")
async def test_each_task_goes_to_a_judge_that_serves_it_with_the_runs_grader(rig, tmp_path):
    async def a_changed_judge_joins(step):
        if step == 1:
            await rig.judge_up.enter_async_context(
                changed.listening(announce=tmp_path / "found/judge-c.json")
            )
            await rig.until(lambda: changed.listings)

    other, changed = FakeJudge(), FakeJudge()
    other.task.name, changed.task.grader_hash = "other", "second"
    rig.learner.before["export"] = a_changed_judge_joins
    rig.write(val_rows=0)
    rows = [json.dumps({"prompt": f"row {i}", "task": ("task", "other")[i % 2]}) for i in range(10)]
    (tmp_path / "train.jsonl").write_text("\n".join(rows))
    training = asyncio.create_task(rig.train(f"discovery={tmp_path}/found", "train.max_staleness=0"))
    await rig.until(lambda: rig.judge.listings > 2)  # it waits for a judge of the other task
    async with other.listening(announce=tmp_path / "found/judge-o.json"):
        assert no_failures(await training, 5)
    served = [Counter(request.task for request in judge.requests) for judge in (rig.judge, other, changed)]
    assert served == [{"task": 20}, {"other": 20}, {}]


async def test_judges_that_disagree_from_the_start_are_refused(rig):
    changed = FakeJudge()
    changed.task.grader_hash = "second"
    async with changed.listening() as address:
        with pytest.raises(InputError, match="grade `task` differently"):
            await rig.train(f"judge.url=[{rig.judge_address}, {address}]")


async def test_the_work_of_a_frozen_replica_moves_to_another(rig, clock):
    async def freeze(*_):
        clock.speed_up(0.25)
        frozen.before["list"] = freeze
        await asyncio.Future()

    frozen = FakeJudge()
    frozen.before["verdict"] = freeze
    async with frozen.listening() as address:
        metrics = await rig.train(f"judge.url=[{rig.judge_address}, {address}]")
    assert frozen.requests
    assert no_failures(metrics, 5)


async def test_an_engine_that_disagrees_with_the_learner_gets_no_work(rig):
    rig.engine.probe_logprob = -1.02
    with pytest.raises(InputError, match=r"differ by 0\.02, and rounding explains 0\.01"):
        await rig.train()
    assert not rig.engine.generated
    assert len(await rig.train("train.max_probe_gap=0.03")) == 5


async def test_an_engine_that_drifts_later_is_caught(rig):
    async def drift_after_step_three(step):
        rig.engine.probe_logprob -= step == 3

    rig.learner.before["export"] = drift_after_step_three
    with pytest.raises(InputError, match="disagree"):
        await rig.train("train={steps: 30, max_staleness: 0}")
    assert (len(rig.metrics), rig.saved) == (10, [10])


@pytest.mark.parametrize(
    ("stage", "part", "hook"), [("judge", "judge", "verdict"), ("rollout", "engine", "sample")]
)
async def test_a_stalled_stage_turns_health_red_names_itself_and_ends_the_run(
    rig, clock, capfd, stage, part, hook
):
    async def hang_in_step_three(*_):
        if len(rig.learner.weights) == 2:
            clock.speed_up(1)
            await asyncio.Future()

    async def note_health(_):
        clock.slow_down()
        url = Announcement.read(rig.run_dir / "services/trainer.json").http_url
        health.append(await asyncio.to_thread(http_status, f"{url}/health"))

    health = []
    getattr(rig, part).before[hook] = hang_in_step_three
    rig.learner.before["save"] = note_health
    with pytest.raises(UnavailableError, match=f"stalled in the stage `{stage}`"):
        await rig.train("train={max_staleness: 0, stall_seconds: 60}")
    assert (health, rig.saved, rig.summary["status"]) == ([503], [2], "failed")
    assert "collector.py" in capfd.readouterr().err


async def test_a_pause_is_no_stall(rig, clock):
    async def pause_in_step_one(bundles):
        del rig.learner.before["accumulate"]
        await rig.ask("pause")
        paused.set()

    paused = asyncio.Event()
    rig.learner.before["accumulate"] = pause_in_step_one
    training = asyncio.create_task(rig.train("train.stall_seconds=60"))
    await paused.wait()
    await clock.advance(120, steps=60)
    await rig.ask("resume")
    assert len(await training) == 5


@pytest.mark.usefixtures("short_back_offs")
async def test_a_replica_that_restarts_with_another_model_is_probed_at_once(rig, monkeypatch):
    async def note_answer(client):
        try:
            info = await get_engine(client)
        except UnavailableError:
            answers.append("down")
            raise
        answers.append("up")
        return info

    async def restart_after_step_two(step):
        if step == 2:
            await rig.stop_rollout()
            await rig.until(lambda: answers[-1] == "down")
            rig.engine.probe_logprob = -2
            await rig.start_rollout(int(rig.rollout_address.rpartition(":")[2]))
            await rig.until(lambda: answers[-1] == "up")

    answers, get_engine = [], RolloutRpc.get_engine
    monkeypatch.setattr(RolloutRpc, "get_engine", note_answer)
    rig.learner.before["export"] = restart_after_step_two
    with pytest.raises(InputError, match="disagree"):
        await rig.train("train.max_staleness=0")
    assert len(rig.metrics) == 2


async def test_a_service_that_took_an_announced_port_gets_no_work(rig, tmp_path):
    stranger = FakeJudge()
    async with stranger.listening() as address:
        Announcement("judge", "", address, "one that was killed").write(tmp_path / "found/judge-old.json")
        assert no_failures(await rig.train(f"discovery={tmp_path}/found"), 5)
    assert not (stranger.listings or stranger.requests)


async def test_a_set_that_is_closed_just_as_a_replica_answers_does_close(rig):
    async def describe(client):
        closing.append(asyncio.create_task(replicas.close()))
        return "up"

    closing = []
    replicas = ReplicaSet("judge", [rig.judge_address], JudgeRpc, describe)
    await replicas.wait_for_health_checks()
    await rig.until(lambda: closing and closing[0].done())
    assert len(closing) == 1
