import asyncio
from types import SimpleNamespace

import aiohttp
import grpc
import psutil
import pynvml
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from judgeloop_client.judge_rpc import JudgeRpc
from judgeloop_client.rollout_rpc import RolloutRpc
from judgeloop_common import gpu
from judgeloop_common.errors import InputError, UnavailableError
from judgeloop_common.processes import child_process
from judgeloop_common.recipe.base import Listener
from judgeloop_common.serving import Server
from judgeloop_common.v1 import judge_pb2, judge_pb2_grpc
from tests.support.fakes import FakeJudge
from tests.support.services import wait_for


def make_server(**listener):
    server = Server("judge", Listener(http_port=0, **listener), judge_pb2.DESCRIPTOR)
    judge_pb2_grpc.add_JudgeServiceServicer_to_server(FakeJudge(), server.grpc)
    return server


async def statuses(url, headers=None):
    async with aiohttp.ClientSession(headers=headers) as http:
        return [
            (await http.get(url + route)).status
            for route in ("/health", "/metrics", "/ready", "/openapi.json")
        ]


async def test_health_and_reflection_answer_while_the_service_starts_and_after():
    server = make_server()
    async with server.listening() as where, grpc.aio.insecure_channel(where.grpc_address) as channel:
        check, judge = health_pb2_grpc.HealthStub(channel).Check, JudgeRpc(where.http_url)
        asking = health_pb2.HealthCheckRequest(service="judgeloop.v1.JudgeService")
        assert await statuses(where.http_url) == [200, 200, 503, 503]
        assert (await check(asking)).status == health_pb2.HealthCheckResponse.NOT_SERVING
        with pytest.raises(UnavailableError, match="starting"):
            await judge.list_tasks()

        await server.set_ready()
        assert await statuses(where.http_url) == [200] * 4
        assert (await check(asking)).status == health_pb2.HealthCheckResponse.SERVING
        question = reflection_pb2.ServerReflectionRequest(file_containing_symbol=asking.service)
        (answer,) = [
            a
            async for a in reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo([question])
        ]
        assert b"ScoreRequest" in answer.file_descriptor_response.file_descriptor_proto[0]
        with pytest.raises(InputError, match="not a judgeloop rollout service"):
            await RolloutRpc(where.http_url).get_engine()


async def test_messages_far_beyond_grpcs_default_limit_pass_both_ways():
    judge, text = FakeJudge(), "x" * 14 * 2**20

    async def echo(request, response):
        return judge_pb2.Verdict(reason=response.text)

    judge.before["verdict"] = echo
    async with judge.listening() as address:
        (verdict,) = await JudgeRpc(address).score(judge_pb2.ScoreRequest(responses=[{"text": text}]))
    assert verdict.reason == text


async def test_the_token_closes_all_but_health_and_metrics(monkeypatch):
    with pytest.raises(InputError, match="JUDGELOOP_TOKEN"):
        make_server(host="0.0.0.0")
    monkeypatch.setenv("JUDGELOOP_TOKEN", "secret")
    server = make_server()
    async with server.listening() as where:
        await server.set_ready()
        assert await statuses(where.http_url, {"Authorization": "Bearer wrong"}) == [200, 200, 200, 401]
        assert await statuses(where.http_url, {"Authorization": "Bearer secret"}) == [200] * 4
        with pytest.raises(InputError, match="Bearer"):
            await JudgeRpc(where.http_url, token="wrong").list_tasks()
        assert list(await JudgeRpc(where.http_url).list_tasks()) == ["task"]


async def test_a_child_that_ignores_sigterm_is_killed_with_what_it_started():
    script = "trap '' TERM; sleep 600 & echo $!; wait"
    async with child_process(
        ["sh", "-c", script], output=asyncio.subprocess.PIPE, grace_seconds=0.2
    ) as process:
        grandchild = psutil.Process(int(await process.stdout.readline()))
    wait_for(lambda: not grandchild.is_running() or grandchild.status() == psutil.STATUS_ZOMBIE, timeout=30)


def test_gpu_metrics_cover_the_visible_gpus(monkeypatch):
    monkeypatch.setattr(gpu, "_installed", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: index)
    monkeypatch.setattr(
        pynvml, "nvmlDeviceGetMemoryInfo", lambda index: SimpleNamespace(used=index, total=80)
    )
    monkeypatch.setattr(
        pynvml, "nvmlDeviceGetUtilizationRates", lambda index: SimpleNamespace(gpu=25 * index)
    )
    found = [{s.labels["gpu"]: s.value for s in family.samples} for family in gpu.GpuCollector().collect()]
    assert found == [{"3": 0.75, "1": 0.25}, {"3": 3, "1": 1}, {"3": 80, "1": 80}]
