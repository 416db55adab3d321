"""`judgeloop init`: each template is a folder that works where it is written."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from judgeloop.init.command import TEMPLATES, Template
from judgeloop.main import build_app
from judgeloop_common.errors import InputError
from judgeloop_common.recipe import JudgeRecipe, load_recipe
from judgeloop_common.recipe.unknown_keys import OUR_KEYS
from tests.support import services
from tests.support.runs import read_json

RECIPES = Path(__file__).parents[2] / "recipes"


def init(*arguments):
    result = CliRunner().invoke(build_app(), ["init", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("template", Template)
def test_a_templates_recipes_name_nothing_outside_its_folder(template, tmp_path):
    assert "\n  judgeloop " in init(template, tmp_path)
    assert not [path for path in tmp_path.rglob("*") if path.is_symlink() or path.suffix == ".template"]
    for path in tmp_path.glob("*.yaml"):
        assert "recipes/" not in path.read_text() and "../" not in path.read_text()
        if "./runs/" not in path.read_text() and "after-sft" not in path.read_text():  # that run comes first
            load_recipe(JudgeRecipe, path)


def test_abforges_recipes_are_kept_once():
    linked = {path.resolve() for path in (TEMPLATES / "abforge").iterdir()}
    assert linked >= {path.resolve() for path in RECIPES.glob("abforge/*.yaml")}


def test_no_file_of_the_users_is_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "cd rubric" in init()
    (tmp_path / "val.jsonl").write_text("mine")
    with pytest.raises(InputError, match=r"val\.jsonl exists already"):
        init("MATH", ".")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rubric", "val.jsonl"]


def test_each_key_that_stands_for_another_trainers_is_in_the_reference():
    schema = JudgeRecipe.model_json_schema()

    def has(section, keys):
        for option in section.get("anyOf", [section]):
            option = schema["$defs"][option["$ref"].rpartition("/")[2]] if "$ref" in option else option
            inner = option.get("properties", {}).get(keys[0])
            if option.get("additionalProperties") or (inner and (len(keys) == 1 or has(inner, keys[1:]))):
                return True
        return False

    assert [key for key in OUR_KEYS.values() if not has(schema, key.split("."))] == []


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("template", ["rubric", "math", "agent", "sft"])
def test_a_template_runs_as_its_readme_begins(template, tmp_path):
    commands = [line.split()[1:] for line in init(template, tmp_path).splitlines() if "  judgeloop " in line]
    for command in commands:
        done = services.judgeloop(*command, cwd=tmp_path, timeout=3000)
        print(done.stdout)
        assert done.returncode == 0, done.stderr
    for summary in map(read_json, tmp_path.glob("runs/*/summary.json")):
        assert summary["status"] == "finished" and not summary.get("no_update_reason")
    assert (tmp_path / "runs/recipe/adapter").is_dir()
