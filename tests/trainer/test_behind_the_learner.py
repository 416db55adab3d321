"""Validation, publishing and checkpoints go on while the learner trains, with the same results."""

import asyncio

import pytest

from judgeloop_common.errors import UnavailableError
from judgeloop_store.run.rollout_log import RolloutLog
from tests.support.fakes import scored
from tests.support.runs import read_lines

FULL = ("model.tuning=full",)


@pytest.fixture(params=[(), FULL], ids=["lora", "full"])
async def tuning(request, rig):
    """The overrides of each kind of tuning, for which the rollout service has been started."""
    await rig.stop_rollout()
    async with rig.another_rollout(rig.engine, rig.folder / "own.json", overrides=request.param) as address:
        rig.rollout_address = address
        yield request.param


def validation_versions(rig, step):
    log = RolloutLog.read(rig.run_dir / f"rollouts/val_{step:06}.jsonl")
    return [sample.version for group in log.groups.values() for sample in group.samples.values()]


def saved_weights(rig, step):
    return (rig.run_dir / f"checkpoints/global_step_{step}/weights.txt").read_text().splitlines()


async def test_the_learner_trains_on_while_a_validation_is_judged_and_its_checkpoint_can_still_win(
    rig, tuning
):
    async def slow_and_best_at_step_five(request, response):
        if "val" not in response.id:
            return None
        if (version := rig.validating) == 5:
            await rig.until(lambda: 9 in rig.saved)
        return scored(version == 5)

    rig.judge.before["verdict"] = slow_and_best_at_step_five
    await rig.train(
        "train={steps: 12, val_every: 5, save_every: 1, keep_checkpoints: 1, max_staleness: 1}", *tuning
    )

    assert [line["step"] for line in rig.validations] == [0, 5, 10, 12]
    assert (rig.saved, rig.summary["best_step"]) == ([5, 12], 5)
    assert saved_weights(rig, 5) == rig.learner.weights[:5]


async def test_a_validation_samples_only_its_own_version_however_far_the_learner_gets(
    rig, tuning, monkeypatch
):
    """Its rows go one after another, and the first is not judged until the learner can go no further."""

    async def wait_for_the_learner(request, response):
        if "val" in response.id and rig.validating == 3:
            await rig.until(lambda: len(rig.metrics) >= 6)
            seen.append(len(rig.metrics))

    seen = []
    monkeypatch.setattr("judgeloop_trainer.loop.validation._GROUPS_AT_ONCE", 1)
    rig.judge.before["verdict"] = wait_for_the_learner
    await rig.train("train={steps: 8, val_every: 3, max_staleness: 2}", *tuning)

    assert seen[0] == 6
    assert [validation_versions(rig, step) for step in (0, 3, 6, 8)] == [[step] * 3 for step in (0, 3, 6, 8)]
    for step, log in enumerate(rig.logs, 1):
        assert all(s.version >= step - 3 for group in log.groups.values() for s in group.samples.values())
    assert not (rig.run_dir / "published").exists()


async def test_the_learner_trains_on_while_a_version_and_a_checkpoint_are_written(rig, tuning):
    async def end_only_after_the_next_step(step):
        if step == 2:
            await rig.until(lambda: len(rig.learner.weights) >= 3)
            overlapped.append(True)

    overlapped = []
    for hook in ("save", "write_policy" if tuning else "export"):
        rig.learner.before[hook] = end_only_after_the_next_step
    await rig.train("train={steps: 4, save_every: 2, max_staleness: 1}", *tuning)

    assert overlapped == [True, True]
    assert saved_weights(rig, 2) == rig.learner.weights[:2]
    assert len(read_lines(rig.run_dir / "checkpoints/global_step_2/metrics.jsonl")) == 2


@pytest.mark.parametrize("is_damaged", [False, True])
async def test_a_validation_that_a_stop_cuts_short_is_completed_from_its_checkpoint(
    rig, monkeypatch, is_damaged
):
    async def never_at_step_three(request, response):
        if "val" in response.id and rig.validating == 3:
            await asyncio.Future()

    async def note_adapter(adapter, folder):
        loaded.append((folder / "adapter_model.safetensors").read_text().splitlines())

    monkeypatch.setattr("judgeloop_trainer.loop.validation._GROUPS_AT_ONCE", 1)
    settings = ["train={steps: 7, val_every: 3, max_staleness: 1, keep_checkpoints: 1}"]
    settings += [f"mirror=file://{rig.folder}/mirror"] if is_damaged else []
    rig.judge.before["verdict"] = never_at_step_three
    training = asyncio.create_task(rig.train(*settings))
    await rig.until(lambda: len(rig.metrics) == 5 and rig.validating == 3 and validation_versions(rig, 3))
    await rig.ask("stop")
    await training
    assert (rig.saved, [line["step"] for line in rig.validations]) == ([3, 5], [0])

    before, loaded, rig.engine.load = list(rig.learner.weights), [], note_adapter
    del rig.judge.before["verdict"]
    if is_damaged:
        (rig.run_dir / "checkpoints/global_step_3/weights.txt").write_text("")
    await rig.train(*settings)

    assert [line["step"] for line in rig.validations] == [0, 3, 6, 7]
    assert validation_versions(rig, 3) == [3, 3, 3]
    assert loaded[0] == before[:3]
    assert (rig.learner.weights[:5], len(rig.learner.weights)) == (before, 7)


async def test_a_stop_lets_the_checkpoint_that_is_being_written_end(rig):
    async def stop_meanwhile(_):
        if not rig.saved:
            await rig.ask("stop")
            await asyncio.sleep(0.1)

    rig.learner.before["save"] = stop_meanwhile
    await rig.train("train={steps: 50, save_every: 2}")
    assert (rig.summary["status"], rig.saved[0], rig.saved[-1]) == ("stopped", 2, len(rig.metrics))


async def test_weights_that_cannot_be_written_end_the_run_with_the_cause(rig, tuning):
    async def full_disk(step):
        if step == 2:
            raise OSError(28, "No space left on device")

    rig.learner.before["write_policy" if tuning else "export"] = full_disk
    with pytest.raises(UnavailableError, match="No space left"):
        await rig.train("train.steps=9", *tuning)
    assert rig.saved == [len(rig.metrics)]


async def test_a_best_step_whose_save_failed_is_saved_by_the_resume(rig):
    async def best_at_step_two(request, response):
        return scored(rig.validating == 2) if "val" in response.id else None

    async def fail_once_the_learner_has_moved_on(_):
        del rig.learner.before["save"]
        await rig.until(lambda: len(rig.metrics) >= 3)
        raise OSError(5, "Input/output error")

    rig.judge.before["verdict"], rig.learner.before["save"] = (
        best_at_step_two,
        fail_once_the_learner_has_moved_on,
    )
    settings = "train={steps: 6, val_every: 2, keep_checkpoints: 1}"
    with pytest.raises(UnavailableError, match="Input/output error"):
        await rig.train(settings)
    await rig.train(settings)
    assert (rig.saved, rig.summary["best_step"]) == ([2, 6], 2)


async def test_the_last_step_is_validated_once_however_long_its_version_takes_to_write(rig):
    rig.learner.before["export"] = lambda _: asyncio.sleep(0.2)
    await rig.train("train={steps: 2, val_every: 2}")
    assert [line["step"] for line in rig.validations] == [0, 2]


async def test_a_fork_validates_none_of_its_parents_steps(rig):
    await rig.train("train={steps: 5, save_every: 2, keep_checkpoints: 3}")
    fork = [f"run_dir={rig.folder / 'fork'}", f"fork.run={rig.run_dir}", "fork.step=3"]
    await rig.train("train={steps: 5, val_every: 2}", *fork)
    assert [line["step"] for line in rig.validations] == [0, 3, 4, 5]
