import subprocess
import sys
from pathlib import Path

import pytest

from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe, dump_recipe, load_recipe
from judgeloop_common.routing import resolve_task

MINIMAL = """model: {name: org/model}
data: {train: rows.jsonl, system_prompt: Caf\u00e9}
train: {learning_rate: 5e-4}
"""


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture
def minimal(tmp_path):
    return write(tmp_path / "recipes/base.yaml", MINIMAL)


def test_paths_follow_the_file_that_names_them_and_a_run_folder_is_never_inherited(
    minimal, tmp_path, monkeypatch
):
    write(minimal, MINIMAL + "run_dir: mine\n")
    smoke = write(
        tmp_path / "smoke.yaml", "extends: recipes/base.yaml\ntrain: {steps: 2}\ndata: {val: v.jsonl}"
    )
    (tmp_path / "here/local-model").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    recipe = load_recipe(Recipe, smoke, ["model.name=local-model"])
    assert (recipe.train.steps, recipe.train.learning_rate) == (2, 5e-4)
    assert [recipe.data.train[0].path, recipe.data.val[0].path, recipe.model.name] == [
        str(tmp_path / name) for name in ("recipes/rows.jsonl", "v.jsonl", "here/local-model")
    ]
    assert recipe.run_dir == tmp_path / "runs/smoke"


def test_the_resolved_recipe_loads_as_the_same_recipe_from_anywhere(minimal, tmp_path):
    for path in (minimal, Path(__file__).parents[2] / "cli/judgeloop/demo/recipe.yaml"):
        recipe = load_recipe(Recipe, path, ["algorithm={preset: dapo, clip_high: 0.4}"])
        assert (recipe.algorithm.clip_high, recipe.algorithm.dynamic_sampling) == (0.4, True)
        again = load_recipe(Recipe, write(tmp_path / "elsewhere/recipe.yaml", dump_recipe(recipe)))
        assert again.model_dump() == recipe.model_dump()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_recipe_saved_on_windows_reads_the_same(minimal, encoding):
    clean = load_recipe(Recipe, minimal)
    minimal.write_bytes(MINIMAL.replace("\n", "\r\n").encode(encoding))
    assert load_recipe(Recipe, minimal) == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must be a YAML mapping"),
        ("model: [", "line 1: this is not valid YAML"),
        ("model: {name: a}", r"`data` is required"),
        (MINIMAL + "train: {}", "line 4: `train` is given twice"),
        (MINIMAL + "rolout: {}", "unknown key `rolout`. The nearest valid key is `rollout`"),
        (MINIMAL + "rollout: {colour: red}", "unknown key `colour`. The valid keys are host, "),
        (MINIMAL + "rollout: {n: 8}", "for `n`, set `train.group_size`"),
        (MINIMAL + "num_generations: 8", "for `num_generations`, set `train.group_size`"),
        (MINIMAL + "trainer: {total_epochs: 2}", "for `total_epochs`, set `train.epochs`"),
        (MINIMAL + "actor_rollout_ref: {actor: {optim: {lr: 1}}}", "for `lr`, set `train.learning_rate`"),
        (MINIMAL + "judge: {tasks: {t: {grader: math, temperature: 0}}}", "The valid keys are weight"),
        (MINIMAL + "rollout: {top_p: 2}", r"rollout\.top_p: .* not 2"),
        (MINIMAL + "rollout: {temperature: .nan}", r"rollout\.temperature"),
        (
            MINIMAL + "judge: {tasks: {t: {grader: regex, patern: a}}}",
            r"judge\.tasks\.t: unknown key `patern`",
        ),
        (MINIMAL + "judge: {tasks: {t: {}}}", r"`judge\.tasks\.t\.grader` is required"),
        (
            MINIMAL + "judge: {tasks: {t: {grader: REGEX}}}",
            r"t\.grader` must be one of .*'regex'.* not 'REGEX'",
        ),
        (MINIMAL + "extends: base.yaml", "extends itself"),
        (MINIMAL + "extends: gone.yaml", r"Cannot read the recipe .*gone\.yaml"),
    ],
)
def test_a_wrong_recipe_says_what_and_where(minimal, text, message):
    with pytest.raises(InputError, match=message):
        load_recipe(Recipe, write(minimal, text))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.steps", "Write key=value"),
        ("train={steps: 1, epochs: 1}", "not both"),
        ("model.lora.alpha=0", "alpha"),
    ],
)
def test_a_wrong_override_says_why(minimal, override, message):
    with pytest.raises(InputError, match=message):
        load_recipe(Recipe, minimal, [override])


def test_the_recipe_reference_is_current_and_describes_every_key():
    docs = Path(__file__).parents[2] / "docs"
    fresh = subprocess.run(
        [sys.executable, docs / "recipe_reference.py"], capture_output=True, text=True, check=True
    )
    assert fresh.stdout == (docs / "recipe-reference.md").read_text(), "run `make docs`"
    assert "|  |\n" not in fresh.stdout


def test_a_backend_of_another_kind_inherits_no_keys(minimal):
    write(minimal, MINIMAL + "judge: {backend: {url: 'http://127.0.0.1:1/v1', model: large}}")
    assert load_recipe(Recipe, minimal, ["judge.backend.kind=openai"]).judge.backend.model == "large"
    changed = load_recipe(Recipe, minimal, ["judge.backend={kind: embedded, model: small}"])
    assert changed.judge.backend.model == "small"


def test_a_key_of_the_users_own_that_is_called_kind_is_merged_like_any_other(minimal):
    write(minimal, MINIMAL + "environments: {game: {kind: python, file: game.py, options: {size: 9}}}")
    changed = load_recipe(Recipe, minimal, ["environments.game.options.kind=maze"])
    assert changed.environments["game"].options == {"size": 9, "kind": "maze"}


def test_a_rows_task_may_go_on_after_a_separator_but_not_within_a_word():
    tasks = ["math", "math_hard", "task1"]
    assert [resolve_task(name, tasks) for name in ("math/v2", "math_hard.1", "task1")] == tasks
    for name in ("mathvista", "task10", "math@second"):
        with pytest.raises(InputError, match="has no task"):
            resolve_task(name, tasks)
