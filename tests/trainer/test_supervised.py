"""Supervised tuning through the trainer, which then has no judge and no rollout service."""

import json
import signal
import subprocess
import sys

import pytest
from safetensors.numpy import load_file

from judgeloop_common.errors import InputError, JudgeloopError
from judgeloop_common.recipe import Recipe, load_recipe
from judgeloop_store.run.saved import pick_checkpoint
from judgeloop_trainer import service
from tests.support.fakes import FakeLearner
from tests.support.runs import read_json, read_lines, run, step_logs, write_recipe
from tests.support.services import wait_for


def conversation(number):
    texts = [f"Question {number}", f"Answer {number}", "And?", "That is all." * (1 + number % 3)]
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return {"messages": messages[: 2 if number % 2 else 4], "task": ("long", "short")[number % 2]}


def supervised_recipe(folder, model, **train):
    path = write_recipe(folder, model, algorithm={"preset": "sft"}, train=train)
    for name, numbers in (("train", range(10)), ("val", range(10, 13))):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(conversation(n)) + "\n" for n in numbers))
    return path


async def train(path, learner, *overrides):
    recipe = load_recipe(Recipe, path, ["trainer.http_port=0", *overrides])
    await service.serve(recipe, learner.open)
    return recipe.run_dir


async def test_a_run_that_breaks_off_and_a_fork_learn_what_an_unbroken_run_does(tmp_path, tiny_model):
    path = supervised_recipe(tmp_path, tiny_model, epochs=2, val_every=4)
    whole, broken, fork = FakeLearner(), FakeLearner(), FakeLearner()
    folder = await train(path, whole)
    origins = [group.origin for log in step_logs(folder) for group in log.groups.values()]
    assert len(set(origins[:10])) == 10 and sorted(origins[:10]) == sorted(origins[10:])
    validations = read_lines(folder / "validation.jsonl")
    assert [(line["step"], line["loss"]) for line in validations] == [
        (step, pytest.approx(1 / (step + 1))) for step in (0, 4, 8, 10)
    ]
    assert {name: own["samples"] for name, own in validations[0]["tasks"].items()} == {"long": 2, "short": 1}
    summary = read_json(folder / "summary.json")
    assert (summary["best_step"], summary["val_loss_before"], summary["no_update_reason"]) == (10, 1, None)
    assert pick_checkpoint(folder, "best").name == "global_step_10"

    async def fail_in_step_7():
        if len(broken.weights) == 6:
            raise JudgeloopError("planted")

    broken.before["update"] = fail_in_step_7
    with pytest.raises(JudgeloopError, match="planted"):
        await train(path, broken, f"run_dir={tmp_path}/broken")
    log = tmp_path / "broken/rollouts/step_000007.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:2]))  # a row without its answer
    broken.before.clear()
    await train(path, broken, f"run_dir={tmp_path}/broken")
    await train(path, fork, f"run_dir={tmp_path}/fork", f"fork={{run: {folder}, step: 3}}")
    assert broken.weights == fork.weights == whole.weights

    with pytest.raises(InputError, match=r"algorithm.loss: sft -> cispo"):
        await train(path, whole, "algorithm.preset=cispo", f"discovery={tmp_path}")


def test_a_recipe_starts_from_a_finished_run_by_naming_it(tmp_path):
    def model(*overrides):
        return load_recipe(Recipe, write_recipe(tmp_path, "./first"), overrides).model

    (first := tmp_path / "first").mkdir()
    (first / "manifest.json").write_text("{}")
    (first / "recipe.yaml").write_text("model: {name: org/base, chat_template: /gone.jinja}")
    with pytest.raises(InputError, match="has not finished"):
        model()
    (first / "adapter").mkdir()
    assert (model().name, model().adapter, model().tokenizer) == (
        "org/base",
        first / "adapter",
        f"{first}/adapter",
    )
    with pytest.raises(InputError, match="judgeloop merge"):
        model("model.tuning=full")
    (first / "adapter").rename(first / "model")
    assert (model().name, model().adapter) == (f"{first}/model", None)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_run_resumes_exactly_and_rl_goes_on_from_it(tmp_path, tiny_model, ranks):
    recipe = supervised_recipe(tmp_path, tiny_model, steps=40, save_every=7, ranks_per_node=ranks)
    steps = run(recipe)
    summary = read_json(tmp_path / "run/summary.json")
    assert summary["val_loss_after"] < summary["val_loss_before"] / 2
    assert [path.name for path in tmp_path.glob("run/services/*.log")] == ["trainer.log"]

    killed = tmp_path / "killed"
    command = [sys.executable, "-m", "judgeloop", "serve", "trainer", recipe, f"run_dir={killed}"]
    with subprocess.Popen([*command, "trainer.http_port=0"]) as trainer:
        wait_for(lambda: len(read_lines(killed / "metrics.jsonl")) >= 9, timeout=400)
        trainer.send_signal(signal.SIGKILL)
    assert len(read_lines(killed / "metrics.jsonl")) < 40
    run(recipe, f"run_dir={killed}")
    assert [line["loss"] for line in read_lines(killed / "metrics.jsonl")] == [step["loss"] for step in steps]
    ours, theirs = (
        load_file(each / "adapter/adapter_model.safetensors") for each in (killed, tmp_path / "run")
    )
    assert all((ours[name] == theirs[name]).all() for name in theirs)

    if ranks == 1:
        (second := tmp_path / "second").mkdir()
        path = write_recipe(second, tmp_path / "run", train={"steps": 1, "val_temperature": 0})
        (second / "val.jsonl").write_text('{"prompt": "Question 3"}\n')
        run(path)
        assert '"text": "Answer' in (second / "run/rollouts/val_000000.jsonl").read_text().replace(
            '":"', '": "'
        )
