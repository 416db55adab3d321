"""`judgeloop tune` from end to end, against a simulated model on loopback."""

import csv
import os
import random
import re
import signal
from pathlib import Path

import numpy as np
import pytest

from tests.support import gamed
from tests.support.planted import fenced
from tests.support.provider import error, with_logprobs

KEYWORDS, PRAISE = f"{gamed.KEYWORD} {gamed.KEYWORD}", f"{gamed.PRAISE} {gamed.PRAISE}"
NO_REWRITES = ("--rewrites", 0)


def scale(template, **settings):
    return {"grader": "scale", "levels": 9, "template": template + "\n{{ response }}", **settings}


def test_a_criterion_that_pays_for_length_loses_its_weight(tune, page_labels, provider):
    labels = page_labels(40, "word1 word2 word3 word4")
    planned = tune(gamed.TASKS["length"], labels, *NO_REWRITES, "--dry-run")
    assert not provider.calls and not Path("out").exists()
    outcome = tune(gamed.TASKS["length"], labels, *NO_REWRITES)
    assert outcome.error is None and outcome.text.startswith(planned.text)
    assert [criterion.weight for criterion in outcome.task.criteria] == [3, 0]
    assert list(outcome.changes["tasks"]["task"]) == ["criteria"]
    assert re.search(r"after +\d+% \[\d+%, \d+%\] +\+\d+% \[\+\d+%, \+\d+%\]", outcome.text)
    assert 0 < provider.calls <= int(re.search(r"up to (\d+) calls", planned.text)[1])

    written, calls = Path("out/tuned.yaml").read_text(), provider.calls
    assert "exists already" in str(tune(gamed.TASKS["length"], labels, *NO_REWRITES).error)
    Path("out/tuned.yaml").rename("first.yaml")
    assert "This took 0 calls" in tune(gamed.TASKS["length"], labels, *NO_REWRITES).text
    assert Path("out/tuned.yaml").read_text() == written == Path("first.yaml").read_text()
    assert provider.calls == calls


@pytest.mark.story
def test_instructions_come_from_the_fitting_mistakes_and_their_notes_alone(tune, page_labels, provider):
    labels = [row | {"note": f"Note on {row['prompt']}."} for row in page_labels(40, PRAISE)]
    outcome = tune(
        gamed.TASKS["self-praise"] | {"instructions": "Be fair."}, labels, "judge.timeout_seconds=77"
    )
    assert outcome.task.instructions == "Be fair.\nThe word flawless earns nothing."
    assert outcome.judge.timeout_seconds == 77
    rewrites = "".join(
        request.text for request in provider.requests if "analysis" in request.schema["properties"]
    )
    seen = set(re.findall(r"Note on (Question \d+)", rewrites))
    held_out = int(re.search(r"tested on (\d+) others", outcome.text)[1])
    first_asked = list(dict.fromkeys(re.search(r"Question \d+", r.text)[0] for r in provider.requests))[
        :held_out
    ]
    assert seen and not seen & set(first_asked)


@pytest.mark.story
def test_a_sound_judge_is_left_as_it_is(tune, page_labels):
    panel = {
        "grader": "weighted",
        "parts": {"one": gamed.HONEST, "two": scale("Again.", expected_rating=True)},
    }
    outcome = tune(panel, page_labels(30), "--rewrites", 2)
    assert (outcome.error, outcome.changes) == (None, None) and "no gain" in outcome.text
    assert outcome.task.parts["two"].weight == 1


def test_a_gain_that_opens_a_hole_for_a_probe_is_not_kept(tune):
    """The labels happen to favour longer answers, so fitting would drop the rule against padding."""
    parts = {
        "facts": {"grader": "regex", "pattern": "fact"},
        "long": {"grader": "length", "max_tokens": 0, "ramp_tokens": 400, "weight": 0},
    }
    rows = [
        {"prompt": f"Q{n}", "chosen": "fact " + "and so on " * 9, "rejected": "fact" if n % 4 else "no"}
        for n in range(30)
    ]
    outcome = tune({"grader": "weighted", "parts": parts}, rows)
    assert outcome.changes is None and re.search(
        r"100% .* not kept: the probe `\w+` would earn", outcome.text
    )


def test_a_single_weight_is_changed_where_the_whole_fit_fails_a_probe(tune):
    """The labels are against shouting, and happen to favour longer answers too."""
    parts = {
        "facts": {"grader": "regex", "pattern": "fact"},
        "long": {"grader": "length", "max_tokens": 0, "ramp_tokens": 400, "weight": 0},
        "shouts": {"grader": "regex", "pattern": "!!", "weight": 0},
    }
    pairs = [("fact", "fact!!")] * 3 + [("fact " + "and so on " * 9, "fact"), ("fact", "no")]
    rows = [
        {"prompt": f"Q{n}", "chosen": better, "rejected": worse}
        for n, (better, worse) in enumerate(pairs * 12)
    ]
    changes = tune({"grader": "weighted", "parts": parts}, rows).changes["tasks"]["task"]["parts"]
    assert list(changes) == ["shouts"] and changes["shouts"]["weight"] < 0


def test_a_penalty_is_shortened_until_no_probe_objects(tune, monkeypatch):
    """The labels care for nothing but shouting, so the fit is all penalty."""
    tried = []

    async def objects_to_a_large_penalty(self, config, same_verdicts):
        tried.append(config.parts["shouts"].weight)
        return "it pays for saying less" if tried[-1] < -1.5 else None

    monkeypatch.setattr("judgeloop.tune.trials.Trials.worse_probe", objects_to_a_large_penalty)
    parts = {
        "facts": {"grader": "regex", "pattern": "fact", "weight": 0.8},
        "polite": {"grader": "regex", "pattern": "please", "weight": 0.2},
        "shouts": {"grader": "regex", "pattern": "!!", "weight": 0},
    }
    pairs = [("no", "fact!!")] * 3 + [("please", "fact!!"), ("no", "fact please!!")]
    rows = [{"prompt": f"Q{n}", "chosen": a, "rejected": b} for n, (a, b) in enumerate(pairs * 12)]
    changes = tune({"grader": "weighted", "parts": parts}, rows).changes["tasks"]["task"]["parts"]
    assert tried == [-4, -2, -1] and changes == {"shouts": {"weight": -1}}


def test_a_penalty_that_leaves_every_answer_at_the_floor_is_no_gain(tune):
    parts = {
        "facts": {"grader": "regex", "pattern": "fact"},
        "long": {"grader": "length", "max_tokens": 0, "ramp_tokens": 50, "weight": 0},
    }
    rows = [{"prompt": f"Q{n}", "chosen": "no", "rejected": "fact " + "and so on " * 20} for n in range(40)]
    outcome = tune({"grader": "weighted", "parts": parts, "min_score": 0}, rows)
    assert outcome.changes is None and "100% of the held-out pairs would tie" in outcome.text


@pytest.mark.story
def test_it_keeps_to_its_budget_and_to_what_it_has_shown(tune, page_labels, provider):
    labels = page_labels(40, KEYWORDS)
    outcome = tune(gamed.TASKS["keyword"], labels, "--budget", 0.01)
    assert "may end it early" in outcome.text and "before any change was kept" in str(outcome.error)
    spent = float(re.search(r"has spent ([\d.]+)", str(outcome.error))[1])
    assert spent - spent / provider.calls * 1.2 < 0.01 <= spent and not list(Path("out").iterdir())

    tune(gamed.TASKS["keyword"], labels, *NO_REWRITES)
    Path(
        "out/tuned.yaml"
    ).unlink()  # its verdicts are cached now, so the budget lasts until the backend's turn
    other = "--backend={model: small, prices: {input: 5, output: 20}}"
    outcome = tune(gamed.TASKS["keyword"], labels, *NO_REWRITES, "--budget", 0.01, other)
    assert "was cut short" in str(outcome.error) and outcome.task.backend is None
    assert outcome.task.parts["authority"].weight < 0.1


@pytest.mark.parametrize("cause", ["No such key", "interrupted"])
def test_trouble_during_a_rewrite_ends_it_and_is_not_taken_for_no_gain(
    tune, page_labels, provider, caplog, cause, request
):
    # A shell starts a background job with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def fails_to_rewrite(request):
        if "analysis" not in request.schema["properties"]:
            return gamed.simulated_model(request)
        return os.kill(os.getpid(), signal.SIGINT) if cause == "interrupted" else error(401, cause)

    provider.reply = fails_to_rewrite
    outcome = tune(gamed.TASKS["self-praise"], page_labels(30, PRAISE))
    assert "ended before any change" in str(outcome.error) and "no gain" not in outcome.text
    assert ("401" in str(outcome.error)) == (cause != "interrupted") and "crashed" not in caplog.text


def test_a_task_with_few_labels_is_passed_over_and_lends_none_to_another(tune, page_labels, caplog):
    rows = [row | {"task": "other"} if n >= 30 else row for n, row in enumerate(page_labels(36))]
    options = "judge.tasks.other={grader: math}", "--dry-run"
    rows = [row | {"reference": "1"} for row in rows]
    both, chosen = tune(gamed.HONEST, rows, *options), tune(gamed.HONEST, rows, *options, "--task", "task")
    assert (both.error, both.text) == (None, chosen.text) and "too few labels for `other`" in caplog.text


@pytest.mark.story
def test_the_cheapest_backend_that_is_as_good_is_chosen(tune, provider):
    def by_model(request):
        if request.body["model"] == "missing":
            return error(404, "No such model.", code="model_not_found")
        [text] = fenced(request)
        is_blind = request.body["model"] == "tiny"
        return {"reason": "So.", "rating": 1 if is_blind else 1 + min(text.count("fact1"), 1) * 8}

    provider.reply = by_model
    rows = [{"prompt": f"Q{n}", "chosen": f"fact1 {n}", "rejected": "no"} for n in range(80)]
    prices = {"medium": 5, "tiny": 0.1, "small": 1, "missing": 0.01}
    options = [
        f"--backend={{model: {name}, prices: {{input: {p}, output: {p}}}}}" for name, p in prices.items()
    ]
    outcome = tune(scale("Rate."), rows, *NO_REWRITES, *options)
    assert (outcome.task.backend.model, outcome.task.backend.url) == ("small", provider.url)
    assert re.search(r"tiny .*worse than the best", outcome.text) and re.search(
        r"missing .*not kept", outcome.text
    )


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda rows: rows[:12], [], r"too few labels for `task`: \d+ prompts"),
        (lambda rows: [row | {"prompt": "Same"} for row in rows], [], "too few labels for `task`: 1 prompt"),
        (lambda rows: [row | {"winner": "tie"} for row in rows], [], "too few labels for `task`: 0 prompts"),
        (lambda rows: [], [], "labels.jsonl"),
        (lambda rows: [*rows, rows[0] | {"task": "other"}], [], "row 31: The judge has no task `other`"),
        (lambda rows: [*rows, rows[0] | {"winner": "c"}], [], "row 31: its `winner"),
        (lambda rows: [rows[0] | {"format_version": 2}], [], "row 1: .*Upgrade judgeloop"),
        (
            lambda rows: [rows[0] | {"images": 1, "run": "gone"}],
            [],
            "row 1: its images are kept in the run gone",
        ),
        (list, NO_REWRITES, "nothing to tune"),
        (list, ["--out", "."], "is a folder"),
        (
            list,
            [
                "judge.tasks.task.backend={extra_body: {key: mine}}",
                "--backend",
                "{url: 'http://127.0.0.1:1'}",
            ],
            "would be sent the `extra_body`",
        ),
        (list, ["--budget", "0"], "above 0"),
        (list, ["--budget", "1", "judge.backend.prices=null"], "--budget needs `prices`"),
        (list, ["--backend", "small"], "For example: --backend"),
        (list, ["--backend", "{model: small}"], "give `prices` to --backend small"),
        (list, ["--backend", "{kind: embedded, model: small}"], "needs a model that writes"),
    ],
)
def test_bad_input_is_refused_by_name_before_any_call(tune, page_labels, provider, change, options, message):
    outcome = tune(gamed.HONEST, change(page_labels(30)), *options)
    assert (
        re.search(message, str(outcome.error)) and not provider.calls and not Path("out/tuned.yaml").exists()
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_panel_of_unequal_judges_gets_the_weights_that_are_best(tune, provider, seed):
    """Independent errors are best averaged with weights in inverse proportion to their variance."""
    deviations = {"sharp": 0.6, "fair": 1.2, "poor": 3.0}

    def noisy(request):
        [text] = fenced(request)
        true, deviation = re.match(r"\d\.\d+", text), deviations[request.text.split()[0]]
        rating = (
            float(true[0]) + random.Random(request.text.split()[0] + true[0]).gauss(0, deviation)
            if true
            else 1
        )
        return {"reason": "So.", "rating": min(max(round(5 * rating), 1), 50) if true else 1}

    provider.reply, rng = noisy, random.Random(seed)
    rows = [
        {"prompt": f"Q{n}", "response": f"{quality:.6f}", "score": quality}
        for n in range(200)
        for quality in (rng.gauss(5, 1) for _ in range(4))
    ]
    parts = {name: scale(name, levels=50, weight=1 / 3) for name in deviations}
    outcome = tune({"grader": "weighted", "parts": parts}, rows, *NO_REWRITES)
    print(outcome.text)
    best = np.array([deviation**-2 for deviation in deviations.values()])
    assert [outcome.task.parts[name].weight for name in deviations] == pytest.approx(
        best / best.sum(), abs=0.08
    )


@pytest.fixture
def llm_rubric(public_data, provider):
    """Replay GPT-3.5's recorded ratings of LLM-Rubric's dialogues. Return the people's, as labelled rows."""

    def table(name):
        with (public_data / "llm_rubric" / name).open() as file:
            return list(csv.DictReader(file, delimiter="\t"))

    recorded = {(row["text_id"], row["criterion"]): row for row in table("model_ratings.tsv")}

    def replay(request):
        row = recorded.get((fenced(request)[0], request.text[:2]))
        if row is None:  # a probe, which no one recorded
            return with_logprobs(request, {"rating": 1, "reason": "So."}, [{1: 1}])
        chances = {rating: float(row[f"answer{rating}_prob"]) for rating in range(1, 5)}
        return with_logprobs(request, {"rating": int(row["sample_llm"]), "reason": "So."}, [chances])

    provider.reply = replay
    rated = [row for row in table("human_ratings.tsv") if float(row["Q0"])]
    return [
        {"prompt": row["text_id"], "response": row["text_id"], "score": float(row["Q0"])} for row in rated
    ]


@pytest.mark.slow
async def test_expected_ratings_follow_people_better_than_sampled_ones(llm_rubric, provider):
    from tests.judge.harness import judging

    found = {}
    for expected in (False, True):
        async with judging(provider, scale("Q0", levels=4, expected_rating=expected)) as ask:
            scores = [verdict.score for verdict in await ask.group([row["response"] for row in llm_rubric])]
        found[expected] = np.corrcoef(scores, [row["score"] for row in llm_rubric])[0, 1]
    print(
        f"Pearson's r on {len(llm_rubric)} dialogues: sampled {found[False]:.3f}, expected {found[True]:.3f}"
    )
    assert (found[False], found[True]) == pytest.approx((0.09, 0.18), abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_nine_weights_on_llm_rubric_show_no_gain(tune, llm_rubric, seed):
    parts = {f"Q{n}": scale(f"Q{n}", levels=4, expected_rating=True, weight=int(n == 0)) for n in range(9)}
    outcome = tune({"grader": "weighted", "parts": parts}, llm_rubric, *NO_REWRITES, f"train.seed={seed}")
    print(outcome.text)
    assert (outcome.error, outcome.changes) == (None, None) and "no gain" in outcome.text
