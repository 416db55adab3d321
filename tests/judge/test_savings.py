"""The flex tier and the providers' prompt caches, against a provider that bills as documented."""

import asyncio
import json

import pytest

from judgeloop_common import clock
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge.grading import add_usage
from tests.judge.harness import judging, result
from tests.judge.simulation import SimulatedProvider, in_simulated_time
from tests.support.billing import PRICES, Bill
from tests.support.provider import completion, error

PAPER = "The paper reports that the gate matters. " * 400
STANDARD = {"prices": PRICES}
FLEX = STANDARD | {"service_tier": "flex"}
SECONDS = 10


def billed(**settings):
    provider = SimulatedProvider()
    return provider, Bill(provider, SECONDS, **{"flex_refusals": 0, "spread": 0} | settings)


async def score(ask, slack, texts=("A.",), prompt="Help!", **extra):
    """Send each text alone, as the trainer does. Returns their usage and the seconds that they took."""

    async def one(text):
        request = pb.ScoreRequest(
            prompt=prompt,
            responses=[pb.Response(text=text)],
            extra_json=json.dumps(extra),
            slack_seconds=slack,
        )
        return (await ask.judge.score(request))[0]

    began, total = clock.now(), pb.Usage()
    for verdict in await asyncio.gather(*map(one, texts)):
        assert result(verdict) == "scored", verdict
        add_usage(total, verdict.usage)
    return total, clock.now() - began


def group(size=8):
    return [f"Plan {number}." for number in range(size)]


@pytest.mark.parametrize(
    ("backend", "slack", "tier"),
    [
        (FLEX, 100, "flex"),
        (FLEX, None, "flex"),
        (FLEX, 35, "default"),
        (FLEX, 0, "default"),
        (STANDARD, 100, "default"),
    ],
)
@in_simulated_time
async def test_flex_is_used_only_if_chosen_and_there_is_time_for_it(backend, slack, tier):
    provider, bill = billed()
    async with judging(provider, backend=backend) as ask:
        first, _ = await score(ask, 0, ["A."])
        usage, _ = await score(ask, slack, ["B."])
    assert bill.calls[tier] == 1 + (tier == "default")
    assert first.cost + usage.cost == pytest.approx(bill.total)
    assert (usage.flex_calls, usage.flex_saving) == ((1, usage.cost) if tier == "flex" else (0, 0))


@in_simulated_time
async def test_a_refusal_by_flex_costs_no_retry_and_holds_back_no_call():
    provider, bill = billed(flex_refusals=0.5)
    async with judging(provider, backend=FLEX, max_retries=0) as ask:
        usage, seconds = await score(ask, 100, group(16))
    assert 0 < bill.calls["refused"] == bill.calls["default"] == 16 - usage.flex_calls
    assert seconds < 3 * SECONDS + 1 and usage.cost == pytest.approx(bill.total)


@in_simulated_time
async def test_a_bursts_refusals_which_all_come_before_its_answers_do_not_close_flex():
    provider, bill = billed(flex_refusals=0.25)
    async with judging(provider, backend=FLEX) as ask:
        burst = asyncio.create_task(score(ask, 100, group(80)))
        await asyncio.sleep(1)
        assert bill.calls["refused"] > 10
        bill.flex_refusals = 0
        assert (await score(ask, 100, ["Later."]))[0].flex_calls == 1
        await burst


@in_simulated_time
async def test_a_flex_call_that_would_be_late_goes_to_the_standard_tier_in_time(monkeypatch):
    provider, bill = billed()
    monkeypatch.setattr("tests.support.billing.FLEX_SLOWDOWN", 50)
    async with judging(provider, backend=FLEX) as ask:
        first, _ = await score(ask, 0, ["A."])
        late, seconds = await score(ask, 100, ["B."])
        assert 90 < seconds < 100 and bill.calls == {"default": 2, "flex": 1}
        assert late.flex_saving < 0 and first.cost + late.cost == pytest.approx(bill.total, rel=0.01)
        await score(ask, 100, ["C."])
        assert bill.calls["flex"] == 1, "flex is now known to be too slow"
        await asyncio.sleep(600)
        await score(ask, 100, group())
        assert bill.calls["flex"] == 2, "but it may recover, which one call finds out"


@in_simulated_time
async def test_flex_leaves_room_for_a_call_that_cannot_wait():
    provider, _ = billed()
    async with judging(provider, backend=FLEX, max_concurrency=8) as ask:
        patient = asyncio.create_task(score(ask, 1000, group()))
        await asyncio.sleep(SECONDS + 1)
        assert (await score(ask, 0, ["Now."]))[1] < SECONDS + 1
        await patient


@in_simulated_time
async def test_a_model_without_flex_is_asked_on_the_standard_tier_and_the_user_is_told(caplog):
    refusal = error(400, "Invalid service_tier argument", param="service_tier")
    provider = SimulatedProvider(reply=lambda request: refusal if "service_tier" in request.body else None)
    async with judging(provider, backend=FLEX) as ask:
        for text in group(30):
            await score(ask, 100, [text])
    assert provider.calls == 30 + 10 and caplog.text.count("Invalid service_tier argument") == 1


@pytest.mark.parametrize(("served", "share"), [("flex", 0.5), ("default", 1), (None, 1), ("priority", 2)])
@in_simulated_time
async def test_a_call_costs_what_the_tier_that_served_it_costs(served, share):
    usage = {"prompt_tokens": 400, "completion_tokens": 100}
    provider = SimulatedProvider(reply=lambda request: completion(request, usage=usage, service_tier=served))
    async with judging(provider, backend=FLEX) as ask:
        assert (await ask()).usage.cost == pytest.approx(share * (400 * 0.75 + 100 * 4.5) / 1e6)


@pytest.mark.parametrize(
    ("reported", "cost", "expected"),
    [
        ({"prompt_tokens_details": {"cache_write_tokens": 400}}, 500 + 400, {"cache_write_tokens": 400}),
        ({"total_tokens": 3500}, 400 + 4 * 3100, {"output_tokens": 3100, "reasoning_tokens": 3000}),
        ({"completion_tokens_details": {"reasoning_tokens": 60}}, 400 + 400, {"reasoning_tokens": 60}),
        ({"prompt_cache_hit_tokens": 300}, 100 + 30 + 400, {"cached_tokens": 300}),
    ],
)
@in_simulated_time
async def test_cache_writes_and_reasoning_are_billed_wherever_they_are_reported(reported, cost, expected):
    usage = {"prompt_tokens": 400, "completion_tokens": 100} | reported
    provider = SimulatedProvider(reply=lambda request: completion(request, usage=usage))
    async with judging(provider, backend={"prices": {"input": 1, "cached_input": 0.1, "output": 4}}) as ask:
        verdict = await ask()
    assert verdict.usage.cost == pytest.approx(cost / 1e6)
    assert {name: getattr(verdict.usage, name) for name in expected} == expected


@pytest.mark.parametrize(("setting", "expected"), [(None, [False, True]), (False, [False, False])])
@in_simulated_time
async def test_the_breakpoint_is_set_once_the_provider_bills_for_writes(setting, expected):
    usage = {
        "prompt_tokens": 400,
        "completion_tokens": 9,
        "prompt_tokens_details": {"cache_write_tokens": 400},
    }
    provider = SimulatedProvider(reply=lambda request: completion(request, usage=usage))
    async with judging(provider, backend={"cache_breakpoint": setting}) as ask:
        await ask("One."), await ask("Two.")
    assert ["prompt_cache_options" in request.body for request in provider.requests] == expected


@pytest.mark.parametrize(("slack", "hits", "turns"), [(100, 7, 2), (15, 0, 1), (0, 0, 1), (None, 0, 1)])
@in_simulated_time
async def test_a_groups_first_call_goes_ahead_only_if_that_costs_the_caller_nothing(slack, hits, turns):
    provider, bill = billed()
    async with judging(provider, backend=STANDARD) as ask:
        await score(ask, 0)
        usage, seconds = await score(ask, slack, group(), PAPER)
    assert round(usage.cached_tokens / (usage.input_tokens / 8)) == hits
    assert seconds <= max(turns * SECONDS + 0.1, slack or 0)
    assert usage.cache_saving == pytest.approx(bill.tokens["cached"] * (0.75 - 0.075) / 1e6)


@in_simulated_time
async def test_with_little_slack_the_first_call_hurries_so_that_the_others_get_flex_and_the_cache():
    provider, bill = billed()
    async with judging(provider, backend=FLEX) as ask:
        await score(ask, 0)
        usage, seconds = await score(ask, 60, group(), PAPER)
    assert (usage.flex_calls, bill.calls["default"]) == (7, 2)
    assert usage.cached_tokens > 0.8 * usage.input_tokens and seconds < 60


@in_simulated_time
async def test_nobody_waits_for_a_provider_that_has_no_cache_or_for_a_short_prompt():
    provider, bill = billed()
    bill.has_cache = False
    async with judging(provider, backend=STANDARD) as ask:
        assert (await score(ask, 100, group()))[1] < SECONDS + 1
        assert (await score(ask, 100, group(70), PAPER))[1] > 2 * SECONDS
        assert (await score(ask, 100, group(), f"Another. {PAPER}"))[1] < SECONDS + 1


@in_simulated_time
async def test_a_first_call_that_is_cancelled_or_blocked_lets_the_others_go():
    provider, _ = billed()
    async with judging(provider, backend=STANDARD) as ask:
        first = asyncio.create_task(score(ask, 1000, ["First."], PAPER))
        await asyncio.sleep(1)
        others = asyncio.create_task(score(ask, 1000, group(), PAPER))
        await asyncio.sleep(1)
        first.cancel()
        assert (await others)[1] < SECONDS + 2


@in_simulated_time
async def test_samples_that_list_different_numbers_of_items_share_their_prefix():
    provider, _ = billed()
    texts = ["\n".join(f"- Item {number}" for number in range(count)) for count in (3, 4, 5)]
    async with judging(provider, {"grader": "coverage"}, backend=STANDARD) as ask:
        usage, _ = await score(ask, 100, texts, PAPER, references=["The gate.", "The loss."])
    assert len({json.dumps([request.format, request.messages[0]]) for request in provider.requests}) == 1
    assert usage.cached_tokens > 0.6 * usage.input_tokens


@in_simulated_time
async def test_a_slow_call_is_not_hedged_while_its_caller_can_wait():
    provider, bill = billed()
    async with judging(provider, backend=STANDARD) as ask:
        await score(ask, 0, group(20))
        bill.seconds = 4 * SECONDS
        patient, _ = await score(ask, 100, ["Patient."])
        hurried, _ = await score(ask, 0, ["Hurried."])
    assert patient.calls == 1 < hurried.calls
