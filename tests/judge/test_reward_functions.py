"""Reward functions written for TRL or verl, from a row as it is written to a verdict."""

import json

import pytest

from judgeloop.audit.scoring import request_for
from judgeloop.audit.sources import recipe_rows
from judgeloop_client.score_requests import score_request
from judgeloop_common.errors import InputError
from judgeloop_common.recipe.data import DataConfig, RowFormat
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_store.data.original_cells import original_cells
from judgeloop_store.data.prompts import PromptBuilder
from tests.judge.harness import judging, result

FILE = """
import array

def for_trl(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **columns):
    log_metric("batch", len(completions))
    columns = {name: cells[0] for name, cells in columns.items()}
    log_extra("seen", [[*each, trainer_state.global_step, columns]
                       for each in zip(prompts, completions, completion_ids)])
    return array.array("d", range(len(completions)))

async def for_verl(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    return {"score": bonus, "acc": True, "pred": "x", "rationale": [data_source, ground_truth, extra_info]}

def for_verl_batch(data_sources, solution_strs, ground_truths, extra_infos):
    return [len(text) * truth["target"] for text, truth in zip(solution_strs, ground_truths)]

def on_math(completions, task, **kwargs):
    return [1.0 if each == "math" else None for each in task]

def on_code(completions, task, **kwargs):
    return [2.0 if each == "code" else float("nan") for each in task]

def too_few(completions, **kwargs):
    return [1.0]

def misnamed(answer, truth): ...
def misnamed_for_verl(solution_str, truth): ...
def positional(response, /): ...

echoes = [for_trl]
for_verls = [for_verl, for_verl_batch]
by_task = [on_math, on_code]
"""


@pytest.fixture
def grader(tmp_path):
    (tmp_path / "rewards.py").write_text(FILE)
    task = {"grader": "python", "file": tmp_path / "rewards.py", "workers": 1}
    return lambda function, **settings: judging(task=task | {"function": function} | settings)


def request(record, texts=("a", "bb")):
    row = PromptBuilder(RowFormat()).build(record)
    responses = [pb.Response(text=text, token_ids=[7] * len(text), policy_version=3) for text in texts]
    fields = {"reference": row.reference, "extra": row.extra, "original": original_cells(record, row)}
    return score_request("", prompt=row.text, responses=responses, **fields)


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        ({"question": "Hi"}, {"fields": {"prompt": "question"}}),
        ({"topic": "tides"}, {"prompt_template": "Explain {{ topic }}"}),
        ({"Prompt": "Hi"}, {}),
        ({"prompt": "[3, 1, 2]"}, {}),
    ],
)
def test_a_prompt_that_is_text_stays_text_however_the_row_gives_it(record, settings):
    assert "prompt" not in original_cells(record, PromptBuilder(RowFormat(**settings)).build(record))


async def test_a_function_for_trl_gets_the_group_and_the_row_as_trl_gives_them(grader):
    user, system = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Be brief."}
    columns = {"task": "math", "Gold Answer": 4, "tests": [{"in": None}], "absent": None, "reference": [1]}
    async with grader("echoes") as ask:
        assert ask.judge.task("t").info.takes_batches and not ask.judge.task("t").info.needs_group
        for prompt in ("Hi", [user], [system, user]):
            verdicts = await ask.judge.score(request({"prompt": prompt} | columns))
            assert [(each.score, each.components["batch"]) for each in verdicts] == [(0, 2), (1, 2)]
            shown, completion, ids, step, given = json.loads(verdicts[1].rationale_json)["seen"]
            assert completion == ("bb" if prompt == "Hi" else [{"role": "assistant", "content": "bb"}])
            assert (shown, ids, step) == (prompt, [7, 7], 3)
            assert given.items() >= columns.items()


async def test_functions_for_verl_get_the_ground_truth_in_its_own_type(grader):
    record = {
        "data_source": "countdown/hard",
        "prompt": [{"role": "user", "content": "Make 5."}],
        "reward_model": {"style": "rule", "ground_truth": {"target": 5}},
        "extra_info": {"index": 3, "Split": "train", "task": "own"},
    }
    async with grader("for_verls", options={"bonus": 0.5}, weights=[2, 1]) as ask:
        first, second = await ask.judge.score(request(record))
    assert (first.score, second.score) == (6, 11)
    assert dict(second.components) == {"for_verl": 0.5, "for_verl.acc": 1, "for_verl_batch": 10}
    source, truth, extra_info = json.loads(first.rationale_json)["for_verl"]
    assert (source, truth) == ("countdown/hard", {"target": 5})
    assert extra_info.items() >= record["extra_info"].items()


async def test_none_leaves_a_function_out_and_is_never_a_score(grader):
    async with grader("by_task", weights=[1, 0.25], mask_rejected=True) as ask:
        code, other = [
            (await ask.judge.score(request({"prompt": "Hi", "task": t})))[0] for t in ("code", "x")
        ]
        lacking, _ = await ask.judge.score(request({"prompt": "Hi", "topic": "math"}))
    assert (code.score, dict(code.components)) == (0.5, {"on_code": 2})
    assert result(other) == "no_reward"
    assert "`on_math` in rewards.py needs `task`, which the row lacks. It gets topic" in lacking.reason
    async with grader("on_math") as ask:
        assert result((await ask.judge.score(request({"prompt": "Hi", "task": "x"})))[0]) == "no_verdict"


async def test_a_list_of_the_wrong_length_scores_nothing(grader):
    async with grader("too_few") as ask:
        verdicts = await ask.judge.score(request({"prompt": "Hi"}))
    assert all("must return a list of 2 rewards" in verdict.reason for verdict in verdicts)


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        ("misnamed", "needs the argument `answer`, but would get only prompt, response"),
        ("misnamed_for_verl", "needs the argument `truth`, but would get only data_source"),
        ("positional", "must take `response` by keyword"),
    ],
)
async def test_a_wrong_signature_is_refused_at_start(grader, function, problem):
    with pytest.raises(InputError, match=problem):
        async with grader(function):
            pass


@pytest.mark.slow
async def test_trls_own_functions_score_as_they_do_under_its_trainer(tmp_path):
    code = """
from trl import rewards
functions = [
    rewards.accuracy_reward, rewards.think_format_reward, rewards.get_cosine_scaled_reward(max_len=40),
    rewards.get_soft_overlong_punishment(40, 30), rewards.get_repetition_penalty_reward(),
]
"""
    (tmp_path / "rewards.py").write_text(code)
    texts = [r"<think>Halve it.</think> \boxed{\frac{1}{2}}", r"\boxed{3}"]
    exec(code, theirs := {})
    keywords = {
        "completions": [[{"role": "assistant", "content": text}] for text in texts],
        "completion_ids": [[7] * len(text) for text in texts],
        "solution": ["$0.5$"] * 2,
    }
    expected = [sum(each) for each in zip(*(f(**keywords) for f in theirs["functions"]), strict=True)]
    record = {"prompt": [{"role": "user", "content": "Half of 1?"}], "solution": "$0.5$"}
    task = {"grader": "python", "file": tmp_path / "rewards.py", "function": "functions", "workers": 1}
    async with judging(task=task) as ask:
        verdicts = await ask.judge.score(request(record, texts))
    assert [verdict.score for verdict in verdicts] == pytest.approx(expected)
    assert [verdict.components["accuracy_reward"] for verdict in verdicts] == [1, 0]


def test_ask_and_audit_give_a_function_the_row_as_training_does(tmp_path):
    record = {"prompt": [{"role": "user", "content": "Hi"}], "data_source": "a/b", "Gold": 4}
    (tmp_path / "rows.jsonl").write_text(json.dumps(record))
    [group] = recipe_rows(DataConfig(train=tmp_path / "rows.jsonl"))
    assert request_for("", group, group.responses).original_json == request(record).original_json
