import pytest

from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe
from judgeloop_trainer.tracking import open_trackers

METRICS = {"step": 1, "reward_mean": 0.5, "kl": None, "status": "ok", "idle_seconds": {"judge": 2}}


def recipe(folder, **tracking):
    return Recipe(run_dir=folder, model={"name": "m"}, data={"train": "t"}, tracking=tracking)


def test_tensorboard_reads_the_steps_of_every_restart(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for step in (1, 2):
        with open_trackers(recipe(tmp_path, tensorboard=True)) as log:
            log(step, METRICS)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert sorted(events.Tags()["scalars"]) == ["idle_seconds/judge", "reward_mean"]
    assert sorted((point.step, point.value) for point in events.Scalars("reward_mean")) == [
        (1, 0.5),
        (2, 0.5),
    ]


def test_a_tracker_that_breaks_does_not_end_the_run(tmp_path, monkeypatch, caplog):
    with open_trackers(recipe(tmp_path, tensorboard=True)) as log:
        monkeypatch.setattr("tensorboardX.SummaryWriter.add_scalar", lambda *_: 1 / 0)
        log(1, METRICS)
        log(2, METRICS)
    assert caplog.text.count("TensorBoard failed") == 1


def test_a_tracker_that_cannot_start_says_so(tmp_path):
    (tmp_path / "tensorboard").write_text("a file, where a folder should be")
    with (
        pytest.raises(InputError, match="Cannot start TensorBoard"),
        open_trackers(recipe(tmp_path, tensorboard=True)),
    ):
        pass


def test_a_restart_continues_the_same_wandb_run(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    ids = []
    try:
        for step in (1, 2):
            with open_trackers(recipe(tmp_path, wandb={"project": "p"})) as log:
                log(step, METRICS)
                ids.append(wandb.run.id)
                assert (wandb.run.summary["step"], wandb.run.summary["idle_seconds/judge"]) == (step, 2)
    finally:
        wandb.teardown()
    assert ids[0] == ids[1]
