import shutil

import pytest

from tests.deploy.cluster import Cluster
from tests.deploy.compose import Compose
from tests.deploy.engine import docker_engine
from tests.deploy.namespace import ROOT


@pytest.fixture(scope="session")
def engine():
    with docker_engine() as started:
        yield started


@pytest.fixture(scope="module")
def controller():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def compose(engine, tmp_path):
    """Compose in a fresh copy of the repository, so that a developer's own .env plays no part."""
    private = shutil.ignore_patterns(".git", ".venv*", ".*_cache", "*.env", "__pycache__", "runs")
    project = Compose(engine, shutil.copytree(ROOT, tmp_path / "judgeloop", ignore=private))
    yield project
    print(project("logs", "--tail=60", check=False).stdout)
    project("down", "--volumes", "--remove-orphans", "--timeout=1")


@pytest.fixture
def folder(tmp_path, tiny_model):
    """A user's folder, with a tiny model in it that the containers' user can read."""
    folder = tmp_path / "my project"
    for file in shutil.copytree(tiny_model, folder / "model").iterdir():
        file.chmod(0o644)
    (folder / "model").chmod(0o755)
    return folder
