"""RolloutService: a group waits its turn, borrows the newest policy, and streams out of the engine."""

import math
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import grpc

from judgeloop_common.errors import InputError
from judgeloop_common.ledger import COMPUTE
from judgeloop_common.recipe import RolloutRecipe
from judgeloop_common.rpc import errors_as_status
from judgeloop_common.v1 import rollout_pb2 as pb
from judgeloop_common.v1.rollout_pb2_grpc import RolloutServiceServicer
from judgeloop_rollout.adapters import Adapters
from judgeloop_rollout.admission import Admission
from judgeloop_rollout.engines import Engine, GroupRequest
from judgeloop_rollout.metrics import RolloutMetrics

MAX_GROUP_SIZE = 4096


class RolloutFront(RolloutServiceServicer):
    """Registered before the engine has loaded. The server keeps calls away until `attach`."""

    def __init__(self, recipe: RolloutRecipe, metrics: RolloutMetrics) -> None:
        self._recipe = recipe
        self._metrics = metrics
        self._admission = Admission(recipe.rollout.batch_size, self._note_activity)
        self._swaps = 0
        metrics.queue.labels("waiting").set_function(lambda: self._admission.waiting)
        metrics.queue.labels("running").set_function(lambda: self._admission.running)

    def attach(self, engine: Engine, adapters: Adapters) -> None:
        self._engine = engine
        self._adapters = adapters
        self._metrics.version.set_function(lambda: adapters.newest.policy.version)
        self._metrics.adapters.set_function(lambda: adapters.loaded)
        self._note_activity()

    async def GetEngine(self, request: pb.GetEngineRequest, context: Any) -> pb.GetEngineResponse:
        return pb.GetEngineResponse(
            engine=self._recipe.rollout.engine,
            model=self._recipe.model.name,
            context_length=self._engine.context_length,
            policy=self._adapters.newest.policy,
        )

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> AsyncIterator[pb.GenerateResponse]:
        async with errors_as_status(context):
            group = _checked(request, self._engine.context_length)
            async with self._admission.admit(len(group.seeds)) as release_one:
                if request.HasField("min_policy") and not self._adapters.has(request.min_policy):
                    missing = f"Version {request.min_policy.version} of this run's policy is not loaded."
                    await context.abort(grpc.StatusCode.FAILED_PRECONDITION, missing)
                self._metrics.tokens.labels("prompt").inc(len(group.prompt_ids))
                with self._adapters.lend_newest() as lent:
                    async with aclosing(self._engine.generate(group, lent.adapter)) as samples:
                        async for sample in samples:
                            release_one()
                            self._metrics.samples.inc()
                            self._metrics.tokens.labels("generated").inc(len(sample.token_ids))
                            yield pb.GenerateResponse(
                                index=sample.index,
                                token_ids=sample.token_ids,
                                logprobs=sample.logprobs,
                                truncated=sample.token_ids[-1] not in group.stop_token_ids,
                                policy=lent.policy,
                            )

    async def LoadPolicy(
        self, parts: AsyncIterator[pb.LoadPolicyRequest], context: Any
    ) -> pb.LoadPolicyResponse:
        self._swaps += 1
        self._note_activity()
        try:
            async with errors_as_status(context):
                stream = aiter(parts)
                first = await anext(stream, None)
                if first is None or not first.HasField("header"):
                    raise InputError("The first message must be the adapter's header.")
                with self._metrics.swap_seconds.time():
                    await self._adapters.receive(first.header, (part.chunk async for part in stream))
        finally:
            self._swaps -= 1
            self._note_activity()
        return pb.LoadPolicyResponse()

    def _note_activity(self) -> None:
        idle_cause = "publishing" if self._swaps else "trainer"
        self._metrics.ledger.switch(COMPUTE if self._admission.running else idle_cause)


def _checked(request: pb.GenerateRequest, context_length: int) -> GroupRequest:
    room = context_length - len(request.prompt_ids)
    top_p = request.top_p if request.HasField("top_p") else 1.0
    if not request.prompt_ids or room < 1:
        raise InputError(f"The prompt has {len(request.prompt_ids)} tokens; give 1 to {context_length - 1}.")
    if not 0 < len(request.seeds) <= MAX_GROUP_SIZE or max(request.seeds) >= 2**63:
        raise InputError(f"Give 1 to {MAX_GROUP_SIZE} seeds, each below 2^63.")
    if not (request.max_new_tokens and 0 < top_p <= 1):
        raise InputError("max_new_tokens must be at least 1, and top_p above 0 and at most 1.")
    if not (
        request.temperature == 0 or 0.01 <= request.temperature < math.inf
    ):  # vLLM would raise it silently
        raise InputError("temperature must be 0, or at least 0.01.")
    return GroupRequest(
        prompt_ids=list(request.prompt_ids),
        seeds=list(request.seeds),
        max_new_tokens=min(request.max_new_tokens, room),
        temperature=request.temperature,
        top_p=top_p,
        stop_token_ids=frozenset(request.stop_token_ids),
    )
