"""ABForge's worked examples through curl, on a judge that only its env file configures."""

import json
import re
import subprocess

import pytest

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.abforge import AbforgeTask1
from judgeloop_common.recipe.judge import JudgeConfig
from judgeloop_judge.catalog import served_tasks
from judgeloop_judge.graders.abforge_task1 import doubling_penalty, parse_candidates
from tests.judge.harness import checklist_output, curl, judging, result
from tests.judge.simulation import SimulatedProvider, in_simulated_time
from tests.support.provider import Provider, error
from tests.support.services import judgeloop, serving

LEVELS = [("critical", 3)] * 3 + [("major", 2)] * 4 + [("minor", 1)] * 3
ITEMS = [
    f'<item num="{i}" level="{level}" weight="{w}">Point {i}</item>' for i, (level, w) in enumerate(LEVELS, 1)
]
TASK2 = {
    "paper_context": "A paper.",
    "goal": "A goal.",
    "rubric": f"<Rubric>{''.join(ITEMS)}</Rubric>",
    "refined_standard_plan": "The reference plan.",
}
TASK2_OUTPUT = checklist_output("yes", "yes", "partly", "yes", "no", "partly", "yes", "yes", "no", "yes")
PLAN = "objective: a\nBaseline Setup: b\nVARIANTS: c\nFixed Protocols & Metrics: d"

TASK1 = {
    "paper_context": "A paper.",
    "candidates": """<Candidates>
<Candidate><ID>1</ID><Investigation_Focus>Gate</Investigation_Focus>
<Description_Text>Tests the Central Claim.</Description_Text></Candidate>
<candidate><Selected_Experiment>Depth</Selected_Experiment></candidate>
<Candidate><Selected_Experiment><Investigation_Focus>Width</Investigation_Focus></Selected_Experiment></Candidate>
</Candidates>""",
}
TARGETS = ["Gate", "Depth", "Width", "Loss", "Data", "Norm", "Mask", "Seed"]


def answer(targets, question="Does it matter?"):
    pairs = (f"- **Target Module:** {target}\n    * Research Question: {question}" for target in targets)
    return "<Think>I will fill in <Result> soon.</Think>\n<result>\n" + "\n".join(pairs) + "\n</Result>"


def example_output(request):
    if "criterion_1" in request.schema["properties"]:
        return TASK2_OUTPUT
    cited = [(1, "yes"), (1, "partly"), (3 if "item_3: " in request.text else 0, "partly")]
    return {
        f"reference_{i}": {"reason": "", "item": n, "match": m, "specific": "partly" if n == 3 else "yes"}
        for i, (n, m) in enumerate(cited, 1)
    }


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("abforge")
    with Provider(reply=example_output, key="the-key") as provider:
        (folder / "azure.env").write_text(f"""#!/bin/bash
# The judge
export AZURE_OPENAI_ENDPOINT="{provider.root}/openai/responses?api-version=2025-04-01-preview"
export AZURE_OPENAI_MODEL="gpt-5.4-mini"
export AZURE_OPENAI_API_KEY="the-key"  # keep it private
export TASK2_AZURE_REQUEST_TIMEOUT="300"
export TASK2_AZURE_MAX_RETRIES="4"
export TASK2_JUDGE_MAX_RETRIES="1"
export TASK1_JUDGE_EXTRA_BODY='{{"seed": 7}}'
export COMBINED_REWARD_PORT=6010
export TASK1_DOUBLING_RATE="0.1"
export TASK2_AZURE_MAX_OUTPUT_TOKENS="1024"
""")
        with serving("judge", folder, "--env-file", folder / "azure.env") as judge:
            yield judge, provider


def reward(site, task, response):
    extra = {1: TASK1, 2: TASK2}[task]
    status, reply = curl(
        f"{site[0].url}/get_reward_task{task}", {"response_str": response, "extra_info": extra}
    )
    assert status == 200, reply
    return reply


def test_task2_worked_examples(site):
    whole = reward(site, 2, f"<Think>Hm.</Think>\n<proposed_plan>\n{PLAN}\n</Proposed_Plan>")
    assert (whole["score"], whole["rubric_score"], whole["format_penalty"]) == (0.725, 0.725, 0)
    assert [item["score"] for item in whole["eval_items"]] == [1, 1, 0.5, 1, 0, 0.5, 1, 1, 0, 1]
    sent = site[1].requests[-1]
    assert "A paper." in sent.text and "A goal." in sent.text
    assert "reference plan" not in sent.text and "Hm." not in sent.text
    assert (sent.body["model"], sent.body["max_output_tokens"]) == ("gpt-5.4-mini", 1024)
    assert sent.body["temperature"] == 0 and "seed" not in sent.body

    assert reward(site, 2, f"<Think>Hm.</Think>\n<Proposed_Plan>{PLAN}")["score"] == 0.475
    long = reward(site, 2, f"<Proposed_Plan>{PLAN.ljust(2900 * 4, 'x')}</Proposed_Plan>")
    assert (long["score"], long["token_count"], long["length_penalty"]) == (0.575, 2900, 0.15)
    assert reward(site, 2, "No tags and no headings.")["score"] == 0.225


def test_task1_worked_examples(site):
    three = reward(site, 1, answer(TARGETS[:3]))
    assert (three["score"], three["candidate_score"], three["n_pairs"], three["n_gt"]) == (0.5, 0.5, 3, 3)
    assert [(item["weight"], item["score"]) for item in three["eval_items"]] == [(3, 1), (2, 0), (2, 0.25)]
    replies = [reward(site, 1, answer(TARGETS[:count])) for count in (4, 5, 7, 8)]
    assert [reply["count_penalty"] for reply in replies] == [0, 0.005, 0.015, 0.065]
    assert [reply["score"] for reply in replies] == [0.5, 0.495, 0.485, 0.435]


def test_task1_judge_sees_no_description_and_only_the_start_of_a_pair(site):
    reward(site, 1, answer(["G" * 301, "Depth"], "q" * 400 + " heaped keywords"))
    sent = site[1].requests[-1]
    assert "reference_1: Gate\n" in sent.text and "Central Claim" not in sent.text
    assert f" {'G' * 300} | Research Question: {'q' * 400}...\n" in sent.text and "heaped" not in sent.text
    assert (sent.body["temperature"], sent.body["seed"]) == (0, 7)


def test_task1_other_penalties(site):
    assert reward(site, 1, answer(["Gate"]))["score"] == pytest.approx(3 / 7 * 0.5)
    wordy = reward(site, 1, answer(TARGETS[:3], "why " * 60 + "\n" + "how " * 45))
    assert (wordy["rq_verbosity_penalty"], wordy["score"]) == (0.075, 0.425)
    padded = answer(TARGETS[:3])
    inner = len(re.search(r"(?s)<result>\n(.*)\n</Result>", padded)[1])
    assert reward(site, 1, padded.replace("?", "?" * (968 * 4 - inner + 1), 1))["length_penalty"] == 0.1
    doubled = [
        "Sparse router (v2)",
        "The sparse-router loss",
        "router, sparse module",
        "Gate module",
        "Norm module",
    ]
    assert reward(site, 1, answer(doubled))["doubling_penalty"] == 0.12


def test_no_call_when_the_format_fixes_the_score(site):
    calls = site[1].calls
    for response in (answer(TARGETS).removesuffix("</Result>"), "<Result>Prose.</Result>"):
        assert (reply := reward(site, 1, response))["score"] == reply["format_factor"] == 0
    assert reward(site, 2, "word " * 6000)["score"] == 0
    assert site[1].calls == calls


def test_combined_route_takes_lists_strings_and_raw_keys(site):
    extra = json.dumps({"Content": "Raw paper.", "Goal": "A goal.", "Rubric": TASK2["rubric"]})
    body = {"response_str": [f"<Proposed_Plan>{PLAN}</Proposed_Plan>", "Not this."], "extra_info": extra}
    status, reply = curl(f"{site[0].url}/get_reward", body | {"data_source": "abforge_task2_v3", "other": 1})
    assert (status, reply["score"]) == (200, 0.725)
    assert "Raw paper." in site[1].requests[-1].text
    status, reply = curl(f"{site[0].url}/get_reward", body | {"data_source": "unknown"})
    assert status == 422 and "abforge_task1" in reply["detail"]


def test_failure_is_a_503_and_a_rejection_has_the_usual_keys(site):
    site[1].script.extend([checklist_output("yes")] * 2 + [error(400, "Filtered", code="content_filter")])
    calls = site[1].calls
    body = {"response_str": "Skipped items.", "extra_info": TASK2, "data_source": "abforge_task2"}
    status, reply = curl(f"{site[0].url}/get_reward", body)
    assert (status, reply["status"], site[1].calls - calls) == (503, "failed", 2)
    assert "score" not in reply
    rejected = reward(site, 2, "Filtered.")
    assert (rejected["status"], rejected["score"]) == ("rejected", 0)
    assert rejected.keys() == reward(site, 2, "Fine.").keys()


def test_printed_curl_line_works(site):
    log = site[0].log.read_text()
    assert f"export REWARD_URL={site[0].url}\n" in log and "the-key" not in log
    printed = subprocess.run(re.search(r"curl .*", log)[0], shell=True, capture_output=True).stdout
    assert json.loads(printed)["score"] == 1


def test_a_variable_without_effect_is_named(site):
    assert "Not read: COMBINED_REWARD_PORT, TASK1_DOUBLING_RATE. " in site[0].log.read_text()


@pytest.mark.parametrize(
    ("targets", "penalty"),
    [
        (["Attention (encoder)", "Attention (decoder)"], 0.06),
        (["Masking of [CLS]", "Masking of [SEP]"], 0),
        (["Router (sparse gate)", "Sparse gate"], 0.06),
        (["(Sparse gate)", "(Sparse gate)"], 0.06),
        (["Actor update rate tuning", "Critic update rate tuning"], 0),
        (["Phase 1 inference pipeline", "Phase 2 inference pipeline"], 0),
        (["Entropy bonus strategy", "Entropy bonus schedule"], 0.06),
        (["Reward model size", "Model of the reward"], 0.06),
        (["KL of Q to P", "P to Q, by KL"], 0),
        (["Memory bank", "Memory bank with hard negatives", "Hard negatives"], 0.06),
    ],
)
def test_which_targets_repeat(targets, penalty):
    assert doubling_penalty(targets, AbforgeTask1(grader="abforge_task1")) == penalty


FOCI = ["Core gate", "Depth"]
FOCUSED = [f"<Investigation_Focus>{focus}</Investigation_Focus>" for focus in FOCI]
WRAPPED = [f"<Candidate>{focus}</Candidate>" for focus in FOCUSED]


@pytest.mark.parametrize(
    "candidates",
    [
        WRAPPED,
        FOCI,
        json.dumps(WRAPPED),
        json.dumps(FOCI),
        "\n".join(FOCUSED),
        f"<Candidates>{''.join(FOCUSED)}</Candidates>",
        "".join(f"<Selected_Experiment>{focus}</Selected_Experiment>" for focus in FOCUSED),
        "".join(f"<Selected_Experiment>{focus}</Selected_Experiment>" for focus in FOCI),
        f"```xml\n{WRAPPED[0]}\n<Selected_Experiment>{FOCUSED[1]}</Selected_Experiment>\n```",
        [{"Investigation_Focus": focus, "ID": number} for number, focus in enumerate(FOCI)],
    ],
)
def test_candidates_read_the_same_in_every_form(candidates):
    references = parse_candidates(candidates, AbforgeTask1(grader="abforge_task1"))
    assert [(reference.text, reference.weight) for reference in references] == [
        ("Core gate", 3),
        ("Depth", 2),
    ]


DESCRIPTION = "<Description_Text>A causal test.</Description_Text>"


@pytest.mark.parametrize(
    "candidates",
    [
        f"<Candidate>{DESCRIPTION}{FOCUSED[1]}</Candidate>",
        f"<Selected_Experiment><ID>1</ID>Depth{DESCRIPTION}</Selected_Experiment>",
        [{"Investigation_Focus": "Depth", "Description_Text": "A causal test."}],
        json.dumps({"focus": "Depth", "description": "A causal test."}),
    ],
)
def test_description_weighs_a_reference_and_is_no_part_of_it(candidates):
    [reference] = parse_candidates(candidates, AbforgeTask1(grader="abforge_task1"))
    assert (reference.text, reference.weight) == ("Depth", 3)


@pytest.mark.parametrize(
    ("grader", "change", "problem"),
    [
        (1, {"candidates": "".join(WRAPPED).removesuffix("</Candidate>")}, "<Candidate> that is not closed"),
        (1, {"candidates": "".join(WRAPPED).replace("</Candidate>", "", 1)}, "not closed"),
        (1, {"candidates": WRAPPED[0] + "<Candidate><ID>2</ID></Candidate>"}, "each with an"),
        (1, {"candidates": "<Candidates></Candidates>"}, "markup"),
        (1, {"paper_context": " "}, "no `paper_context`"),
        (2, {"paper_context": None}, "no `paper_context`"),
        (2, {"goal": float("nan")}, "no `goal`"),
    ],
)
async def test_row_that_lacks_a_part_is_refused(provider, grader, change, problem):
    async with judging(provider, {"grader": f"abforge_task{grader}"}) as ask:
        with pytest.raises(InputError, match=problem):
            await ask("No tags, so no call.", **TASK1 | TASK2 | change)


async def test_constants_are_settings(provider):
    provider.reply = checklist_output(*["yes"] * 10)
    task = {"grader": "abforge_task2", "tag": "Plan", "headings": ["Cost:"], "heading_penalty": 0.1}
    async with judging(provider, task | {"partial_credit": False}) as ask:
        assert (await ask(f"<Plan>{PLAN}</Plan>", **TASK2)).score == 0.9
    assert "partly" not in json.dumps(provider.requests[0].body)


@pytest.mark.parametrize(
    "refusal",
    [
        error(400, "Unsupported", param="temperature", code=None),
        error(422, "Temperature may only be 1 while the model thinks."),
    ],
)
async def test_model_that_refuses_a_temperature_is_asked_without_one(provider, refusal):
    provider.reply = lambda request: refusal if "temperature" in request.body else TASK2_OUTPUT
    async with judging(provider, {"grader": "abforge_task2"}, max_retries=0) as ask:
        assert [(await ask(plan, **TASK2)).score for plan in (PLAN, f"{PLAN}.")] == [0.475, 0.475]
    assert ["temperature" in request.body for request in provider.requests] == [True, False, False]
    async with judging(provider, {"grader": "abforge_task2"}, backend={"temperature": 0}) as ask:
        assert result(await ask(PLAN, **TASK2)) != "scored", "the recipe's own temperature is never dropped"


async def test_recipes_temperature_wins_and_verdicts_are_cached_by_temperature(provider, tmp_path):
    task, cache = {"grader": "abforge_task2"}, tmp_path / "verdicts.sqlite"
    unset = {"extra_body": {"temperature": None}}
    for own, backend in [({}, {}), (unset, {}), ({}, {"temperature": 0.7}), ({}, {"temperature": 0})]:
        async with judging(provider, task | own, backend=backend, cache=cache) as ask:
            await ask(PLAN, **TASK2)
    assert [request.body.get("temperature") for request in provider.requests] == [0, None, 0.7]


@in_simulated_time
async def test_task_keeps_to_its_own_concurrency(monkeypatch):
    provider = SimulatedProvider()
    monkeypatch.setenv("TASK2_JUDGE_MAX_CONCURRENT", "2")
    provider.latency = 1
    async with judging(provider, {"grader": "abforge_task2"}) as ask:
        await ask.group([f"{PLAN} {number}" for number in range(6)], **TASK2)
    assert provider.calls == 6 and provider.peak_in_flight == 2


def test_variables_yield_to_the_recipe_and_are_checked(monkeypatch):
    monkeypatch.setenv("TASK1_AZURE_MAX_RETRIES", "9")
    tasks = {"a": {"grader": "abforge_task1"}, "b": {"grader": "abforge_task1", "max_retries": 0}}
    assert [task.max_retries for task in served_tasks(JudgeConfig(tasks=tasks)).values()] == [9, 0]
    monkeypatch.setenv("TASK1_AZURE_MAX_RETRIES", "many")
    with pytest.raises(InputError, match="TASK1_AZURE_MAX_RETRIES is 'many'"):
        served_tasks(JudgeConfig())


def test_one_service_for_one_task(tmp_path):
    with serving("judge", tmp_path, "--task", "math") as judge:
        assert curl(f"{judge.url}/v1/reward", {"response": "", "reference": 0})[0] == 200
        assert curl(f"{judge.url}/get_reward_task1", {"response_str": ""})[0] == 422
    unknown = judgeloop("serve", "judge", "--task", "maths")
    assert unknown.returncode == 2 and "It has: abforge_task1" in unknown.stderr
