"""Tool servers as a user meets them: the example recipes, and the real command with a real model."""

import json
import os
import random
import sys
from pathlib import Path

import pytest

from judgeloop_common.recipe import Recipe, load_recipe
from tests.support.episodes import Stage, call
from tests.support.runs import read_lines, write_recipe
from tests.support.services import judgeloop
from tests.support.tool_servers import MCP_COUNTER, OPENENV_GAMES, ROOT, Served, openenv_python

pytestmark = pytest.mark.agents

EXAMPLES = ROOT / "recipes/agents"


def example(name, model, **changes):
    recipe = load_recipe(Recipe, EXAMPLES / f"{name}.yaml")
    (config,) = recipe.environments.values()
    return Stage(model, **config.model_dump() | changes), read_lines(Path(recipe.data.train[0].path))[0]


async def test_the_openenv_example_can_be_won(tiny_model):
    with Served(openenv_python("openenv-0.10.0"), EXAMPLES / "openenv_server.py") as served:
        stage, row = example("openenv", tiny_model, url=served.url)
        guesses = [call("step", number=n) for n in (0, random.Random(3).randint(1, row["highest"]))]
        assert (await stage.play(guesses, seed=3, **row)).outcome.reward == pytest.approx(0.9)


async def test_the_mcp_example_can_be_won(tiny_model, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    stage, row = example("mcp", tiny_model)
    assert (await stage.play([call("double"), call("double"), call("add_one")], **row)).outcome.reward == 1


def test_check_refuses_a_row_before_its_command_starts(tiny_model, tmp_path):
    mcp = {"kind": "mcp", "allow_commands": [["true"]], "evaluate_tool": {"name": "grade"}}
    recipe = write_recipe(tmp_path, tiny_model, val_rows=0, judge={"tasks": {}}, environments={"task": mcp})
    servers = [{"command": "true"}, {"command": "touch", "args": [str(tmp_path / "started")]}]
    rows = [{"prompt": "Go.", "mcp_config": {"local": server}} for server in servers]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    done = judgeloop("check", recipe)
    assert done.returncode == 2 and "row 2" in done.stderr and "allow_commands" in done.stderr
    assert not (tmp_path / "started").exists()


def test_one_run_trains_a_real_model_on_both_kinds(tiny_model, tmp_path):
    with (
        Served(openenv_python("openenv-0.10.0"), OPENENV_GAMES) as games,
        Served(*MCP_COUNTER, cwd=tmp_path) as counter,
    ):
        server = {"url": f"{counter.url}/mcp", "headers": {"Authorization": "Bearer ${COUNTER_KEY}"}}
        environments = {
            "words": {"kind": "openenv", "url": f"{games.url}/narrow", "actions": "text", "max_turns": 2},
            "counter": {
                "kind": "mcp",
                "servers": {"counter": server},
                "setup_tool": {"name": "start", "arguments": {"Goal": 1}},
                "evaluate_tool": {"name": "grade"},
                "agent_tools": ["say"],
                "actions": "text",
                "max_turns": 2,
            },
        }
        sources = [{"path": "train.jsonl", "task": name} for name in environments]
        sections = {"data": {"train": sources}, "judge": {"tasks": {}}, "environments": environments}
        recipe = write_recipe(tmp_path, tiny_model, rows=1, val_rows=0, **sections)
        done = judgeloop("run", recipe, "train.steps=2", env={"COUNTER_KEY": "open-sesame"}, timeout=400)
    assert done.returncode == 0, done.stderr
    steps = read_lines(tmp_path / "run/metrics.jsonl")
    assert [(step["samples"], step["samples_failed"]) for step in steps] == [(8, 0)] * 2
    assert all(step["grad_norm"] > 0 and step["turns_mean"] > 1 for step in steps)
    assert {"done", "turns"} <= steps[0]["endings"].keys()
    assert (tmp_path / "run/adapter/adapter_model.safetensors").exists()
