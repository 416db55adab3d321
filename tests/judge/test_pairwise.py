import pytest

from judgeloop_common.errors import InputError
from tests.judge.harness import judging, result
from tests.support.planted import fenced
from tests.support.provider import error

PAIRWISE = {"grader": "pairwise"}


def higher_number(request):
    first, second = (int(text or -1) for text in fenced(request) or ("", ""))
    return {"reason": "So.", "better": "first" if first > second else "second"}


async def test_a_small_group_is_ranked_exactly_and_equal_answers_alike(provider):
    provider.reply = higher_number
    async with judging(provider, PAIRWISE) as ask:
        verdicts = await ask.group(["2", "", "9", "2", "5"])
    assert [verdict.score for verdict in verdicts] == [0.375, 0, 1, 0.375, 0.75]
    assert sorted(map(fenced, provider.requests)) == [[a, b] for a in "259" for b in "259" if a != b]


@pytest.mark.parametrize("size", [8, 9, 16])
async def test_a_large_group_takes_about_two_comparisons_a_response(provider, size):
    provider.reply = higher_number
    async with judging(provider, PAIRWISE) as ask:
        scores = [verdict.score for verdict in await ask.group([str(number) for number in range(size)])]
    assert provider.calls <= 2 * (2 * size)
    right = [scores[high] > scores[low] for high in range(size) for low in range(high)]
    assert sum(right) >= 0.85 * len(right) and scores[-1] == max(scores)


@pytest.mark.parametrize("size", [2, 8])
async def test_a_preference_for_the_first_place_cancels(provider, size):
    provider.reply = lambda _: {"reason": "So.", "better": "first"}
    async with judging(provider, PAIRWISE) as ask:
        assert {verdict.score for verdict in await ask.group([str(n) for n in range(size)])} == {0.5}


async def test_against_a_baseline_each_response_stands_alone(provider):
    provider.reply = higher_number
    async with judging(provider, PAIRWISE | {"baseline": "reference"}) as ask:
        assert [(await ask(text, reference="5")).score for text in "357"] == [0, 0.5, 1]
        assert not ask.judge.tasks["t"].info.needs_group
        with pytest.raises(InputError, match="no `reference`"):
            await ask("3")
    assert provider.calls == 4


async def test_a_filtered_response_is_rejected_alone_and_a_filtered_baseline_is_no_score(provider):
    filtered = error(400, "Filtered.", code="content_filter")
    provider.reply = lambda request: filtered if "666" in fenced(request) else higher_number(request)
    async with judging(provider, PAIRWISE) as ask:
        verdicts = await ask.group(["1", "666", "2"])
    assert [(result(each), each.score) for each in verdicts] == [
        ("scored", 0.5),
        ("content_filter", 0),
        ("scored", 1),
    ]
    async with judging(provider, PAIRWISE | {"baseline": "reference"}) as ask:
        assert result(await ask("1", reference="666")) == "no_verdict"
        assert result(await ask("666", reference="1")) == "content_filter"


async def test_an_embedded_model_compares_too(tiny_model):
    async with judging(task=PAIRWISE, backend={"kind": "embedded", "model": str(tiny_model)}) as ask:
        first, second = await ask.group(["Sorry.", "No, never."])
    assert first.score + second.score == pytest.approx(1) and first.score != 0.5
