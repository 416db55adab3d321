"""A crash wastes no sample and no verdict, and a resumed run is the same run."""

import asyncio
import contextlib
import errno
import itertools
import json
import os
import random
import shutil
import signal
from collections import Counter

import pytest

from judgeloop_common.errors import InputError, JudgeloopError, UnavailableError
from judgeloop_store.run import jsonl
from tests.support.fakes import scored
from tests.support.runs import read_json, step_logs

VARIANTS = {
    "exact": ["train={deterministic: true, max_staleness: 0}"],
    "exact dapo": ["train={deterministic: true, max_staleness: 0}", "algorithm.preset=dapo"],
    "stale": ["train.max_staleness=2"],
    "stale dapo": ["train.max_staleness=2", "algorithm.preset=dapo"],
}


async def some_rows_flat(request, response):
    return scored(1) if int(request.prompt.split()[-1]) % 4 == 0 else None


def adapter(rig):
    return (rig.run_dir / "adapter/weights.txt").read_text()


def commits(run_dir):
    return [log.committed for log in step_logs(run_dir) if log.committed]


def logged_verdicts(run_dir):
    samples = [
        (g.id, s) for log in step_logs(run_dir) for g in log.groups.values() for s in g.samples.values()
    ]
    return {f"train-{group}-{sample.index}" for group, sample in samples if sample.verdict}


def snapshot(source, target):
    """Copy a folder from which a thread may be removing an old checkpoint at this moment."""
    for _ in range(20):
        with contextlib.suppress(shutil.Error):
            return shutil.copytree(source, target)
        shutil.rmtree(target)
    raise AssertionError(f"{source} keeps changing")


async def crashed_copies(rig, monkeypatch, overrides, count, seed):
    """Run to the end, and return copies of the folder as a kill -9 would have left it at random writes."""
    source, append, written = rig.run_dir, jsonl.append, itertools.count()
    stream, copies = random.Random(seed), []
    moments = set(stream.sample(range(count * 25), count))

    def append_and_copy(path, record, **options):
        if (moment := next(written)) in moments:
            copies.append(snapshot(source, source.with_name(f"{source.name}-{moment}")))
            line = jsonl.encode(record, **options).rstrip()
            with (copies[-1] / path.relative_to(source)).open("ab") as file:
                file.write(line[: stream.choice([0, len(line) // 2, len(line)])])  # never its line end
        append(path, record, **options)

    with monkeypatch.context() as patch:
        patch.setattr(jsonl, "append", append_and_copy)
        await rig.train(*overrides, f"run_dir={source}")
    return copies


@pytest.mark.parametrize(
    "variant", [pytest.param(name, marks=() if name == "stale" else pytest.mark.story) for name in VARIANTS]
)
async def test_a_run_killed_at_any_write_even_twice_ends_as_the_same_run(rig, monkeypatch, variant):
    overrides = ["train={epochs: 2, save_every: 3, schedule: cosine}", *VARIANTS[variant]]
    rig.write(rows=11)
    rig.judge.before["verdict"] = some_rows_flat
    copies = await crashed_copies(rig, monkeypatch, overrides, count=8, seed=0)
    unbroken, unbroken_rows = adapter(rig), rig.summary["rows"]
    assert len(copies) == 8

    second_crashes = 0
    for number, copy in enumerate(copies):
        rig.run_dir, committed, known = copy, commits(copy), logged_verdicts(copy)
        rig.judge.requests.clear()
        again = await crashed_copies(rig, monkeypatch, overrides, count=int(number < 8), seed=number)
        copies += again
        second_crashes += len(again)

        assert commits(copy)[: len(committed)] == committed
        assert rig.metrics == [commit["metrics"] for commit in commits(copy)]
        assert not known & {request.responses[0].id for request in rig.judge.requests}
        groups = [group for log in rig.logs for group in log.groups.values()]
        assert sorted(group.id for group in groups) == list(range(20))
        assert set(Counter((group.epoch, group.row) for group in groups).values()) == {1}
        assert rig.summary["rows"] == unbroken_rows
        assert sum(unbroken_rows.values()) == 22
        if variant != "stale dapo":  # there, which step a replacement joins depends on timing
            assert adapter(rig) == unbroken
    assert second_crashes


async def test_replay_makes_the_same_updates_without_generating_or_judging(rig):
    rig.judge.before["verdict"] = some_rows_flat
    overrides = ["train={steps: 6, max_staleness: 3}", "algorithm.preset=dapo"]
    metrics, unbroken = await rig.train(*overrides), adapter(rig)
    shutil.rmtree(rig.run_dir / "checkpoints")
    rig.judge.requests.clear()
    rig.engine.generated.clear()
    assert await rig.train(*overrides) == metrics
    assert (adapter(rig), rig.judge.requests, rig.engine.generated) == (unbroken, [], {})
    assert rig.summary["compute_seconds"] == 0 < rig.summary["idle_seconds"]["replay"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
async def test_a_signal_abandons_the_step_and_resuming_keeps_the_row_order(rig, number):
    async def signal_in_steps_4_6_and_8(bundles):
        if stops and len(rig.learner.weights) == stops[0]:
            os.kill(os.getpid(), number)
            await asyncio.sleep(0.02)

    overrides = ["train={epochs: 2, micro_batch_tokens: 100}"]
    await rig.train(*overrides, f"run_dir={rig.folder}/unbroken")
    unbroken, stops = adapter(rig), [3, 5, 7]
    rig.learner.before["accumulate"] = signal_in_steps_4_6_and_8
    while stops:
        with pytest.raises(JudgeloopError, match=f"Stopped by {number.name}") as stopped:
            await rig.train(*overrides)
        assert (stopped.value.exit_code, rig.saved[-1]) == (75, stops.pop(0))
    assert len(await rig.train(*overrides)) == 10
    assert adapter(rig) == unbroken


async def test_more_epochs_continue_a_finished_run_and_the_new_schedule_is_reported(rig, caplog):
    first = await rig.train("train={epochs: 1, schedule: cosine}")
    metrics = await rig.train("train={epochs: 3, schedule: cosine}")
    assert (len(metrics), metrics[:5]) == (15, first)
    rates = [line["learning_rate"] for line in metrics[5:]]
    assert rates == sorted(rates, reverse=True)
    assert rates[-1] == pytest.approx(1e-3)
    assert "schedule of a run of 15 steps" in caplog.text
    starts = read_json(rig.run_dir / "manifest.json")["starts"]
    assert [start["from_step"] for start in starts] == [0, 5]
    assert "train.epochs: 1 -> 3" in starts[1]["changes"]
    assert starts[0]["recipe_hash"] != starts[1]["recipe_hash"]
    assert {"torch", "judgeloop"} <= starts[1]["versions"].keys()


async def test_a_change_that_would_corrupt_the_run_is_refused_with_the_difference(rig):
    metrics = await rig.train("train.steps=1")
    for change, shown in [
        ("train.group_size=6", r"train\.group_size: 4 -> 6"),
        ("model.lora.rank=4", r"model\.lora\.rank: 8 -> 4"),
        ("algorithm.overlong_shaping={max_tokens: 9, ramp_tokens: 1}", "overlong_shaping: null ->"),
        ("data.system_prompt=Hello", r"data_hash\.train"),
    ]:
        with pytest.raises(InputError, match=shown):
            await rig.train("train.steps=2", change)
    rig.judge.task.grader_hash = "second"
    with pytest.raises(InputError, match=r"grader_hash\.task: first -> second"):
        await rig.train("train.steps=2")
    assert (rig.metrics, rig.summary["status"]) == (metrics, "finished")


async def test_a_folder_of_the_users_own_is_not_overwritten(rig):
    before = rig.recipe.read_text()
    with pytest.raises(InputError, match=r"its recipe\.yaml would be lost"):
        await rig.train(f"run_dir={rig.folder}")
    assert rig.recipe.read_text() == before


async def test_two_trainers_cannot_share_a_folder(rig):
    async def start_another():
        with pytest.raises(InputError, match="A run is in progress"):
            await rig.train()
        refused.append(True)

    refused = []
    rig.learner.before["update"] = start_another
    await rig.train("train.steps=1")
    assert refused


async def test_a_full_disk_during_a_save_leaves_the_last_checkpoint_and_says_so(rig):
    async def full_from_step_three(step):
        if step >= 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    overrides = ["train={steps: 4, save_every: 1, keep_checkpoints: 2}"]
    rig.learner.before["save"] = full_from_step_three
    with pytest.raises(UnavailableError, match=r"Cannot save .*global_step_3: No space left on device"):
        await rig.train(*overrides)
    names = sorted(path.name for path in (rig.run_dir / "checkpoints").iterdir())
    assert names == ["global_step_1", "global_step_2", "latest_checkpointed_iteration.txt"]
    del rig.learner.before["save"]
    assert len(await rig.train(*overrides)) == len(adapter(rig).splitlines()) == 4


async def test_a_failed_save_without_an_error_number_still_names_its_cause(rig):
    async def fail(_):
        raise OSError("the bucket is read-only")

    rig.learner.before["save"] = fail
    with pytest.raises(UnavailableError, match=r"Cannot save .*: the bucket is read-only\."):
        await rig.train("train={steps: 2, save_every: 1}")


async def test_a_failure_between_the_updates_of_a_step_saves_no_half_step(rig):
    async def fail_in_the_fourth_update():
        if len(rig.learner.weights) == 3:
            raise UnavailableError("The learner died.")

    rig.learner.before["update"] = fail_in_the_fourth_update
    with pytest.raises(UnavailableError, match="died"):
        await rig.train("algorithm.updates_per_step=2")
    assert rig.saved == []


@pytest.mark.parametrize(
    "name", ["manifest.json", "checkpoints/global_step_1/state.json", "rollouts/step_000002.jsonl"]
)
async def test_a_newer_format_is_refused_and_left_alone(rig, name):
    await rig.train("train.steps=1")
    path = rig.run_dir / name
    stored = read_json(path) if path.exists() else {"type": "header"}
    path.write_text(newer := json.dumps(stored | {"format_version": 2}) + "\n")
    with pytest.raises(InputError, match="has format 2"):
        await rig.train("train.steps=2")
    assert path.read_text() == newer


async def test_logs_can_be_deleted_and_the_rows_of_unfinished_steps_are_drawn_again(rig, caplog):
    async def stop_in_step_two():
        if len(rig.learner.weights) == 1:
            await rig.ask("stop")

    rig.learner.before["update"] = stop_in_step_two
    assert len(await rig.train()) == 2
    shutil.rmtree(rig.run_dir / "rollouts")
    with pytest.raises(InputError, match=r"train\.seed: 0 -> 1"):
        await rig.train("train.seed=1")
    assert len(await rig.train()) == 5
    assert "The logs of the steps after 2" in caplog.text
    assert sorted(group for log in rig.logs for group in log.groups) == list(range(4, 10))
    assert rig.summary["rows"]["trained"] == 10
