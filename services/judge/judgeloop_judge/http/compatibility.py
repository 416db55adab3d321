"""Serves routes in other projects' formats: ABForge's reward servers, and OpenRLHF's remote reward model."""

import asyncio
import json
import logging
from functools import cache
from typing import Annotated, Any, Self

from fastapi import APIRouter
from fastapi.responses import JSONResponse
from pydantic import ConfigDict, Field, model_validator

from judgeloop_common.errors import InputError
from judgeloop_common.service.pacing import Pacer
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge.graders.prompting import as_text
from judgeloop_judge.grading import JudgeRow, ResponseGroup
from judgeloop_judge.http.bodies import ERRORS, Body, ResponseText, failure_reply, reference_text
from judgeloop_judge.http.openrlhf_query import IMAGE_TOKEN, response_in
from judgeloop_judge.http.route_class import RewardRoute
from judgeloop_judge.judge import Judge, status_name
from judgeloop_judge.text import without_end_tokens
from judgeloop_judge.untrusted import MAX_ITEMS, parse_object

log = logging.getLogger(__name__)

_COUNTS = ("n_pairs", "n_gt", "token_count")
_PARTS = {
    "abforge_task1": (
        *("candidate_score", "format_factor", "length_penalty", "count_penalty"),
        *("rq_verbosity_penalty", "doubling_penalty", "n_pairs", "n_gt"),
    ),
    "abforge_task2": ("rubric_score", "format_penalty", "length_penalty", "token_count"),
}


class AbforgeRequest(Body):
    response_str: ResponseText | Annotated[list[ResponseText], Field(min_length=1)]
    """The response to score. If it is a list, its first item counts."""
    extra_info: dict[str, Any] | str | None = None
    """The row's fields, as an object or as a string that holds one."""
    data_source: str | None = None
    """On /get_reward, this names the task."""
    prompt_str: Any = None
    ground_truth: Any = None

    def group(self) -> ResponseGroup:
        extra = self.extra_info or {}
        row = JudgeRow(
            as_text(self.prompt_str or ""),
            reference_text(self.ground_truth),
            parse_object(extra, "`extra_info`") if isinstance(extra, str) else extra,
        )
        text = self.response_str if isinstance(self.response_str, str) else self.response_str[0]
        return ResponseGroup(row, [pb.Response(text=text)])


class AbforgeReply(Body):
    """The score's named parts are further fields."""

    model_config = ConfigDict(extra="allow")

    status: str
    score: float
    eval_items: Any
    """The judge's score and reason for each item."""


class OpenRlhfRequest(Body):
    query: list[str] = Field(min_length=1, max_length=MAX_ITEMS)
    """Each is a prompt and its response, with special tokens."""
    prompts: list[str]
    labels: list[Any] | None = None
    """Each is a reference answer, or an object of the row's fields."""

    @model_validator(mode="after")
    def _aligned(self) -> Self:
        count = len(self.query)
        if len(self.prompts) != count or (self.labels and len(self.labels) != count):
            raise ValueError("`query`, `prompts` and `labels` must have the same length")
        return self

    def group(self, index: int) -> ResponseGroup:
        prompt, label = self.prompts[index], self.labels[index] if self.labels else None
        if (response := response_in(self.query[index], prompt)) is None:
            raise InputError(f"`query.{index}` lacks the end of its prompt, so its response is unknown.")
        if len(IMAGE_TOKEN.findall(self.query[index])) > len(IMAGE_TOKEN.findall(prompt + response)):
            _warn_once_of_unseen_images()
        text = without_end_tokens(response)
        reference = None if isinstance(label, dict) else reference_text(label)
        return ResponseGroup(
            JudgeRow(prompt, reference, label if isinstance(label, dict) else {}), [pb.Response(text=text)]
        )


@cache
def _warn_once_of_unseen_images() -> None:
    log.warning("OpenRLHF sends no images, so responses to prompts with images are judged without them.")


class OpenRlhfReply(Body):
    """The rewards are numbers for one sample, which is how OpenRLHF reads them, and lists for several."""

    rewards: float | list[float]
    scores: float | list[float]
    extra_logs: dict[str, list[float]]


def compatibility_routes(judge: Judge) -> APIRouter:
    router = APIRouter(route_class=RewardRoute, responses=ERRORS)
    item_pacer = Pacer()

    async def abforge(name: str | None, request: AbforgeRequest) -> JSONResponse:
        [verdict] = await judge.score_group(name, request.group())
        if verdict.status == pb.VERDICT_STATUS_FAILED:
            return failure_reply(verdict)
        # verl needs the same keys from every sample, so a rejected one has its parts too.
        parts = dict.fromkeys(_PARTS.get(judge.task(name).config.grader, ()), 0.0) | dict(verdict.components)
        return JSONResponse(
            {name: int(value) if name in _COUNTS else value for name, value in parts.items()}
            | {"status": status_name(verdict), "score": verdict.score, "reason": verdict.reason}
            | {"eval_items": json.loads(verdict.rationale_json or "[]")}
        )

    @router.post("/get_reward_task1", tags=["ABForge"], response_model=AbforgeReply)
    async def get_reward_task1(request: AbforgeRequest) -> JSONResponse:
        """Score with the task abforge_task1."""
        return await abforge("abforge_task1", request)

    @router.post("/get_reward_task2", tags=["ABForge"], response_model=AbforgeReply)
    async def get_reward_task2(request: AbforgeRequest) -> JSONResponse:
        """Score with the task abforge_task2."""
        return await abforge("abforge_task2", request)

    @router.post("/get_reward", tags=["ABForge"], response_model=AbforgeReply)
    async def get_reward(request: AbforgeRequest) -> JSONResponse:
        """Score with the task whose name `data_source` begins with."""
        return await abforge(request.data_source, request)

    @router.post("/openrlhf/reward", tags=["OpenRLHF"], response_model=OpenRlhfReply)
    async def openrlhf_reward(request: OpenRlhfRequest, task: str | None = None) -> JSONResponse:
        """The format has no way to leave a sample unscored, so if one fails the request is a 503."""
        groups = []
        for index, query in enumerate(request.query):
            await item_pacer.wait(len(query))
            groups.append(request.group(index))
            # A wrong row is refused before any money is spent on the others.
            judge.task(task).grader.score_range(groups[-1].row)
        scored_groups = await asyncio.gather(*(judge.score_group(task, group) for group in groups))
        verdicts = [verdict for [verdict] in scored_groups]
        if failed := [verdict for verdict in verdicts if verdict.status == pb.VERDICT_STATUS_FAILED]:
            return failure_reply(failed[0])
        scores = [verdict.score for verdict in verdicts] if len(verdicts) > 1 else verdicts[0].score
        return JSONResponse({"rewards": scores, "scores": scores, "extra_logs": {}})

    return router
