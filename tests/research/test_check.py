import asyncio
import json
import random
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml

from judgeloop_common.errors import InputError, UnavailableError
from judgeloop_common.recipe import Recipe, load_recipe
from judgeloop_store.run import manifest
from tests.judge.harness import judging
from tests.support.billing import Bill
from tests.support.models import save_random_adapter
from tests.support.provider import Provider, error
from tests.support.services import serving

RUBRIC = [{"text": "It is kind."}]
ROWS = [{"prompt": f"Row {number}", "rubric": RUBRIC} for number in range(10)]
REFERENCES = ["12", ["\\frac{1}{2}"], "2,5", {"answer": 3}, "See the figure."]
REFUSAL = r"sums.jsonl, row 3 cannot be graded as `math`: The `reference` '2,5' is ambiguous.*In all, 2 rows"
PYTHON_AS_VLLM = ["rollout.engine=vllm", f"rollout.vllm.command=[{sys.executable}]"]


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture
def recipe(write, tiny_model, provider):
    write("train.jsonl", [*ROWS, {"prompt": "long " * 300}])
    write("val.jsonl", [ROWS[0], {"prompt": "Held out", "rubric": RUBRIC}])
    backend = {"kind": "openai", "url": provider.url, "model": "m", "prices": {"input": 1000, "output": 0}}
    recipe = {
        "model": {"name": str(tiny_model), "lora": {"rank": 32}},
        "data": {"train": "train.jsonl", "val": "val.jsonl", "max_prompt_tokens": 100},
        "judge": {"backend": backend, "tasks": {"kind": {"grader": "rubric"}}, "max_retries": 0},
        "train": {"epochs": 2, "prompts_per_step": 3, "group_size": 4, "val_every": 4},
    }
    return write("recipe.yaml", recipe).name


@pytest.fixture
def math_recipe(write, tiny_model):
    rows = [{"prompt": f"Sum {i}", "task": "math", "reference": each} for i, each in enumerate(REFERENCES)]
    write("sums.jsonl", rows)
    settings = {"model": {"name": str(tiny_model)}, "data": {"train": "sums.jsonl"}}
    return write("sums.yaml", settings | {"train": {"steps": 1, "prompts_per_step": 2}}).name


@pytest.fixture(scope="module")
def running_judge(tmp_path_factory):
    """The URL of a judge service, and the provider that it asks."""
    folder = tmp_path_factory.mktemp("judge")
    with Provider() as provider:
        tasks = {"kind": {"grader": "rubric"}, "math": {"grader": "math"}}
        settings = {"judge": {"backend": {"url": provider.url, "model": "m"}, "tasks": tasks}}
        (folder / "judge.yaml").write_text(yaml.safe_dump(settings))
        with serving("judge", folder, folder / "judge.yaml") as judge:
            yield judge.url, provider


def forecast_cost(report):
    return float(re.search(r"Cost +about ([\d,.]+),", report)[1].replace(",", ""))


def tokens_around_answers(request):
    """The tokens of a trial's call without its made-up answers, as the provider counts them."""
    return (
        len(re.sub(r"(?s)<Result>.*?</Proposed_Plan>(\nThat is all.)?", "", "".join(request.messages))) // 4
    )


def test_the_report_has_what_the_run_will_take(cli, recipe, provider):
    report = cli("check", recipe)
    [request] = provider.requests
    assert "It is kind." in "".join(request.messages)
    calls = 6 * 3 * 4 + 3 * 2  # six steps, and two rows validated at steps 0, 4 and 6
    assert forecast_cost(report) == pytest.approx(
        calls * (tokens_around_answers(request) + 256) / 1000, rel=0.005
    )
    for expected in (
        "rank 32 trains 0.08 M",
        "Train       10 rows",
        "6, each of 3 prompts x 4 samples; an epoch has 3 and leaves out 1 of its rows",
        f"{calls} in all, 12 a step",
        "in the training data too: 1.",
        "left out: 1 of 11",
        "GPU memory",
    ):
        assert expected in report
    assert re.search(
        r"max_staleness 4 is .* \(\d+ needed\), and max_concurrency .* \([\d,]+ needed\)", report
    )
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([*PYTHON_AS_VLLM, "model.device=cpu"], "a guess for one CPU core"),
        (["model.device=cpu", "model.quantization=nf4"], "staleness 0: under 0.0001"),
        ([*PYTHON_AS_VLLM, "model.quantization=nf4", "train.max_probe_gap=1"], "about 0.5 with 4 bits"),
        (["model.tuning=full", "train.ranks_per_node=4"], "full tuning trains 0.14 M.*each of 4 ranks"),
    ],
)
def test_the_report_follows_the_number_formats_and_the_ranks(cli, recipe, overrides, expected):
    assert re.search(expected, cli("check", recipe, *overrides), re.DOTALL)


def test_a_listwise_call_is_forecast_to_read_every_sample_of_its_group(cli, recipe, provider):
    report = cli("check", recipe, "judge.tasks.kind.grader=listwise", "data.val=null", "judge.max_cost=10")
    [request] = provider.requests
    calls = 6 * 3
    cost = calls * (tokens_around_answers(request) + 4 * 256) / 1000
    assert f"{calls} in all, 3 a step" in report
    assert forecast_cost(report) == pytest.approx(cost, rel=0.005)
    assert "judge.max_cost is 10, which may end the run early" in report


def varied_rows(count, prompt="Help."):
    """Rubrics of 2 to 40 criteria, most of them short, and a large column that no grader reads."""
    rng = random.Random(0)
    sizes = [2, 40, *(rng.choice([2, 2, 3, 4, 6, 12, 25, 40]) for _ in range(count - 2))]
    return [
        {
            "prompt": f"{number} {prompt}",
            "rubric": [
                f"The answer explains point {point} of the case in plain words." for point in range(size)
            ],
            "notes": "Nobody reads this. " * rng.randrange(2000),
        }
        for number, size in enumerate(sizes)
    ]


@pytest.mark.parametrize("task", [{"grader": "rubric"}, {"grader": "listwise", "context": ["rubric"]}])
def test_the_cost_is_within_a_fifth_of_what_the_judge_then_charges(cli, recipe, write, provider, task):
    rows, prices = varied_rows(24), {"input": 1000, "output": 4000}
    write("train.jsonl", rows)
    changes = [
        "data.val=null",
        "train.epochs=1",
        "rollout.max_new_tokens=64",
        "judge.backend.prices.output=4000",
    ]
    report = cli("check", recipe, *changes, f"judge.tasks.kind={json.dumps(task)}")

    async def real_cost():
        answers = [f"{number} {'word' * 63}" for number in range(4)]
        async with judging(provider, task, backend={"prices": prices}) as ask:
            groups = [await ask.group(answers, **row) for row in rows]
        return sum(verdict.usage.cost for group in groups for verdict in group)

    assert forecast_cost(report) == pytest.approx(asyncio.run(real_cost()), rel=0.2)


def test_flex_and_the_prompt_cache_are_tried_and_their_worth_is_stated(cli, recipe, write, provider):
    bill = Bill(provider, 0, flex_refusals=0)
    write("train.jsonl", [row | {"paper": "The gate matters. " * 900} for row in ROWS])
    changes = ["data.val=null", "train.epochs=100", "judge.tasks.kind.context=[paper]"]
    plain = forecast_cost(cli("check", recipe, *changes))
    changes += ["judge.backend.prices.cached_input=100", "judge.backend.service_tier=flex"]
    with mock.patch("judgeloop.check.forecast._step_seconds", return_value=(60, "measured")):
        report = cli("check", recipe, *changes)
        assert "the flex tier served a call" in report and bill.calls == {"default": 2, "flex": 1}
        cache, flex = (float(amount.replace(",", "")) for amount in re.findall(r"about (\S+) off", report))
        assert cache == pytest.approx(plain * 0.75 * 0.9, rel=0.1) and flex == pytest.approx(
            (plain - cache) / 2, rel=0.05
        )
        assert forecast_cost(report) == pytest.approx(plain - cache - flex, abs=0.02)
        assert "too little slack" in cli("check", recipe, *changes, "train.max_staleness=0")
        bill.flex_refusals = 1
        refused = cli("check", recipe, *changes)
        assert "Flex does not have sufficient resources" in refused and "The run can go ahead" in refused


def test_a_second_judge_is_tried_and_counted_at_its_share(cli, recipe, provider):
    second = "judge.tasks={kind@second: {grader: rubric, partial_credit: true}}"
    report = cli("check", recipe, second, "oversight.second_judge_share=0.5")
    assert "kind@second: scored" in report and len(provider.requests) == 2
    assert f"{6 * 18 + 3 * 2} in all, 18 a step" in report


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.train=gone.jsonl"], "There is no data file"),
        (["model.name=./gone"], "no such folder"),
        (["model.device=abacus"], "`abacus` is no device"),
        (["model.lora.target_modules=[qkv]"], "no linear layer `qkv`"),
        (["model.adapter=."], "adapter_config.json"),
        (["rollout.max_new_tokens=1020"], r"train.jsonl, row 1 has 24 tokens .* the context holds 1,024"),
        (["train.prompts_per_step=11"], "10 usable rows"),
        (["run_dir=train.jsonl/run"], "Cannot write to the run folder"),
        (["run_dir=."], "is not a run's folder"),
        (["judge.host=0.0.0.0"], "JUDGELOOP_TOKEN"),
        (["judge.tasks.kind.grader=math"], "train.jsonl, row 1 cannot be graded as `kind`.*In all, 10 rows"),
        (["data.train={path: train.jsonl, task: rude}"], "train.jsonl, row 1: The judge has no task `rude`"),
        (["rollout.engine=vllm", "rollout.vllm.command=[no-such-vllm]"], "no program `no-such-vllm`"),
        ([*PYTHON_AS_VLLM, "rollout.vllm.args=[--max-lora-rank, 16]"], "rank 32, and vLLM will serve 16"),
        ([*PYTHON_AS_VLLM, "rollout.vllm.max_model_len=256"], "the context holds 256"),
        ([*PYTHON_AS_VLLM, "rollout.max_new_tokens=950"], "vLLM would not start"),
        ([*PYTHON_AS_VLLM, "rollout.vllm.tensor_parallel=3"], "3 does not divide the model's 4 heads"),
        ([*PYTHON_AS_VLLM, "model.quantization=nf4"], "cannot serve .* 4-bit .* gap of about 0.5"),
        (
            [*PYTHON_AS_VLLM, "model.tuning=full", "rollout.vllm.args=[--quantization, fp8]"],
            "each new version",
        ),
        ([*PYTHON_AS_VLLM, "rollout.vllm.args=[-tp, 3]"], "3 does not divide"),
        (["model.device=cuda:1", "train.ranks_per_node=2"], "takes no index"),
        (["train.max_cost=5", "judge.backend.prices=null"], "train.max_cost needs `prices`"),
        (["model.tuning=full", "model.quantization=nf4"], "4-bit weights cannot be trained"),
    ],
)
def test_a_fault_is_found_before_any_money_is_spent(cli, recipe, provider, overrides, message):
    with pytest.raises(InputError, match=message):
        cli("check", recipe, *overrides)
    assert provider.calls == 0


def test_a_broken_library_and_a_full_disk_are_found(cli, recipe, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(InputError, match="Checkpoints need 5 MiB"):
        cli("check", recipe)
    monkeypatch.setitem(sys.modules, "judgeloop_trainer.learner.learner", None)
    with pytest.raises(InputError, match=r"cannot import judgeloop_trainer\.learner"):
        cli("check", recipe)


def test_a_wrong_key_and_an_absent_judge_are_told_apart(cli, recipe, provider):
    provider.key = "another"
    with pytest.raises(InputError, match="The judge failed on a made-up answer"):
        cli("check", recipe)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for override in (f"judge.backend.url={url}", f"judge.url={url}"):
            with pytest.raises(UnavailableError):
                cli("check", recipe, override)


def test_a_row_that_the_judge_cannot_take_is_found(cli, recipe, provider, write):
    write("val.jsonl", [{"prompt": "Held out", "rubric": [{"text": "Endless. " * 99}]}])
    overflow = error(400, "Too long", code="context_length_exceeded")
    provider.reply = lambda request: overflow if "Endless" in request.text else None
    with pytest.raises(InputError, match=r"longest row \(.*val\.jsonl, row 1\): The row is too long"):
        cli("check", recipe)
    filtered = error(400, "Filtered", code="content_filter")
    provider.reply = filtered
    with pytest.raises(InputError, match=r"blocks the row even without the response.*Filtered"):
        cli("check", recipe)
    provider.reply = lambda request: filtered if "Objective:" in request.text else None
    with pytest.raises(InputError, match=r"rejected a made-up answer .*content_filter"):
        cli("check", recipe)


@pytest.mark.parametrize(
    ("backend", "overrides", "message"),
    [
        ("{kind: embedded, model: TINY}", ["rollout.max_new_tokens=990"], "1,024 tokens.* 990 for an answer"),
        ("{kind: vllm, model: TINY, vllm: {command: [PYTHON]}}", [], "1,024 tokens.* 4,096 for max_output"),
        ("{kind: vllm, model: TINY, vllm: {command: [PYTHON], args: [--max-model-len=4K]}}", [], "4,096 tok"),
        ("{model: m}", ["rollout.max_new_tokens=900"], r"5,000 tokens.*jsonl, row \d.* 900 for an answer"),
        ("{model: m}", ["judge.tasks.kind.grader=listwise"], "1,024 for a group"),
    ],
)
def test_a_judge_without_room_for_the_longest_answer_is_refused(
    cli, recipe, provider, tiny_model, monkeypatch, backend, overrides, message
):
    monkeypatch.setenv("JUDGE_API_KEY", "secret")
    provider.key = "secret"
    provider.models = [{"id": "other", "max_model_len": 99}, {"id": "m", "max_model_len": 5000}]
    backend = backend.replace("TINY", str(tiny_model)).replace("PYTHON", sys.executable)
    with pytest.raises(InputError, match=f"no room.*{message}"):
        cli("check", recipe, f"judge.backend={backend}", *overrides)


def test_a_judge_with_room_passes_and_a_part_has_its_own_limits(cli, recipe, provider):
    provider.models = [{"id": "m", "context_length": 1000}]
    task = "judge.tasks.kind={grader: weighted, max_output_tokens: 64, parts: {p: {grader: rubric}}}"
    assert re.search("holds 1,000 tokens.* 256 for an answer, 64 for max", cli("check", recipe, task))


def test_a_judge_that_lists_no_limit_is_tried_with_an_answer_of_full_length(cli, recipe, provider):
    overflow = error(400, "Too long", code="context_length_exceeded")
    provider.reply = lambda request: overflow if len("".join(request.messages)) > 1500 else None
    with pytest.raises(InputError, match=r"no room.*a trial answer of full length"):
        cli("check", recipe, "rollout.max_new_tokens=990")
    accepted = cli("check", recipe, "rollout.max_new_tokens=990", "train.max_rejected_share=0.1")
    assert "Warning     The judge of `kind` has no room" in accepted


def test_a_judge_that_is_yet_to_be_started_is_deferred(cli, recipe, tiny_model, tmp_path):
    adapter = save_random_adapter(tiny_model, tmp_path / "adapter")
    report = cli(
        "check", recipe, f"judge.backend={{kind: embedded, model: {tiny_model}}}", f"model.adapter={adapter}"
    )
    assert "the trial call is deferred" in report and "You need do nothing" in report
    assert "rank 8 trains 0.02 M" in report
    with pytest.raises(InputError, match="no such folder"):
        cli("check", recipe, "judge.backend={kind: embedded, model: ./gone}")


def test_a_running_judge_is_asked_in_place_of_the_recipes(cli, recipe, provider, running_judge, monkeypatch):
    url, its_provider = running_judge
    rows = "data.train={path: train.jsonl, task: kind}", "data.val={path: val.jsonl, task: kind}"
    report = cli("check", recipe, *rows, f"judge.url={url}", "judge.backend.model=unused")
    monkeypatch.setenv("REWARD_URL", url)
    assert "REWARD_URL is set" in cli("check", recipe, *rows)
    assert f"{url} serves kind, math" in report and "REWARD_URL" not in report
    assert [request.body["model"] for request in its_provider.requests] == ["m", "m"]
    assert provider.calls == 0


def test_the_first_unreadable_reference_is_named_and_all_are_counted(cli, math_recipe):
    with pytest.raises(InputError, match=REFUSAL):
        cli("check", math_recipe)


def test_references_are_read_for_a_running_judge_that_the_recipe_does_not_describe(
    cli, math_recipe, running_judge
):
    url, _ = running_judge
    with pytest.raises(InputError, match=REFUSAL):
        cli("check", math_recipe, f"judge.url={url}")


@pytest.mark.parametrize(
    ("data", "graders", "overrides", "change"),
    [
        ({}, {}, ["train.group_size=5"], "train.group_size: 4 -> 5"),
        ({"train": "older"}, {}, [], "data.train: the rows of .*train.jsonl have changed"),
        ({}, {"kind": "older"}, [], "judge.tasks.kind: "),
    ],
)
def test_a_change_that_a_resume_would_refuse_is_refused(cli, recipe, write, data, graders, overrides, change):
    Path("runs/recipe").mkdir(parents=True)
    manifest.record_start(load_recipe(Recipe, Path(recipe)), data, graders, from_step=0, total_steps=6)
    write("runs/recipe/rollouts/step_000001.jsonl", [])
    with pytest.raises(InputError, match=change):
        cli("check", recipe, *overrides)


def test_a_row_beyond_the_judges_limits_is_refused_by_name_only_before_the_run_begins(cli, recipe, write):
    write("val.jsonl", [ROWS[0] | {"embedding": [0] * 200_001}])
    with pytest.raises(InputError, match=r"val\.jsonl, row 1 cannot be graded.*more than 200,000 values"):
        cli("check", recipe)
    Path("runs/recipe").mkdir(parents=True)
    manifest.record_start(load_recipe(Recipe, Path(recipe)), {}, {}, from_step=0, total_steps=6)
    write("runs/recipe/rollouts/step_000001.jsonl", [])
    assert "scored a made-up answer" in cli("check", recipe)


def test_several_recipes_get_a_line_each_and_their_differences(cli, recipe, write):
    write("dapo.yaml", {"extends": recipe, "algorithm": {"preset": "dapo", "clip_high": 0.4}})
    lines = cli(
        "check", recipe, "dapo.yaml", "data.val=null", "data.train.limit=10", "data.train.path=train.jsonl"
    ).splitlines()
    assert lines[0].startswith("recipe.yaml: ok, 10 rows, 6 steps, 72 judge calls")
    assert "loss=cispo" in lines[0]
    assert "loss=clip ratio=token clip_low=0.2 clip_high=0.4" in lines[1]
    assert "  algorithm.dynamic_sampling: false -> true" in lines
    assert not any("train." in line for line in lines)
    with pytest.raises(InputError, match="1 of 2 recipes failed"):
        cli("check", recipe, "dapo.yaml", "run_dir=shared")


def test_without_the_train_extra_the_judge_is_still_tried(recipe, provider):
    hidden = "torch", "transformers", "peft", "pyarrow", "numpy", "safetensors"
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({hidden})); from judgeloop.main import main; main()"
    )

    def run(*arguments):
        return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)

    checked = run("check", recipe)
    assert (checked.returncode, provider.calls) == (0, 1), checked.stderr
    assert "Not checked the model, the rows" in checked.stdout
    refused = run("merge", "run", "--out", "merged")
    assert refused.returncode == 2
    assert "`train` extra" in refused.stderr


def test_a_grader_that_raises_for_the_trial_row_alone_is_only_warned_of(cli, recipe, write):
    Path("grader.py").write_text("def grade(prompt): return 1 / (prompt != 'Row 6')")
    write("train.jsonl", [{"prompt": f"Row {number}"} for number in range(12)])
    overrides = ["data.val=null", "judge.tasks.kind={grader: python, file: grader.py, function: grade}"]
    assert "train.jsonl, row 7: `grade` in grader.py failed" in cli("check", recipe, *overrides)
    Path("grader.py").write_text("def grade(prompt): return 1 / 0")
    with pytest.raises(InputError, match="The judge failed on a made-up answer"):
        cli("check", recipe, *overrides)
