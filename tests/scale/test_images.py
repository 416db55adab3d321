"""Whole runs on drawn images: from a row or an observation to the engine, the judge and the learner."""

import json
import shutil

import pytest
from safetensors.torch import load_file

from tests.support.models import SMOLVLM_TILE, draw_image, save_tiny_vision_model, small_smolvlm
from tests.support.provider import Provider
from tests.support.reference import relative_error
from tests.support.runs import assert_on_policy, read_json, read_lines, run, step_logs, write_recipe
from tests.support.services import VLLM_CPU, judgeloop

pytestmark = pytest.mark.scale

DRAWN = {
    "red.png": draw_image("red", "circle", SMOLVLM_TILE),
    "blue.png": draw_image("blue", "triangle", SMOLVLM_TILE),
}
SHOWN = [{"prompt": "Describe it.", "image": name} for name in DRAWN]
ON_POLICY = {"max_staleness": 0, "steps": 2}

GALLERY = """
from pathlib import Path

class Environment:
    def reset(self, row, seed):
        return ["Now this:", Path(__file__).with_name("red.png").read_bytes()]

    def step(self, action):
        return ["And this:", Path(__file__).with_name("blue.png").read_bytes()], len(action) / 10, False
"""


def pictured_recipe(folder, model, rows, **sections):
    recipe = write_recipe(folder, model, **sections)
    for name, file in DRAWN.items():
        (folder / name).write_bytes(file)
    for split in ("train", "val"):
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return recipe


def judged_by(provider):
    scale = {"grader": "scale", "template": "Is this apt? {{ response }}", "levels": 2}
    return {"backend": {"url": provider.url, "model": "judge"}, "tasks": {"task": scale}}


def test_qwen_vl_learns_an_answer_that_only_the_image_gives_away(tmp_path):
    def rate(request):
        """One token cannot suit both images, so a policy that is blind earns half at most."""
        said = request.text.splitlines()[-2]
        suits = said[:1].isupper() if request.images == [DRAWN["red.png"]] else said[-1:].isdigit()
        return {"reason": "So.", "rating": 1 + suits}

    with Provider(reply=rate, record=False) as provider:
        recipe = pictured_recipe(
            tmp_path,
            save_tiny_vision_model(tmp_path / "model", "qwen2_5_vl"),
            SHOWN,
            rollout={"max_new_tokens": 1, "max_batch": 128},
            judge=judged_by(provider),
            train=ON_POLICY | {"steps": 40, "group_size": 64, "learning_rate": 4e-4},
        )
        steps = run(recipe)
        answers = tmp_path / "answers.jsonl"
        assert judgeloop("infer", recipe, "--model", tmp_path / "run", "--out", answers).returncode == 0
        assert judgeloop("eval", recipe, answers).returncode == 0
    assert_on_policy(steps)
    print(f"reward {steps[0]['reward_mean']:.2f} to {steps[-1]['reward_mean']:.2f}")
    assert steps[0]["reward_mean"] < 0.3 and steps[-1]["reward_mean"] > 0.8
    assert [line["score"] for line in read_lines(tmp_path / "answers.scores.jsonl")[1:]] == [1, 1]


@pytest.mark.parametrize("engine", ["embedded", "vllm"])
def test_smolvlm_trains(engine, tmp_path):
    with Provider(reply=lambda request: {"reason": "So.", "rating": 1 + len(request.text) % 2}) as provider:
        recipe = pictured_recipe(
            tmp_path,
            small_smolvlm(tmp_path / "model"),
            SHOWN,
            val_rows=0,
            rollout={"engine": engine, "vllm": VLLM_CPU, "max_new_tokens": 6},
            judge=judged_by(provider),
            train=ON_POLICY | {"learning_rate": 1e-3},
        )
        assert_on_policy(run(recipe))
    assert {image for request in provider.requests for image in request.images} == set(DRAWN.values())


def test_two_ranks_train_on_observed_images_and_replay_them_from_the_log(tmp_path):
    (tmp_path / "gallery.py").write_text(GALLERY)
    gallery = {"kind": "python", "file": "gallery.py", "max_turns": 2, "judge_weight": 1}
    with Provider() as provider:
        judge = judged_by(provider)
        judge["tasks"]["gallery"] = judge["tasks"]["task"]
        recipe = pictured_recipe(
            tmp_path,
            save_tiny_vision_model(tmp_path / "model", "qwen2_5_vl"),
            # Then in most rounds one rank has no image.
            [{"task": "gallery", "prompt": "Look."}, {"task": "task", "prompt": "Only words."}],
            val_rows=0,
            environments={"gallery": gallery},
            judge=judge,
            train=ON_POLICY | {"ranks_per_node": 2, "learning_rate": 1e-3},
        )
        assert_on_policy(run(recipe))
        shown = {tuple(request.images) for request in provider.requests}
        assert shown == {(), (DRAWN["red.png"], DRAWN["blue.png"], DRAWN["blue.png"])}

        folder = tmp_path / "run"
        trained = load_file(folder / "adapter/adapter_model.safetensors")
        shutil.rmtree(folder / "checkpoints")
        run(recipe, "train.ranks_per_node=1")
    assert read_json(folder / "summary.json")["idle_seconds"]["replay"] > 0
    assert len(step_logs(folder)) == 2 and len(list(folder.glob("rollouts/images/*"))) == 2
    assert relative_error(load_file(folder / "adapter/adapter_model.safetensors"), trained) < 1e-2
