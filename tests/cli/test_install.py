"""The package as users get it, in new environments outside the checkout."""

import json
import subprocess
import sys
import urllib.request
import venv
from pathlib import Path

import pytest

from tests.support import services
from tests.support.runs import read_json

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def install(folder, requirement):
    venv.create(folder, with_pip=True)
    pip = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt"]
    subprocess.run([*pip, requirement], check=True, cwd=folder)
    return [str(folder / "bin/judgeloop")]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)  # through the sdist
    return next(folder.glob("*.whl"))


def test_without_extras_there_is_no_torch_and_the_judge_works(wheel, tmp_path, monkeypatch):
    monkeypatch.setattr(services, "COMMAND", install(tmp_path / "env", wheel))
    assert not list(tmp_path.glob("env/lib/*/site-packages/torch*"))
    with services.serving("judge", tmp_path) as judge:
        body = json.dumps({"task": "math", "prompt": "6 x 7?", "response": "It is 42.", "reference": "42"})
        request = urllib.request.Request(
            f"{judge.url}/v1/reward", body.encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request, timeout=60) as reply:
            assert json.load(reply)["score"] == 1
    refused = services.judgeloop("demo", cwd=tmp_path)
    assert (refused.returncode, "`train` extra" in refused.stderr) == (2, True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs(source, wheel, tmp_path, monkeypatch):
    url = wheel.as_uri() if source == "wheel" else f"git+file://localhost{ROOT}"
    monkeypatch.setattr(services, "COMMAND", install(tmp_path / "env", f"judgeloop[train] @ {url}"))
    result = services.judgeloop("demo", "train.steps=1", "train.val_samples=1", cwd=tmp_path, timeout=900)
    assert result.returncode == 0, result.stderr
    assert "  before " in result.stdout
    assert read_json(tmp_path / "runs/demo/summary.json")["status"] == "finished"
