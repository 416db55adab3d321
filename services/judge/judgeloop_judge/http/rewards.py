"""Serves judgeloop's own routes, under /v1."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter
from fastapi.responses import JSONResponse
from pydantic import Field, SkipValidation, ValidationError

from judgeloop_common.errors import InputError
from judgeloop_common.service.pacing import Pacer
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge.grading import ResponseGroup
from judgeloop_judge.http import bodies
from judgeloop_judge.http.route_class import RewardRoute, describe
from judgeloop_judge.judge import QUEUE_FULL, Judge
from judgeloop_judge.untrusted import MAX_ITEMS


class BatchRequest(bodies.Body):
    # Each item is validated on its own, so that a wrong one does not cost the others their verdicts.
    items: Annotated[list[SkipValidation[bodies.RewardRequest]], Field(max_length=MAX_ITEMS)]


class TaskInfo(bodies.Body):
    name: str
    grader_hash: str
    """The hash changes whenever the same response could get another score."""
    needs_group: bool
    """The grader compares responses, so they must come together to /v1/reward/group."""
    mask_rejected: bool


class Tasks(bodies.Body):
    tasks: list[TaskInfo]


def reward_routes(judge: Judge) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["rewards"], route_class=RewardRoute)
    item_pacer = Pacer()

    async def score(request: bodies.RewardRequest) -> pb.Verdict:
        group = ResponseGroup(request.row(), request.responses(), request.fresh)
        return (await judge.score_group(request.task, group))[0]

    async def score_item(item: Any) -> dict[str, Any]:
        await item_pacer.wait()
        try:
            return bodies.verdict_json(await score(bodies.RewardRequest.model_validate(item)))
        except ValidationError as error:
            return {"status": "invalid", "reason": describe(error.errors())}
        except InputError as error:
            return {"status": "invalid", "reason": str(error)}

    @router.post("/reward", response_model=bodies.Verdict, responses=bodies.ERRORS)
    async def reward(request: bodies.RewardRequest) -> JSONResponse:
        """Score one response."""
        verdict = await score(request)
        if verdict.status == pb.VERDICT_STATUS_FAILED:
            return bodies.failure_reply(verdict)
        return JSONResponse(bodies.verdict_json(verdict))

    @router.post("/reward/batch", response_model=bodies.Verdicts, responses=bodies.ERRORS)
    async def reward_batch(request: BatchRequest) -> JSONResponse:
        """Score unrelated responses. The reply is a 200 with a status for each."""
        return JSONResponse({"results": await asyncio.gather(*map(score_item, request.items))})

    @router.post("/reward/group", response_model=bodies.Verdicts, responses=bodies.ERRORS)
    async def reward_group(request: bodies.GroupRequest) -> JSONResponse:
        """Score several answers to one prompt. The reply is a 200 with a status for each."""
        group = ResponseGroup(request.row(), request.group_responses(), request.fresh)
        verdicts = await judge.score_group(request.task, group)
        if verdicts[0].reason == QUEUE_FULL:
            return bodies.failure_reply(verdicts[0])
        return JSONResponse({"results": [bodies.verdict_json(verdict) for verdict in verdicts]})

    @router.get("/tasks")
    async def tasks() -> Tasks:
        """The tasks that this judge serves."""
        served = (task.info for task in judge.tasks.values())
        return Tasks(tasks=[TaskInfo.model_validate(info, from_attributes=True) for info in served])

    return router
