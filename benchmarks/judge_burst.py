"""How long /health stays silent while 20,000 samples reach the judge at once, and while they all end.

    python -m benchmarks.judge_burst [batches] [groups] [requests] [grpc]

The provider answers nothing, so the judge comes to hold every sample. Then the provider goes down, and they
all fail. A process of its own asks /health on a new connection 20 times a second, as a probe would.
Each wait is also given in the judge's CPU seconds, which other work on the machine changes far less.
"""

import asyncio
import json
import multiprocessing
import resource
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import psutil

from benchmarks.judge_throughput import judge_of
from judgeloop_client.judge_rpc import JudgeRpc
from judgeloop_common.v1 import judge_pb2 as pb
from tests.support.provider import Provider, error
from tests.support.services import scrape

SAMPLES, PER_REQUEST = 20_000, 1000
PROMPT, RESPONSE = "The paper says so. " * 400, "We ablate the gate. " * 200


def row(number):
    """Eight samples in a row share a prompt and a rubric of five criteria."""
    rubric = [{"criterion": f"It covers point {point} of {number // 8}.", "points": 2} for point in range(5)]
    return {"task": "rubric", "prompt": f"{number // 8} {PROMPT}", "extra": {"rubric": rubric}}


def sample(number):
    return row(number) | {"response": f"{number} {RESPONSE}"}


def groups_of(size):
    return [
        row(start) | {"responses": [f"{number} {RESPONSE}" for number in range(start, start + size)]}
        for start in range(0, SAMPLES, size)
    ]


async def post_all(url, bodies):
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()

    async def post(body):
        async with http.post(url, data=json.dumps(body)) as reply:
            await reply.read()
            assert reply.status in (200, 503), reply.status

    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
        await asyncio.gather(*map(post, bodies))


async def batches(judge):
    """20 requests to /v1/reward/batch."""
    starts = range(0, SAMPLES, PER_REQUEST)
    bodies = [{"items": list(map(sample, range(start, start + PER_REQUEST)))} for start in starts]
    await post_all(f"{judge.url}/v1/reward/batch", bodies)


async def groups(judge):
    """20 requests to /v1/reward/group."""
    await post_all(f"{judge.url}/v1/reward/group", groups_of(PER_REQUEST))


async def requests(judge):
    """10,000 connections with two samples each. One for each sample would pass many a limit on open files."""
    await post_all(f"{judge.url}/v1/reward/group", groups_of(2))


async def grpc(judge):
    """A call for each sample, as judgeloop's trainer sends them."""

    async def score(task, prompt, extra, response):
        fields = {"task": task, "prompt": prompt, "extra_json": json.dumps(extra)}
        await client.score(pb.ScoreRequest(**fields, responses=[{"text": response}]))

    client = JudgeRpc(judge.grpc_address)
    await asyncio.gather(*(score(**sample(number)) for number in range(SAMPLES)))
    await client.close()


def probe(url, pid, longest):
    """Keep the longest wait in `longest`, as seconds and as the judge's CPU seconds."""
    judge = psutil.Process(pid)
    while True:
        began, cpu_before = time.monotonic(), cpu_seconds(judge)
        urllib.request.urlopen(f"{url}/health").close()
        longest[:] = (
            max(longest[0], time.monotonic() - began),
            max(longest[1], cpu_seconds(judge) - cpu_before),
        )
        time.sleep(0.05)


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def held(judge):
    try:
        return scrape(judge.url)["judgeloop_judge_samples_held"]
    except OSError:  # it is too busy to answer
        return 0


def report(phase, longest):
    print(
        f"  as they {phase}, /health took at most {longest[0]:.1f} s ({longest[1]:.1f} s of CPU)", flush=True
    )
    longest[:] = 0, 0


def measure(send):
    goes_down = threading.Event()

    async def reply(_):
        while not goes_down.is_set():
            await asyncio.sleep(0.5)
        return error(503, "The provider is down.")

    with (
        Provider(reply=reply, record=False) as provider,
        ThreadPoolExecutor(1) as thread,
        judge_of(provider, "judge.max_retries=0") as judge,
    ):
        process, spawn = psutil.Process(judge.process.pid), multiprocessing.get_context("spawn")
        longest = spawn.Array("d", [-1, -1])
        prober = spawn.Process(target=probe, args=(judge.url, process.pid, longest), daemon=True)
        prober.start()
        while longest[0] < 0:
            time.sleep(0.1)
        began, cpu_before = time.monotonic(), cpu_seconds(process)
        sending = thread.submit(asyncio.run, send(judge))
        while process.cpu_percent(0.5) > 8 or held(judge) < SAMPLES:
            assert not sending.done(), sending.result()
        intake, cpu = time.monotonic() - began, cpu_seconds(process) - cpu_before
        print(
            f"{send.__name__}: taken in within {intake:.0f} s, with {cpu:.1f} s of CPU and "
            f"{process.memory_info().rss / 2**30:.1f} GiB"
        )
        report("arrived", longest)
        goes_down.set()
        sending.result()
        time.sleep(0.5)
        report("failed", longest)
        prober.terminate()


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    ways = {way.__name__: way for way in (batches, groups, requests, grpc)}
    for name in sys.argv[1:] or ways:
        measure(ways[name])
