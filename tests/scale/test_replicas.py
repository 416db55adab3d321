"""`judgeloop run` with several rollout replicas."""

import socket

import pytest

from tests.cli.test_run import after_step, alive, running
from tests.support.runs import read_json, write_recipe
from tests.support.services import scrape, wait_for

pytestmark = pytest.mark.scale


def test_every_replica_generates_and_a_repeated_sigterm_still_saves(tiny_model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    rollout = {"replicas": 2, "http_port": port, "grpc_port": 0}
    recipe = write_recipe(tmp_path, tiny_model, rollout=rollout, train={"steps": 100_000})
    run_dir = tmp_path / "run"
    with running(recipe) as process:
        family = after_step(process, run_dir, 1)
        urls = [read_json(run_dir / f"services/{name}.json")["http_url"] for name in ("rollout", "rollout-2")]
        assert urls[0].endswith(f":{port}")
        wait_for(lambda: all(scrape(url)["judgeloop_rollout_samples_total"] for url in urls))
        process.terminate()
        assert any("after a checkpoint" in line for line in process.stdout)
        process.terminate()
        assert process.wait(120) == 75
    assert (run_dir / f"checkpoints/global_step_{read_json(run_dir / 'summary.json')['step']}").exists()
    assert alive(family) == []
