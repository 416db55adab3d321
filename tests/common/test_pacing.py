"""How much of a burst one turn of the event loop takes on."""

import asyncio

from judgeloop_common.service.pacing import WEIGHT_PER_TURN, Pacer


async def passed_in_each_turn(sizes, leaving=()):
    pacer, passed, turns = Pacer(), [], []

    async def caller(number, size):
        await pacer.wait(size)
        passed.append(number)

    callers = [asyncio.create_task(caller(*each)) for each in enumerate(sizes)]
    while not all(each.done() for each in callers):
        await asyncio.sleep(0)
        for number in leaving:
            callers[number].cancel()
        turns += [passed.copy()] if passed else []
        passed.clear()
    return turns


async def test_a_burst_passes_in_order_a_few_at_a_time_without_those_who_left():
    turns = await passed_in_each_turn([0] * 200, leaving=range(50, 100))
    assert max(map(len, turns)) == WEIGHT_PER_TURN
    assert [number for turn in turns for number in turn] == [*range(50), *range(100, 200)]


async def test_a_long_text_has_a_turn_to_itself():
    assert await passed_in_each_turn([2**20] * 3) == [[0], [1], [2]]
