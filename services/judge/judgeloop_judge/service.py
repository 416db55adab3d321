"""Runs the judge as a service, with HTTP and gRPC in front of one `Judge`."""

import asyncio
import gc
import logging
import resource
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

from judgeloop_common.recipe.judge import JudgeConfig
from judgeloop_common.service.pacing import Pacer
from judgeloop_common.service.rpc import errors_as_status
from judgeloop_common.service.serving import Server
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_common.v1 import judge_pb2_grpc
from judgeloop_judge.banner import startup_banner
from judgeloop_judge.catalog import unread_variables
from judgeloop_judge.http.compatibility import compatibility_routes
from judgeloop_judge.http.rewards import reward_routes
from judgeloop_judge.http.unclaimed import UnclaimedWork
from judgeloop_judge.judge import Judge

log = logging.getLogger(__name__)

_SPARE_FILES = 8192
"""These are for calls to models, probes, and callers that a full queue turns away."""


class _Servicer(judge_pb2_grpc.JudgeServiceServicer):
    def __init__(self, judge: Judge, pacer: Pacer) -> None:
        self._judge = judge
        self._pacer = pacer

    async def ListTasks(self, request: pb.ListTasksRequest, context: Any) -> pb.ListTasksResponse:
        return pb.ListTasksResponse(tasks=[task.info for task in self._judge.tasks.values()])

    async def Score(self, request: pb.ScoreRequest, context: Any) -> pb.ScoreResponse:
        await self._pacer.wait(len(request.extra_json))
        async with errors_as_status(context):
            return pb.ScoreResponse(verdicts=await self._judge.score(request))


async def serve(config: JudgeConfig, announce: Path | None = None) -> None:
    """Serve until cancelled."""
    server = Server("judge", config, pb.DESCRIPTOR)
    judge = Judge(config, server.registry)
    if unread := unread_variables([task.config for task in judge.tasks.values()]):
        log.warning("Not read: %s. A task's constants are keys of the recipe.", ", ".join(unread))
    _raise_open_file_limit(config.max_queue + _SPARE_FILES)
    server.app.state.pacer = pacer = Pacer()
    server.app.state.unclaimed = unclaimed = UnclaimedWork()
    server.add_servicer(judge_pb2_grpc.add_JudgeServiceServicer_to_server, _Servicer(judge, pacer))
    server.app.include_router(reward_routes(judge))
    server.app.include_router(compatibility_routes(judge))
    # The ports open before the models load, and close before they stop, so that calls can drain.
    async with AsyncExitStack() as models, server.listening(announce) as where:
        await models.enter_async_context(judge.running())
        models.callback(unclaimed.cancel_all)
        gc.freeze()  # or each full collection walks every imported module, and stalls all calls meanwhile
        await server.set_ready()
        print(startup_banner(judge, where.http_url), flush=True)
        await asyncio.Event().wait()


def _raise_open_file_limit(wanted: int) -> None:
    """Allow a connection for each sample in the queue. At the usual 1,024, not even /health could connect."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < allowed:
        with suppress(ValueError, OSError):  # macOS has a lower limit than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
