"""The gRPC front: a group waits its turn, takes the newest policy, and streams out of the engine."""

import math
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import grpc

from judgeloop_common.errors import InputError
from judgeloop_common.images import MAX_CONTEXT_IMAGES, MAX_IMAGE_BYTES, image_format
from judgeloop_common.logs import trace
from judgeloop_common.recipe import RolloutRecipe
from judgeloop_common.service.rpc import errors_as_status
from judgeloop_common.v1 import rollout_pb2 as pb
from judgeloop_common.v1.rollout_pb2_grpc import RolloutServiceServicer
from judgeloop_rollout.activity import EngineActivity
from judgeloop_rollout.engine_queue import MAX_GROUP_SIZE
from judgeloop_rollout.engines import GroupRequest
from judgeloop_rollout.policies import Policies

_MAX_STOP_TEXTS = 16


class RolloutFront(RolloutServiceServicer):
    """Implements `RolloutService`, through which a trainer samples and publishes policy versions."""

    def __init__(self, recipe: RolloutRecipe, activity: EngineActivity, policies: Policies) -> None:
        self._recipe = recipe
        self._activity = activity
        self._policies = policies

    async def GetEngine(self, request: pb.GetEngineRequest, context: Any) -> pb.GetEngineResponse:
        async with errors_as_status(context):
            return pb.GetEngineResponse(
                engine=self._recipe.rollout.engine,
                model=self._recipe.model.name,
                context_length=self._policies.engine.context_length,
                policy=self._policies.newest.policy,
            )

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> AsyncIterator[pb.GenerateResponse]:
        """Stream each sample of a group as it ends, stamped with the policy version that it began on."""
        policies, metrics = self._policies, self._activity.metrics
        async with errors_as_status(context):
            group = _validated_group(request, policies.engine.context_length)
            async with self._activity.queue.admit(len(group.seeds)) as release_one:
                await policies.until_settled()
                if request.HasField("min_policy") and not policies.has(request.min_policy):
                    missing = f"Version {request.min_policy.version} of this run's policy is not loaded."
                    await context.abort(grpc.StatusCode.FAILED_PRECONDITION, missing)
                metrics.tokens.labels("prompt").inc(len(group.prompt_ids))
                used = policies.newest
                output = policies.relay(used, policies.engine.generate(group, used.adapter))
                async with aclosing(output) as samples:
                    async for sample in samples:
                        release_one()
                        self._activity.count_sample(len(sample.token_ids))
                        if sample.index < len(request.sample_ids):
                            trace(request.sample_ids[sample.index], "generated", version=used.policy.version)
                        yield pb.GenerateResponse(
                            index=sample.index,
                            token_ids=sample.token_ids,
                            logprobs=sample.logprobs,
                            truncated=len(sample.token_ids) >= group.max_new_tokens
                            and sample.token_ids[-1] not in group.stop_token_ids,
                            policy=used.policy,
                        )

    async def LoadPolicy(
        self, parts: AsyncIterator[pb.LoadPolicyRequest], context: Any
    ) -> pb.LoadPolicyResponse:
        """Take a new policy version, which comes as a header and then the chunks of its weights, if any."""
        async with errors_as_status(context):
            stream = aiter(parts)
            first = await anext(stream, None)
            if first is None or not first.HasField("header"):
                raise InputError("The first message must be the policy's header.")
            with self._activity.loading():
                await self._policies.receive(first.header, (part.chunk async for part in stream))
        return pb.LoadPolicyResponse()


def _validated_group(request: pb.GenerateRequest, context_length: int) -> GroupRequest:
    """Check a request, and cut its `max_new_tokens` to the room that the context has left."""
    room = context_length - len(request.prompt_ids)
    top_p = request.top_p if request.HasField("top_p") else 1.0
    if not request.prompt_ids or room < 1:
        raise InputError(f"The prompt has {len(request.prompt_ids)} tokens; give 1 to {context_length - 1}.")
    if not 0 < len(request.seeds) <= MAX_GROUP_SIZE or max(request.seeds) >= 2**63:
        raise InputError(f"Give 1 to {MAX_GROUP_SIZE} seeds, each below 2^63.")
    if not (request.max_new_tokens and 0 < top_p <= 1):
        raise InputError("max_new_tokens must be at least 1, and top_p above 0 and at most 1.")
    is_greedy = request.temperature == 0
    if not (is_greedy or 0.01 <= request.temperature < math.inf):  # vLLM would silently raise a lower one
        raise InputError("temperature must be 0, or at least 0.01.")
    if len(request.stop) > _MAX_STOP_TEXTS or not all(request.stop):
        raise InputError(f"Give at most {_MAX_STOP_TEXTS} stop texts, and no empty one.")
    if len(request.images) > MAX_CONTEXT_IMAGES:
        raise InputError(f"A prompt may have {MAX_CONTEXT_IMAGES} images, not {len(request.images)}.")
    images = list(request.images)
    for number, image in enumerate(images, 1):
        if len(image) > MAX_IMAGE_BYTES or not image_format(image):
            raise InputError(
                f"Image {number} must be a PNG, JPEG, WebP or GIF file of up to {MAX_IMAGE_BYTES >> 20} MiB."
            )
    return GroupRequest(
        prompt_ids=list(request.prompt_ids),
        seeds=list(request.seeds),
        max_new_tokens=min(request.max_new_tokens, room),
        temperature=request.temperature,
        top_p=top_p,
        stop_token_ids=frozenset(request.stop_token_ids),
        images=images,
        stop=list(request.stop),
    )
