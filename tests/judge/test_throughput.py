"""Limits, failover, hedging and cancellation."""

import asyncio
import socket
from unittest import mock

import httpx2
import pytest
from prometheus_client import CollectorRegistry

from judgeloop_common import clock
from judgeloop_common.recipe.backends import OpenAIBackend
from judgeloop_common.recipe.judge import JudgeConfig
from judgeloop_judge.backends.api import ApiBackend
from judgeloop_judge.backends.dispatch import Dispatcher
from judgeloop_judge.backends.hedging import HedgePolicy, race
from judgeloop_judge.backends.rate_limiter import RateLimiter
from judgeloop_judge.judge import QUEUE_FULL
from judgeloop_judge.metrics import Metrics
from judgeloop_judge.tasks import GraderFactory
from tests.judge.harness import RUBRIC, judging, result, until
from tests.judge.simulation import SimulatedProvider, in_simulated_time, keep_busy
from tests.support.provider import Provider, Reply, error

SILENCE = Reply(manner="silence")


def texts(count, start=0):
    return [f"Reply {number}." for number in range(start, start + count)]


def test_hedges_wait_for_a_real_tail_and_stay_within_a_tenth():
    policy, hedges = HedgePolicy(), 0
    assert policy.delay("t") is None
    for _ in range(1000):
        policy.record("t", 2)
        while policy.affordable:
            policy.spend()
            hedges += 1
    assert (hedges, policy.delay("t"), policy.delay("another task")) == (100, 2.5, None)


@in_simulated_time
async def test_a_copy_that_straggles_too_gets_another():
    never, answers = asyncio.Event().wait, asyncio.sleep(0, "third")
    calls = [asyncio.create_task(never()), asyncio.create_task(never())]
    copies = iter([lambda: None, lambda: calls[1], lambda: asyncio.create_task(answers)])
    assert await race(calls[0], lambda: 0.01, lambda: next(copies, lambda: None)()) == "third"
    assert all(call.cancelled() for call in calls)


@in_simulated_time
async def test_a_call_sent_before_the_delay_was_known_is_hedged():
    first = asyncio.create_task(asyncio.Event().wait())
    delays = iter([None])
    copy = await race(first, lambda: next(delays, 0.5), lambda: asyncio.create_task(asyncio.sleep(0, "copy")))
    assert copy == "copy"


@in_simulated_time
async def test_calls_queued_in_a_long_turn_of_the_event_loop_do_not_leave_at_once():
    limiter = RateLimiter(256)
    dispatcher = Dispatcher([limiter])

    async def in_flight_when_sent():
        keep_busy(1 / limiter.adaptive_rate.rate)  # so slow to prepare that the rate never holds a call back
        await dispatcher.acquire(tokens=0, preferred=0, has_waited=False)
        await asyncio.sleep(0)
        return limiter.in_flight

    seen = await asyncio.gather(*(in_flight_when_sent() for _ in range(100)))
    assert seen[0] <= 16 and seen[-1] == 100


@in_simulated_time
async def test_burst_against_a_provider_that_takes_32_at_once(monkeypatch):
    """Preparing the burst keeps the event loop busy, so the judge hears no refusal until it is all queued."""
    write = ApiBackend.write

    async def slow_to_prepare(*arguments):
        keep_busy(0.005)
        return await write(*arguments)

    monkeypatch.setattr(ApiBackend, "write", slow_to_prepare)
    provider = SimulatedProvider(0.05, max_in_flight=32, record=False)
    async with judging(provider) as ask:
        groups = await asyncio.gather(ask.group(texts(1000)), ask.group(texts(1000, 1000)))
    assert {result(verdict) for group in groups for verdict in group} == {"scored"}
    assert provider.refused and provider.calls == 2000 + provider.refused < 2100


@in_simulated_time
async def test_nine_tenths_of_a_provider_that_takes_32_at_once_are_used():
    provider = SimulatedProvider(0.2, max_in_flight=32, record=False)
    async with judging(provider) as ask:
        began = clock.now()
        assert set(map(result, await ask.group(texts(480)))) == {"scored"}
        seconds = clock.now() - began
    assert 480 * 0.2 / 32 / seconds >= 0.9 and provider.refused < 20


@in_simulated_time
async def test_calls_that_queue_in_our_own_server_neither_time_out_nor_are_hedged():
    gpu = asyncio.Semaphore(4)

    async def decode(request):
        async with gpu:
            await asyncio.sleep(1000 if "Stuck" in request.text else 10)

    provider = SimulatedProvider(reply=decode)
    config = JudgeConfig(timeout_seconds=30, max_retries=0)
    metrics = Metrics(CollectorRegistry())
    http = httpx2.AsyncClient(transport=httpx2.MockTransport(provider.handle))
    backend = ApiBackend(OpenAIBackend(url=provider.url, model="m"), config, metrics, "key", http)
    with mock.patch.object(GraderFactory, "_backend", return_value=backend):
        async with judging(provider, timeout_seconds=30, max_retries=1) as ask:
            assert set(map(result, await ask.group(texts(100)))) == {"scored"}
            assert provider.calls == 100
            assert "did not answer within 30 s" in (await ask("Stuck.")).reason


async def test_cap_on_calls_in_flight(provider):
    provider.reply = SILENCE
    async with judging(provider, max_concurrency=4) as ask:
        asking = asyncio.create_task(ask.group(texts(10)))
        await until(lambda: provider.in_flight == 4 and ask.metric("queue_depth") == 6)
        assert (ask.metric("in_flight"), ask.metric("samples_held")) == (4, 10)
        asking.cancel()
        await until(lambda: provider.abandoned == 4 and not ask.metric("in_flight"))
        assert (provider.calls, ask.metric("queue_depth"), ask.metric("samples_held")) == (4, 0, 0)


@in_simulated_time
async def test_retry_after_holds_back_every_call():
    provider = SimulatedProvider()
    arrivals = []
    provider.latency = lambda _: arrivals.append(clock.now()) or 0
    provider.script.append(error(429, "Wait", {"retry-after-ms": "300"}))
    async with judging(provider, max_concurrency=1) as ask:
        assert set(map(result, await ask.group(texts(3)))) == {"scored"}
    assert arrivals[1] >= arrivals[0] + 0.3


async def test_full_queue_refuses_at_once_and_recovers(provider):
    provider.reply = SILENCE
    async with judging(provider, max_queue=2) as ask:
        held = asyncio.create_task(ask.group(texts(2)))
        await until(lambda: provider.in_flight == 2)
        refused = await ask()
        assert (result(refused), refused.reason) == ("unavailable", QUEUE_FULL)
        held.cancel()
        await asyncio.wait([held])
        provider.reply = None
        assert result(await ask()) == "scored"


async def test_stuck_calls_hold_up_no_others(provider):
    provider.reply = lambda request: SILENCE if "Reply 0" in request.text else None
    async with judging(provider) as ask:
        stuck, *others = [asyncio.create_task(ask(text)) for text in texts(8)]
        assert set(map(result, await asyncio.gather(*others))) == {"scored"}
        assert not stuck.done()
        stuck.cancel()


@in_simulated_time
async def test_deadline_covers_the_queue():
    provider = SimulatedProvider()
    provider.reply = SILENCE
    async with judging(provider, max_concurrency=1, deadline_seconds=0.2) as ask:
        verdicts = await ask.group(texts(3))
    assert all(result(v) == "unavailable" and "deadline_seconds" in v.reason for v in verdicts)


@in_simulated_time
async def test_outage_opens_the_circuit_and_a_half_open_call_closes_it():
    provider = SimulatedProvider()
    provider.reply = error(500, "Down")
    async with judging(provider, max_concurrency=4, max_retries=5) as ask:
        assert set(map(result, await ask.group(texts(200)))) == {"unavailable"}
        assert provider.calls < 100, "without a breaker there would be 1,200"
        assert ask.metric("circuit_open") == 1
        provider.reply = None
        assert set(map(result, await ask.group(texts(20)))) == {"scored"}
        assert ask.metric("circuit_open") == 0


@pytest.mark.parametrize(
    "fault", [error(503, "Down"), error(401, "Revoked"), error(429, "Wait", {"retry-after": "86400"})]
)
@in_simulated_time
async def test_failover(fault):
    provider = SimulatedProvider()
    sick = SimulatedProvider(reply=fault)
    async with judging(sick, backend={"replicas": [{"url": provider.url}]}) as ask:
        verdicts = [await ask(prompt=f"Prompt {number}") for number in range(12)]
    assert set(map(result, verdicts)) == {"scored"}
    assert sick.calls and provider.calls == 12


@in_simulated_time
async def test_revoked_replica_does_not_make_anothers_outage_permanent():
    provider = SimulatedProvider()
    provider.reply = error(503, "Down")
    revoked = SimulatedProvider(reply=error(401, "Revoked"))
    async with judging(revoked, backend={"replicas": [{"url": provider.url}]}) as ask:
        assert set(map(result, await ask.group(texts(30)))) == {"unavailable"}
        provider.reply = revoked.reply
        assert result(await ask()) == "permanent"


async def test_refused_connection_is_an_outage(impatient):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with judging(backend={"url": f"127.0.0.1:{closed.getsockname()[1]}", "model": "m"}) as ask:
            verdict = await ask()
    assert (result(verdict), verdict.usage.calls, verdict.usage.input_tokens) == ("unavailable", 6, 0)


async def test_replicas_share_the_load_and_a_group_stays_on_one(provider):
    with Provider() as other:
        async with judging(provider, backend={"replicas": [{"url": other.url}]}, hedge=False) as ask:
            for number in range(10):
                await ask.group(texts(4), prompt=f"Prompt {number}")
    seen = [{request.text.partition("# Response")[0] for request in p.requests} for p in (provider, other)]
    assert seen[0] and seen[1] and not seen[0] & seen[1]


@in_simulated_time
async def test_hedge_overtakes_a_straggler_and_cancels_it():
    provider = SimulatedProvider()
    async with judging(provider) as ask:
        for text in texts(20):
            await ask(text)
        provider.script.append(SILENCE)
        verdict = await ask("The straggler.")
        await until(lambda: provider.abandoned)
    assert (result(verdict), verdict.usage.calls) == ("scored", 2)
    assert ask.metric("hedges_total") >= 1


@in_simulated_time
async def test_a_hedge_that_finds_no_room_goes_soon_after_there_is_some():
    provider = SimulatedProvider(latency=8)
    async with judging(provider, max_concurrency=2) as ask:
        for text in texts(20):
            await ask(text)
        provider.script.append(SILENCE)
        began = clock.now()
        straggler = asyncio.create_task(ask("The straggler."))
        await asyncio.sleep(2.5)
        await ask("This holds the other place from 2.5 s to 10.5 s, and the copy is due at 10 s.")
        verdict = await straggler
        assert 10.5 + 8 < clock.now() - began < 10.5 + 8 + 1
    assert (result(verdict), verdict.usage.calls) == ("scored", 2)


@in_simulated_time
async def test_a_hedge_that_never_finds_room_asks_ever_less_often():
    hedge = mock.Mock(return_value=None)
    assert await race(asyncio.create_task(asyncio.sleep(100, "first")), lambda: 10, hedge) == "first"
    assert 18 <= hedge.call_count <= 18 + 5  # every 5 s from the tenth second on, and a few times before that


async def test_each_task_has_its_own_backend_and_limits(provider):
    with Provider(reply="prose") as other:
        own = {"backend": {"url": other.url, "model": "big"}, "max_retries": 1, "max_output_tokens": 77}
        tasks = {"a": RUBRIC, "b": {"grader": "weighted", "parts": {"inner": RUBRIC}} | own}
        async with judging(provider, tasks=tasks) as ask:
            assert [result(await ask(task=name)) for name in "ab"] == ["scored", "no_verdict"]
    assert [(r.body["model"], r.body["max_completion_tokens"]) for r in other.requests] == [("big", 77)] * 2
    assert provider.calls == 1
