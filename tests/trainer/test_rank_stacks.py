"""A real rank prints its stacks when it has stalled, and at no other end of a run."""

import asyncio
import os
from pathlib import Path

import psutil
import pytest

from judgeloop_common.errors import UnavailableError
from judgeloop_common.recipe import Recipe, load_recipe
from judgeloop_trainer import service
from judgeloop_trainer.learner.hosting.rank_pool import open_rank_pool
from judgeloop_trainer.learner.hosting.remote import open_learner
from tests.support.own_algorithm import Hangs
from tests.support.services import wait_for

pytestmark = pytest.mark.story


class Endless:
    """The process that unpickles this leaves its id in a folder, and then waits for ever."""

    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return exec, (
            f"import os, time; os.makedirs({self.folder!r} + f'/{{os.getpid()}}'); time.sleep(1e6)",
        )


async def test_a_rank_that_is_ended_during_a_call_prints_nothing(rig, capfd):
    """Its stacks would blame it for a Ctrl-C or an outage, and run into the line that names the cause."""
    rig.write(val_rows=0)
    async with open_rank_pool(load_recipe(Recipe, rig.recipe)) as ranks:
        call = asyncio.create_task(ranks.call("start", [(Endless(rig.folder / "rank"),)]))
        [note] = await asyncio.to_thread(wait_for, lambda: list(rig.folder.glob("rank/*")), 120)
        ranks.end(UnavailableError("The judge has gone."))
        with pytest.raises(UnavailableError, match="The judge has gone"):
            await call
        await asyncio.to_thread(wait_for, lambda: not psutil.pid_exists(int(note.name)))
    assert "most recent call first" not in capfd.readouterr().err


async def test_a_stalled_rank_says_where_it_is(rig, capfd, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    monkeypatch.setattr(service, "recipe_algorithm", lambda *_: Hangs())
    rig.write(val_rows=0, model={"dtype": "float32", "device": "cpu"})
    rig.learner.open = open_learner
    with pytest.raises(UnavailableError, match="stalled in the stage `learner`"):
        await rig.train("train={max_probe_gap: 100, stall_seconds: 10}")
    stack = capfd.readouterr().err.partition("own_algorithm.py")[2]
    assert "in loss" in stack and "in answer_calls" in stack
