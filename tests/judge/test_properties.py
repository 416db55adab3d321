"""Parsers and formulas, on generated and on degenerate input."""

import html
import json
from contextlib import suppress
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.abforge import AbforgeTask1
from judgeloop_common.recipe.tasks import Criterion
from judgeloop_judge import schemas, text
from judgeloop_judge.backends.embedded import pick_batch
from judgeloop_judge.backends.faults import Fault, classify
from judgeloop_judge.backends.replies import read_output
from judgeloop_judge.backends.token_counts import read_usage
from judgeloop_judge.backends.urls import Route
from judgeloop_judge.graders import abforge_task1 as task1
from judgeloop_judge.graders.checklist import rubric_score
from judgeloop_judge.graders.coverage import credits
from judgeloop_judge.graders.criteria import parse_rubric
from judgeloop_judge.graders.rules import repeated_share
from judgeloop_judge.grading import Rejected
from judgeloop_judge.untrusted import parse_json
from tests.judge.parsers import PARSERS, UNITS

TASK1 = AbforgeTask1(grader="abforge_task1")
phrases = st.text('abc <&"é', min_size=1, max_size=12).map(str.strip).filter(bool)
soup = st.lists(st.sampled_from(UNITS) | st.text(max_size=3), max_size=20).map("".join)
scores = st.sampled_from([0, 0.5, 1])
keys = st.sampled_from(
    ["error", "choices", "message", "content", "output", "status", "type", "usage", "code", "text", "weight"]
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | keys,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=4),
    max_leaves=10,
)


@given(st.lists(st.tuples(phrases, st.integers(-9, 9)), max_size=8))
def test_rubric_reads_the_same_in_every_format(items):
    items = [*items, ("Last", 1)]
    listed = [{"criterion": words, "points": points} for words, points in items]
    xml = "".join(f'<item weight="{points}">{html.escape(words)}</item>' for words, points in items)
    expected = [Criterion(text=words, weight=points) for words, points in items]
    assert parse_rubric(xml) == parse_rubric(listed) == parse_rubric(json.dumps(listed)) == expected


@given(json_values | soup)
def test_any_rubric_is_read_or_refused(rubric):
    with suppress(InputError):
        assert max(criterion.weight for criterion in parse_rubric(rubric)) > 0
    with suppress(InputError):
        assert {reference.weight for reference in task1.parse_candidates(rubric, TASK1)} <= {2, 3}


@given(st.lists(st.tuples(st.integers(-9, 9), scores), max_size=8), scores)
def test_rubric_score_lies_between_all_faults_and_1(items, last):
    criteria = [Criterion(text="x", weight=weight) for weight, _ in [*items, (1, last)]]
    score = rubric_score(criteria, [mark for _, mark in items] + [last])
    assert rubric_score(criteria, [c.weight < 0 for c in criteria]) <= score <= 1
    assert rubric_score(criteria, [c.weight > 0 for c in criteria]) == 1


@given(st.lists(st.tuples(st.integers(0, 3), scores), min_size=1), st.lists(scores, min_size=3, max_size=3))
def test_each_item_earns_once_for_its_best_and_earliest_match(matches, specificity):
    expected = [0] * len(matches)
    for item in {item for item, _ in matches} - {0}:
        best = max(match for cited, match in matches if cited == item)
        expected[matches.index((item, best))] = best * specificity[item - 1]
    assert credits(matches, [specificity[item - 1] for item, _ in matches]) == expected


@given(
    st.lists(st.tuples(phrases, phrases), max_size=6),
    st.sampled_from(["- {}: ", "* **{}:** ", "\t-**{}**: "]),
)
def test_pairs_are_read_back(pairs, bullet):
    lines = [
        bullet.format("Target Module") + t + "\r\n  " + bullet.format("research question") + q
        for t, q in pairs
    ]
    assert task1.parse_pairs("Preamble\n" + "\n".join(lines)) == pairs


@given(st.integers(0, 40), st.integers(1, 12), st.lists(phrases, max_size=8))
def test_penalties_never_fall_with_more_pairs_and_keep_their_caps(count, references, targets):
    assert (
        0
        <= task1.count_penalty(count, references, TASK1)
        <= task1.count_penalty(count + 1, references, TASK1)
        <= 0.5
    )
    more = [*targets, "a long target", "A long, target!"]
    assert (
        min(0.2, task1.doubling_penalty(targets, TASK1) + 0.06) - 1e-9
        <= task1.doubling_penalty(more, TASK1)
        <= 0.2
    )


@given(soup, phrases)
def test_last_pair_of_tags_wins_whatever_came_before(before, inside):
    assert text.tagged(f"{before}<PLAN>{inside}</plan>", "Plan") == inside


@given(soup)
def test_fence_keeps_the_text_and_cannot_be_closed(inside):
    fenced = text.fence("response", inside)
    closing = fenced.rpartition("\n")[2]
    assert fenced.count(closing) == 1 and "<|" not in fenced and text.escape_control_tokens(fenced) == fenced
    assert inside.replace("\u200b", "") in fenced.replace("\u200b", "")


@given(st.lists(st.sampled_from("abc"), max_size=20), st.integers(1, 4))
def test_repetition_is_the_share_of_ngrams_seen_before(words, n):
    grams = [words[i : i + n] for i in range(len(words) - n + 1)]
    repeats = sum(gram in grams[:i] for i, gram in enumerate(grams))
    assert repeated_share(" ".join(words), n) == pytest.approx(repeats / max(1, len(grams)))


@given(json_values, st.sampled_from(["chat", "responses"]), st.integers(300, 599))
def test_no_junk_from_a_provider_is_a_verdict_or_a_crash(body, api, status):
    assert isinstance(classify(status, body, {}), Fault | Rejected)
    assert read_usage(body) is None
    with pytest.raises((Fault, Rejected)):
        read_output(Route("", api, "m", ""), body, schemas.record({"rating": schemas.one_of([1, 2])}), Mock())


@given(st.text(st.characters(categories=["Cs", "Ll", "So"]), max_size=6))
def test_parsed_json_can_always_be_encoded(words):
    assert len(parse_json(json.dumps([words]), "It")[0].encode()) >= len(words)


@given(st.lists(st.integers(1, 600), min_size=1, max_size=40))
def test_batch_serves_the_oldest_question_and_wastes_little(lengths):
    batch = [lengths[index] for index in pick_batch(lengths, 512)]
    assert pick_batch(lengths, 512)[0] == 0
    assert len(batch) == 1 or max(batch) * len(batch) <= min(512, sum(batch) + 52)


@pytest.mark.parametrize("unit", UNITS)
def test_parsers_get_through_a_megabyte_of_one_tag(unit):
    """A quadratic one would need far longer than a test may take. The benchmark shows the growth."""
    for name, parse in PARSERS.items():
        with suppress(InputError):
            assert parse(unit * (2**20 // len(unit))) is not None, name
