import json

import pytest
import yaml
from typer.testing import CliRunner

from judgeloop.main import build_app


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """Each test works in a folder of its own, with a cache of its own."""
    monkeypatch.setenv("JUDGELOOP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def cli():
    """The command in this process, which imports torch only once. Returns its output, or raises its error."""
    app = build_app()

    def run(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


@pytest.fixture
def write(tmp_path):
    """Write a list as JSON Lines or a dict as YAML, and return the path."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        as_lines = isinstance(content, list)
        path.write_text(
            "".join(json.dumps(row) + "\n" for row in content) if as_lines else yaml.dump(content)
        )
        return path

    return write


@pytest.fixture
def raw_row():
    """A made-up row in ABForge's raw format, good for both tasks."""

    def raw_row(number, references=2):
        focus = "<Candidate><Investigation_Focus>Part {}</Investigation_Focus></Candidate>"
        return {
            "Content": f"Paper {number} adds a gate to attention.",
            "Candidates": "".join(map(focus.format, range(references))),
            "Goal": "Test the gate.",
            "Rubric": '<Rubric><item num="1" level="critical" weight="3">It removes the gate.</item>'
            '<item num="2" level="minor" weight="1">It fixes the seed.</item></Rubric>',
            "refined_standard_plan": "Remove the gate.",
            "meta": {"title": f"Title {number}"},
        }

    return raw_row
