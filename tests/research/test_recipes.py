import json
from pathlib import Path

import pytest

from judgeloop_common.recipe import Recipe, load_recipe
from tests.support.services import judgeloop

FOLDER = Path(__file__).parents[2] / "recipes"
PATHS = sorted(path for path in FOLDER.rglob("*.yaml") if "runs" not in path.relative_to(FOLDER).parts)


def test_every_recipe_validates_has_a_folder_of_its_own_and_says_if_it_was_run():
    assert len({load_recipe(Recipe, path).run_dir for path in PATHS}) == len(PATHS) >= 12
    for path in PATHS:
        assert path.read_text().splitlines()[1].startswith(("# Run ", "# Not run.")), path


def test_the_arms_resolve_to_their_published_values():
    arms = {path.stem: load_recipe(Recipe, path).algorithm for path in FOLDER.glob("dapo/*.yaml")}
    assert {
        name: (arm.ratio, arm.clip_low, arm.clip_high, arm.dynamic_sampling, bool(arm.overlong_shaping))
        for name, arm in arms.items()
    } == {
        "baseline": ("token", 0.2, 0.2, False, False),
        "dynamic": ("token", 0.2, 0.4, True, False),
        "overlong": ("token", 0.2, 0.4, True, True),
        "gspo": ("sequence", 3e-4, 4e-4, False, False),
    }
    assert {arm.updates_per_step for arm in arms.values()} == {4}


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_gsm8k_recipe_trains(public_data, tmp_path):
    questions = public_data / "gsm8k/questions.jsonl"
    overrides = [f"data.train={questions}", f"data.val.path={questions}", f"run_dir={tmp_path}/run"]
    done = judgeloop("run", FOLDER / "gsm8k-smoke.yaml", *overrides, timeout=1100)
    assert done.returncode == 0, done.stderr
    steps = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [(step["samples"], step["samples_failed"]) for step in steps] == [(16, 0)] * 3
    assert any(step["grad_norm"] > 0 for step in steps), "no group had both a right and a wrong answer"
    assert (tmp_path / "run/adapter/adapter_model.safetensors").exists()
