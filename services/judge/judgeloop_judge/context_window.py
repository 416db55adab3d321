"""Finds what a task puts into its models' context windows, and how much a server says that it takes."""

import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import aiohttp
from prometheus_client import CollectorRegistry

from judgeloop_common.recipe.backends import BackendConfig, EmbeddedBackend, Endpoint, OpenAIBackend
from judgeloop_common.recipe.judge import JudgeConfig
from judgeloop_common.recipe.tasks import TaskConfig, WeightedTask
from judgeloop_common.service.auth import is_loopback
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge.backends.base import Backend, CallContext, JudgePrompt
from judgeloop_judge.backends.credentials import find_credential
from judgeloop_judge.backends.urls import endpoints, find_route
from judgeloop_judge.grading import Failed, GraderInput, JudgeRow, Rejected, ResponseGroup
from judgeloop_judge.metrics import Metrics
from judgeloop_judge.schemas import count_fields
from judgeloop_judge.tasks import GraderFactory

_LIMIT_FIELDS = ("max_model_len", "context_length", "context_window", "max_context_length")
"""Servers give the limit under these names in their list of models. The first is vLLM's."""
_LISTING_SECONDS = 5


@dataclass(frozen=True)
class RenderedPrompt:
    """The prompt that one grader of a task sends its model about one row."""

    backend: BackendConfig
    text: str
    """The responses are left out of it."""
    max_output_tokens: int
    """This many tokens are reserved for the model's output."""
    grader: TaskConfig
    shared_bytes: int
    """This much of the text comes before the responses, so a provider can cache it for a group."""
    sent_bytes: int
    """This is the size with the request's responses."""
    verdict_fields: int
    """The model writes this many fields, or 0 if it writes nothing."""


async def rendered_prompts(
    config: JudgeConfig, task: TaskConfig, request: pb.ScoreRequest
) -> list[RenderedPrompt]:
    """Return the prompts that the task's graders write for this request. No model is loaded or asked."""
    row = JudgeRow(request.prompt, request.reference or None, json.loads(request.extra_json or "{}"))
    responses = sorted((response.text for response in request.responses), key=len, reverse=True)
    found = []
    for settings, leaf in _model_graders(config, task):
        factory = _RecordingFactory(settings)
        with suppress(Failed, Rejected):
            group = ResponseGroup(row, request.responses, fresh=True)
            await factory.grader(request.task, leaf).grade(GraderInput(group, 0))
        max_output_tokens = 0 if isinstance(settings.backend, EmbeddedBackend) else settings.max_output_tokens
        for shared, judged, fields in factory.asked:
            text = whole = "\n\n".join(filter(None, [shared, judged]))
            for response in responses:
                text = text.replace(response, "")
            shared_bytes, sent_bytes = (len(part.encode(errors="replace")) for part in (shared, whole))
            found.append(
                RenderedPrompt(
                    settings.backend, text, max_output_tokens, leaf, shared_bytes, sent_bytes, fields
                )
            )
    return found


def _model_graders(config: JudgeConfig, task: TaskConfig) -> Iterator[tuple[JudgeConfig, TaskConfig]]:
    """Yield each grader that asks a model, with the settings that apply to it."""
    own = {key: value for key in ("backend", "max_output_tokens") if (value := getattr(task, key, None))}
    config = config.model_copy(update=own)
    if isinstance(task, WeightedTask):
        for part in task.parts.values():
            yield from _model_graders(config, part)
    elif task.asks_model:
        yield config, task


class _Asked(NamedTuple):
    shared: str
    judged: str
    verdict_fields: int = 0


class _RecordingFactory(GraderFactory):
    """Builds graders whose prompts end up in `asked` and reach no model."""

    def __init__(self, config: JudgeConfig) -> None:
        super().__init__(config, Metrics(CollectorRegistry()))
        self.asked: list[_Asked] = []

    def _backend(self, config: BackendConfig, *, classifies: bool) -> Backend:
        if isinstance(config, EmbeddedBackend):
            return _Recorder(self.asked)
        return _WritingRecorder(self.asked)


class _Recorder:
    """A backend that notes its questions, and answers none."""

    identity: dict[str, Any] = {}
    address = None
    content = None

    def __init__(self, asked: list[_Asked]) -> None:
        self._asked = asked

    def running(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def estimate(self, questions: Sequence[str], call: CallContext) -> NoReturn:
        self._asked += [_Asked("", question) for question in questions]
        raise Failed(pb.FAILURE_PERMANENT, "The question was only noted.")

    async def classify(self, prompt: str, response: str, call: CallContext) -> NoReturn:
        await self.estimate([f"{prompt}\n\n{response}"], call)


class _WritingRecorder(_Recorder):
    async def write(self, prompt: JudgePrompt, call: CallContext) -> NoReturn:
        shared = f"{prompt.system_message}\n\n{prompt.shared}"
        self._asked.append(_Asked(shared, prompt.judged, count_fields(prompt.schema)))
        await self.estimate([], call)


async def listed_context(backend: OpenAIBackend) -> int | None:
    """Return the shortest context that the backend's servers give in their lists of models, if any does."""
    limits = [await _listed_by(backend, endpoint) for endpoint in endpoints(backend)]
    return min(filter(None, limits), default=None)


async def _listed_by(backend: OpenAIBackend, endpoint: Endpoint) -> int | None:
    route = find_route(endpoint, backend.api)
    if route.key_variable != "JUDGE_API_KEY":  # OpenAI and Azure list no limits
        return None
    base, separator, query = route.url.partition("?")
    url = base.removesuffix("/chat/completions").removesuffix("/responses") + f"/models{separator}{query}"
    async with AsyncExitStack() as stack:
        secret = await (await find_credential(backend, endpoint, route, stack)).secret()
        session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {secret}"} if secret else None,
            timeout=aiohttp.ClientTimeout(total=_LISTING_SECONDS),
            trust_env=not is_loopback(route.host),
        )
        # The route is optional, so whatever goes wrong means only that the limit is unknown.
        with suppress(aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
            async with session, session.get(url, allow_redirects=False) as reply:
                listing = await reply.json(content_type=None)
            models = listing if isinstance(listing, list) else listing["data"]
            card = {model["id"]: model for model in models}[route.model]
            return next((card[name] for name in _LIMIT_FIELDS if isinstance(card.get(name), int)), None)
    return None
