"""How long the work of a caller that has left is kept. test_service.py has the same through a real judge."""

import asyncio

from fastapi import Response

from judgeloop_judge.http import unclaimed
from judgeloop_judge.http.unclaimed import KEEP_SECONDS, RETRY_SECONDS, UnclaimedWork


def work(seconds, status=200, size=0):
    return asyncio.create_task(asyncio.sleep(seconds, Response(b"x" * size, status)))


async def test_work_is_handed_over_once_and_cancelled_if_nobody_comes(clock):
    kept, first, second, forgotten = UnclaimedWork(), work(1000), work(1), work(1000)
    for digest, task in ((b"same", first), (b"same", second), (b"other", forgotten)):
        kept.keep(digest, task)
    await clock.advance(KEEP_SECONDS - 20, steps=2)
    assert [kept.claim(b"same") for _ in range(3)] == [first, second, None]
    await clock.advance(KEEP_SECONDS, steps=2)
    assert forgotten.cancelled() and kept.claim(b"other") is None and not first.done()
    first.cancel()


async def test_a_full_queue_spares_only_those_who_have_just_left(clock):
    kept, earlier, later = UnclaimedWork(), work(1000), work(1000)
    kept.keep(b"earlier", earlier)
    clock.jump(RETRY_SECONDS)
    kept.keep(b"later", later)
    kept.make_room()
    assert (earlier.cancelling(), later.cancelling()) == (1, 0)
    kept.cancel_all()
    assert later.cancelling()


async def test_failures_and_replies_beyond_the_limit_are_not_kept(monkeypatch):
    monkeypatch.setattr(unclaimed, "MAX_REPLY_BYTES", 250_000)
    kept = UnclaimedWork()
    for _ in range(2):  # claiming gives the room back
        tasks = [work(0, 503), *(work(0, size=100_000) for _ in range(3))]
        for number, task in enumerate(tasks):
            kept.keep(bytes(number), task)
        await asyncio.wait(tasks)
        assert [kept.claim(bytes(number)) for number in range(4)] == [None, *tasks[1:3], None]
