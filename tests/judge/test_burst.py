"""No turn of the event loop starts or fails a whole burst. benchmarks/judge_burst.py has the seconds."""

import asyncio

from judgeloop_common.service.pacing import WEIGHT_PER_TURN
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge.backends.dispatch import Dispatcher
from judgeloop_judge.backends.faults import Fault, FaultKind
from judgeloop_judge.backends.rate_limiter import RateLimiter
from tests.judge.harness import judging


async def most_in_one_turn(count, total):
    most = before = 0
    while before < total:
        await asyncio.sleep(0)
        most, before = max(most, count() - before), count()
    return most


async def test_a_large_group_is_graded_over_many_turns():
    async with judging(task={"grader": "length", "max_tokens": 10, "ramp_tokens": 10}) as ask:
        group = asyncio.create_task(ask.group([pb.Response(tokens=1)] * 100))
        assert await most_in_one_turn(lambda: ask.metric("verdicts_total"), 100) == WEIGHT_PER_TURN
        assert len(await group) == 100


async def test_an_outage_fails_a_long_queue_over_many_turns():
    dispatcher = Dispatcher([RateLimiter(max_concurrency=0)])
    calls = [asyncio.create_task(dispatcher.acquire(1, 0, has_waited=False)) for _ in range(100)]
    await asyncio.sleep(0)
    dispatcher.fail_waiting(Fault(FaultKind.OUTAGE, "It is down."))
    assert await most_in_one_turn(lambda: sum(call.done() for call in calls), 100) == WEIGHT_PER_TURN
    assert all(isinstance(call.exception(), Fault) for call in calls)
