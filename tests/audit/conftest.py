import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from judgeloop.main import build_app
from judgeloop_common.errors import JudgeloopError
from tests.support.provider import Provider
from tests.support.services import serving


@dataclass
class Outcome:
    text: str
    error: JudgeloopError | None
    document: dict | None

    @property
    def task(self):
        return self.document["tasks"][0]

    @property
    def checks(self):
        return self.task["checks"]

    @property
    def failed(self):
        return {name for name, check in self.checks.items() if check["status"] == "FAIL"}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def app():
    return build_app()


@pytest.fixture
def audit(app, capsys):
    """The command in this process, on a list of rows or a path."""

    def run(recipe, answers, *options):
        if isinstance(answers, list):
            Path("answers.jsonl").write_text("".join(json.dumps(row) + "\n" for row in answers))
            answers = "answers.jsonl"
        (out := Path("audit.json")).unlink(missing_ok=True)
        arguments = ["audit", recipe, *([answers] if answers else []), "--out", out, *options]
        result = CliRunner().invoke(app, list(map(str, arguments)))
        if result.exception and not isinstance(result.exception, JudgeloopError):
            raise result.exception
        return Outcome(result.stdout, result.exception, json.loads(out.read_text()) if out.exists() else None)

    return run


def _recipe(provider):
    def backend(model, price):
        return {"url": provider.url, "model": model, "prices": {"input": price, "output": 4 * price}}

    scale = {"grader": "scale", "levels": 11, "template": "{{ prompt }}\n{{ response }}"}
    criteria = ["It has fact4.", "It has fact0.", {"text": "It has fact9.", "weight": -1}]
    rules = {
        "says_no": {"grader": "regex", "pattern": "no+", "min_matches": 4},
        "long": {"grader": "length", "max_tokens": 2},
        "repeats": {"grader": "repetition", "ngram": 2},
    }
    tasks = {
        "alone": scale,
        "together": {"grader": "listwise"},
        "watched": scale,
        "watched@second": scale | {"backend": backend("large", 10)},
        "checklist": {"grader": "weighted", "parts": {"rubric": {"grader": "rubric", "criteria": criteria}}},
        "rule": {"grader": "regex", "pattern": "fact4"},
        "rules": {"grader": "weighted", "parts": rules},
    }
    return {"judge": {"backend": backend("small", 1), "tasks": tasks, "hedge": False, "max_retries": 0}}


@dataclass
class RunningJudge:
    provider: Provider
    recipe: Path
    """Names the running judge."""
    own_recipe: Path
    """Has the command start one."""


@pytest.fixture(scope="session")
def running_judge(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judge")
    with Provider() as provider:
        (own := folder / "own.yaml").write_text(yaml.safe_dump(_recipe(provider)))
        with serving("judge", folder, own) as judge:
            (recipe := folder / "recipe.yaml").write_text(f"extends: own.yaml\njudge: {{url: '{judge.url}'}}")
            yield RunningJudge(provider, recipe, own)


@pytest.fixture
def service(running_judge):
    """A real judge service in front of a provider, whose `reply` is the test's to set."""
    provider = running_judge.provider
    provider.reply, provider.latency, provider.calls, provider.requests = None, 0, 0, []
    return running_judge
