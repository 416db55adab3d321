"""The judge service under load, over HTTP, against the loopback provider.

    python -m benchmarks.judge_throughput [ceiling] [quota] [capacity] [tail] [memory]

The judge is its own process. The provider and the callers share this one.
"""

import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager

import aiohttp
import psutil

from tests.support.provider import Provider
from tests.support.services import serving

RUBRIC = [{"criterion": f"The plan covers point {number}.", "points": 2} for number in range(10)]
PROMPT, RESPONSE = "The paper says so. " * 600, "We ablate the gate. " * 220


def request(number):
    """16 KB. Eight in a row share their prompt, and no two are the same."""
    body = {"task": "rubric", "prompt": f"{number // 8} {PROMPT}", "response": f"{number} {RESPONSE}"}
    return json.dumps(body | {"extra": {"rubric": RUBRIC}})


@contextmanager
def judge_of(provider, *overrides):
    backend = json.dumps({"url": provider.url, "model": "m"})
    with (
        tempfile.TemporaryDirectory() as folder,
        serving("judge", folder, f"judge.backend={backend}", *overrides) as judge,
    ):
        yield judge


async def load(judge, numbers, callers):
    """When each request began and ended, and how many replies had each status."""
    spans, statuses, remaining = [], Counter(), iter(numbers)

    async def caller(http):
        for number in remaining:
            began = time.monotonic()
            async with http.post(f"{judge.url}/v1/reward", data=request(number)) as reply:
                statuses[(await reply.json())["status"]] += 1
            spans.append((began, time.monotonic()))

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        await asyncio.gather(*(caller(http) for _ in range(callers)))
    return spans, dict(statuses)


def per_second(spans):
    """Over the whole run, ramp-up and drain included."""
    return len(spans) / (spans[-1][1] - min(began for began, _ in spans))


def shares(spans, limit):
    """The first 256 replies also waited for a cold service to take in 512 requests at once."""
    steady = (len(spans) - 256) / (spans[-1][1] - spans[255][1])
    return f"{steady / limit:.1%} of {limit}/s after the first 256, {per_second(spans) / limit:.1%} overall"


def ceiling():
    with Provider(latency=2, record=False) as provider, judge_of(provider) as judge:
        process = psutil.Process(judge.process.pid)
        before = sum(process.cpu_times()[:2])
        spans, statuses = asyncio.run(load(judge, range(256 * 30), callers=512))
        cpu = (sum(process.cpu_times()[:2]) - before) / len(spans)
    print(
        f"ceiling: {shares(spans, 128)}; {statuses}; "
        f"{provider.peak_in_flight} in flight; {cpu * 1000:.1f} ms of CPU each; {len(request(0))} bytes"
    )


def quota():
    for declared in (False, True):
        print(against_quota(2, declared))


def against_quota(latency, declared):
    overrides = ["judge.backend.requests_per_minute=3000"] if declared else []
    with (
        Provider(latency, requests_per_second=50, record=False) as provider,
        judge_of(provider, *overrides) as judge,
    ):
        spans, statuses = asyncio.run(load(judge, range(2000), callers=512))
    return (
        f"quota, {latency} s, {'declared' if declared else 'learnt'}: {shares(spans, 50)}; "
        f"{provider.refused / provider.calls:.1%} refused; {statuses}"
    )


def capacity():
    """Two groups of 1,000 short responses at once, to a provider that takes 32 calls at a time."""

    async def send(judge, first):
        groups = [
            [f"Reply {number}." for number in range(start, start + 1000)] for start in (first, first + 1000)
        ]
        bodies = [{"task": "rubric", "responses": group, "extra": {"rubric": RUBRIC[:2]}} for group in groups]
        async with aiohttp.ClientSession() as http:

            async def statuses(body):
                async with http.post(f"{judge.url}/v1/reward/group", json=body) as reply:
                    return Counter(verdict["status"] for verdict in (await reply.json())["results"])

            return dict(sum(await asyncio.gather(*map(statuses, bodies)), Counter()))

    for latency in (0.05, 0.2):
        with Provider(latency, max_in_flight=32, record=False) as provider, judge_of(provider) as judge:
            process = psutil.Process(judge.process.pid)
            began, before = time.monotonic(), sum(process.cpu_times()[:2])
            statuses = asyncio.run(send(judge, 0))
            seconds, cpu = time.monotonic() - began, sum(process.cpu_times()[:2]) - before
        print(
            f"capacity, {latency} s: {seconds:.1f} s, {2000 * latency / 32 / seconds:.1%} of the provider's; "
            f"{cpu / 2:.2f} ms of CPU each; {provider.refused} refused; {statuses}"
        )


def tail():
    for hedge in (False, True):
        rng = random.Random(0)
        with (
            Provider(lambda _, rng=rng: 5 if rng.random() < 0.03 else 0.5, record=False) as provider,
            judge_of(provider, f"judge.hedge={hedge}") as judge,
        ):
            asyncio.run(load(judge, range(1000, 1064), callers=64))
            spans, statuses = asyncio.run(load(judge, range(1000), callers=64))
        slowest = statistics.quantiles([ended - began for began, ended in spans], n=100)[98]
        print(f"tail, hedge={hedge}: p99 {slowest:.2f} s; {provider.calls / 1064 - 1:+.1%} calls; {statuses}")


def memory():
    with Provider(record=False) as provider, judge_of(provider) as judge:
        for start in range(0, 50_000, 10_000):
            spans, statuses = asyncio.run(load(judge, range(start, start + 10_000), callers=256))
            resident = psutil.Process(judge.process.pid).memory_info().rss / 2**20
            print(f"memory after {start + 10_000}: {resident:.1f} MiB; {per_second(spans):.0f}/s; {statuses}")


if __name__ == "__main__":
    benchmarks = {benchmark.__name__: benchmark for benchmark in (ceiling, quota, capacity, tail, memory)}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
