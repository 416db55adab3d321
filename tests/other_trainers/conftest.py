import json
import subprocess
import sys

import pytest

from tests.judge.harness import RUBRIC, checklist_output
from tests.other_trainers.environments import ROOT
from tests.support.provider import Provider
from tests.support.services import serving


def by_keyword(request):
    """A response with GOOD scores 1, one with BROKEN gets no verdict, and any other scores a third."""
    if "BROKEN" in request.text:
        return "prose"
    return checklist_output("yes", "yes" if "GOOD" in request.text else "no")


@pytest.fixture
def provider():
    with Provider(reply=by_keyword) as running:
        yield running


@pytest.fixture
def settings(provider):
    return {"backend": {"url": provider.url, "model": "m"}, "tasks": {"support": RUBRIC}, "max_retries": 0}


@pytest.fixture
def judge(settings, tmp_path):
    with serving("judge", tmp_path, f"judge={json.dumps(settings)}") as running:
        yield running


@pytest.fixture(scope="session")
def client_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("client")
    build = [sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT / "clients"]
    subprocess.run(build, check=True)
    return next(folder.glob("*.whl"))
