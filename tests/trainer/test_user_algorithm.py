"""`algorithm.file`, and distillation."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from judgeloop.check.algorithm import try_user_algorithm
from judgeloop.check.report import Report
from judgeloop.launch.bundle import LaunchBundle
from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe, load_recipe
from judgeloop_store.data import load_data
from judgeloop_store.data.teacher import require_fitting_teacher
from judgeloop_store.tokenizer import PolicyTokenizer
from judgeloop_trainer.algorithm.batch import Completion, PromptGroup
from judgeloop_trainer.algorithm.policy_gradient import Cispo
from judgeloop_trainer.learner.learner import Learner
from judgeloop_trainer.learner.messages import LearnerSettings, PolicySettings
from tests.support.fakes import failed, scored
from tests.support.models import save_tiny_model, tiny_tokenizer
from tests.support.reference import load_reference, reference_logprobs
from tests.support.runs import read_json, read_lines, run, write_recipe

EXAMPLES = Path(__file__).parents[2] / "recipes/algorithms"


async def test_own_advantages_never_see_a_failed_sample_and_the_file_is_part_of_the_run(rig):
    async def fail_one(request, response):
        return failed("FAILURE_NO_VERDICT") if response.id == "train-0-1" else scored(1)

    file = rig.folder / "mine.py"
    file.write_text("def advantages(samples):\n    return [1 / 0]")
    rig.judge.before["verdict"] = fail_one
    rig.write(val_rows=0, algorithm={"file": "mine.py"}, train={"steps": 2, "max_failed_share": 1})
    with pytest.raises(InputError, match=r"mine.py, line 2: `advantages` raised ZeroDivisionError"):
        await rig.train()
    file.write_text((EXAMPLES / "relative_length.py").read_text())  # no step has been learnt from yet
    first, _ = await rig.train()
    log = rig.logs[0]
    [advantages] = [entry["advantages"] for entry in log.committed["groups"] if entry["group"] == 0]
    lengths = np.array([len(sample.tokens) for sample in log.groups[0].in_order()])[[0, 2, 3]]
    scaled = 1 / (1 + 0.2 * lengths / lengths.mean())
    assert advantages.pop(1) is None and advantages == pytest.approx(scaled - scaled.mean())
    assert first["algorithm/scale_spread"] > 0

    moved = file.rename(rig.folder / "moved.py")
    assert len(await rig.train(f"algorithm.file={moved}", "train.steps=3")) == 3
    moved.write_text(moved.read_text().replace("0.2", "0.3"))
    with pytest.raises(InputError, match=r"moved.py, or a file that it imports, is not what.*fork.step=3"):
        await rig.train(f"algorithm.file={moved}", "train.steps=4")
    fork = f"fork={{run: {rig.run_dir}, step: 1}}"
    with pytest.raises(InputError, match=r"Rebuilding step 1 .* needs its algorithm.file as it was"):
        await rig.train(f"algorithm.file={moved}", fork, f"run_dir={rig.folder}/fork")


async def test_prompts_that_stay_flat_are_skipped_for_a_while_also_after_a_resume(rig):
    async def flat_for_one_row(request, response):
        return scored(1) if request.prompt.endswith("0") else None

    rig.judge.before["verdict"] = flat_for_one_row
    settings = {"algorithm": {"file": str(EXAMPLES / "skip_flat_prompts.py")}, "data": {"shuffle": False}}
    rig.write(rows=4, val_rows=0, train={"max_staleness": 0}, **settings)
    await rig.train("train.steps=4")
    await rig.train("train.steps=8")
    groups = [group for log in rig.logs for group in log.groups.values()]
    assert [len(group.samples) for group in groups if group.row == 0] == [4, 4, 0, 0, 4]
    assert all(group.samples for group in groups if group.row)
    assert [line["groups_trained"] for line in rig.metrics] == [2] * 8


@pytest.fixture
def checked(tmp_path, tiny_model):
    def checked(code):
        (tmp_path / "mine.py").write_text(f"import numpy as np\n{code}")
        path = write_recipe(tmp_path, tiny_model, rows=1, val_rows=0, algorithm={"file": "mine.py"})
        recipe, report = load_recipe(Recipe, path), Report()
        try_user_algorithm(recipe, load_data(recipe, tokenizer)[0], report)
        return report

    tokenizer = PolicyTokenizer(load_recipe(Recipe, write_recipe(tmp_path, tiny_model)).model)
    return checked


@pytest.mark.filterwarnings("ignore:invalid value")
def test_check_refuses_a_wrong_file_by_name(checked):
    standardised = "r = np.array([s.reward for s in samples]); return (r - r.mean()) / r.std()"
    for code, cause in {
        "def advantage(samples): ...": "defines none of",
        "def loss(": "Cannot load.*SyntaxError",
        "def loss(logprobs, advantages): ...": r"must be `loss\(inputs\)`",
        "def advantages(samples): return [1]": "a number for each of 4 samples, not 1 values",
        "def advantages(samples): return np.ones((4, 2))": "single numbers",
        f"def advantages(samples): {standardised}": r"finite numbers, not \[nan.*\[1.0, 1.0",
        "def loss(inputs): return inputs.logprobs.mean()": r"each token, \[9\], not the shape \[\]",
        "def loss(inputs): return inputs.logprobs.log()": "9 of 9 are NaN",
        "def loss(inputs): return inputs.advantages": "that have a gradient",
        "def loss(inputs): return inputs.logprobs, {'n': inputs.lengths}": "its metric `n`",
        "def loss(inputs): return inputs.log_probs": "line 2: `loss` raised AttributeError",
    }.items():
        with pytest.raises(InputError, match=f"(?=.*mine.py).*{cause}"):
            checked(code)
    report = checked("def advantages(samples, group, step): return group.extra['gold']")
    assert "KeyError" in report.warnings[0] and "mine.py defines advantages" in report.lines()[0]


def test_a_launcher_carries_the_file_its_imports_and_the_teacher(tmp_path, tiny_model):
    (tmp_path / "mine.py").write_text("from helper import loss")
    (tmp_path / "helper.py").write_text("def loss(inputs): ...")
    path = write_recipe(tmp_path, "org/model", algorithm={"file": "mine.py", "teacher": str(tiny_model)})
    bundle = LaunchBundle(load_recipe(Recipe, path), inputs=True)
    shipped = bundle.settings["algorithm"]
    assert {shipped["file"], "code/helper.py", f"{shipped['teacher'][2:]}/config.json"} <= bundle.files.keys()


def test_the_teacher_adds_the_gradient_of_the_reverse_kl(tiny_model, tmp_path):
    teacher = save_tiny_model(tmp_path, num_hidden_layers=1)
    policy = PolicySettings(str(tiny_model), tuning="full", device="cpu", temperature=0.7)
    learner = Learner(LearnerSettings(policy, Cispo(teacher=str(teacher), teacher_coef=0.5)))
    prompt, answers = np.int32([5, 6, 7]), [np.int32([9, 8, 2]), np.int32([4, 2])]
    student = load_reference(tiny_model)
    own = reference_logprobs(student, prompt, answers, temperature=0.7)
    with torch.no_grad():
        gaps = torch.cat(own) - torch.cat(reference_logprobs(load_reference(teacher), prompt, answers, 0.7))
    (-(torch.tensor([1.0] * 3 + [0.0] * 2) - 0.5 * gaps) * torch.cat(own)).sum().backward()

    completions = [Completion(a, p.detach().numpy(), n) for a, p, n in zip(answers, own, (1, 0), strict=True)]
    assert learner.evaluate([PromptGroup(prompt, completions)])["teacher_kl"] == pytest.approx(
        gaps.sum().item(), 1e-4
    )
    learner.accumulate([PromptGroup(prompt, completions)])
    for name, parameter in student.named_parameters():
        torch.testing.assert_close(learner.parameters[name].grad, parameter.grad, atol=1e-4, rtol=1e-3)


def test_a_teacher_with_another_tokenizer_is_refused(tiny_model, tmp_path):
    (teacher := tmp_path / "teacher").mkdir()
    (teacher / "config.json").write_text((tiny_model / "config.json").read_text())
    tiny_tokenizer(["<other>"]).save_pretrained(teacher)
    path = write_recipe(tmp_path, tiny_model, algorithm={"preset": "distill", "teacher": "./teacher"})
    recipe = load_recipe(Recipe, path)
    with pytest.raises(InputError, match=r"teacher has another tokenizer.* 1 of the policy's 320 tokens"):
        require_fitting_teacher(recipe, PolicyTokenizer(recipe.model), [])
    with pytest.raises(InputError, match="needs `teacher`"):
        load_recipe(Recipe, path, ["algorithm.teacher=null"])


@pytest.mark.parametrize("reward_coef", [0, 2])
async def test_distillation_asks_the_judge_only_if_its_reward_counts(rig, tiny_model, reward_coef):
    algorithm = {"preset": "distill", "teacher": str(tiny_model), "reward_coef": reward_coef}
    rig.write(algorithm=algorithm, train={"steps": 2})
    await rig.train()
    assert bool(rig.judge.requests) == bool(reward_coef)
    group = rig.logs[0].groups[0]
    rewards = np.array([sample.reward or 0 for sample in group.in_order()])
    [entry] = [entry for entry in rig.logs[0].committed["groups"] if entry["group"] == 0]
    assert entry["advantages"] == pytest.approx(reward_coef * (rewards - rewards.mean()))
    assert len(rig.learner.updates[0][0]) == 8 and rig.logs[0].why_not_replayable() is None
    assert (rig.summary["val_teacher_kl_before"], rig.summary["val_teacher_kl_after"]) == pytest.approx(
        (1, 1 / 3)
    )


async def test_each_task_and_source_has_its_own_reward_and_stop_texts_reach_the_engine(rig):
    async def by_task(request, response):
        return scored(float(request.task == "other"))

    rig.judge.before["verdict"] = by_task
    rig.judge.other_tasks = [type(rig.judge.task)(name="other", grader_hash="second")]
    sources = [{"path": "train.jsonl", "task": "task"}, {"path": "val.jsonl", "task": "other"}]
    rig.write(rows=3, data={"train": sources, "val": sources}, rollout={"stop": "END"}, train={"steps": 1})
    [step] = await rig.train()
    for line, samples in ((step, 4), (read_lines(rig.run_dir / "validation.jsonl")[0], 3)):
        found = {
            name: (own["samples"], own["reward_mean"])
            for name, own in (line["tasks"] | line["sources"]).items()
        }
        low, high = (samples, 0), (samples, 1)
        assert found == {"task": low, "train.jsonl": low, "other": high, "val.jsonl": high}
    assert rig.engine.stop_texts == {"END"}


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("ranks", [1, 2])
def test_distillation_lowers_the_held_out_kl(tmp_path, tiny_model, ranks):
    teacher = save_tiny_model(tmp_path / "teacher", num_hidden_layers=1)
    train = {"steps": 25, "ranks_per_node": ranks, "val_samples": 16, "learning_rate": 3e-3}
    run(
        write_recipe(
            tmp_path, tiny_model, algorithm={"preset": "distill", "teacher": str(teacher)}, train=train
        )
    )
    summary = read_json(tmp_path / "run/summary.json")
    assert 0 < summary["val_teacher_kl_after"] < 0.9 * summary["val_teacher_kl_before"], json.dumps(summary)
    assert not (tmp_path / "run/services/judge.log").exists()
