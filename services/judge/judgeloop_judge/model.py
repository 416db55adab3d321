"""Gives a grader its model: no prompt is sent twice, and every token is accounted for."""

import asyncio
import dataclasses
import hashlib
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

from judgeloop_common import clock
from judgeloop_common.recipe.backends import BackendConfig
from judgeloop_common.redaction import mask_known
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge.backends.base import Backend, CallContext, Classifier, Estimator, JudgePrompt, Writer
from judgeloop_judge.backends.faults import TEXT_ONLY
from judgeloop_judge.cache import VerdictCache
from judgeloop_judge.cost_tracker import CostTracker
from judgeloop_judge.grading import Failed, GraderInput, Rejected, add_usage
from judgeloop_judge.metrics import Metrics
from judgeloop_judge.rejections import RecentBlocks, blame
from judgeloop_judge.schemas import as_sent, conforms
from judgeloop_judge.steering import Steering

Send = Callable[[CallContext], Awaitable[Any]]

EMBEDDED_TAKES_NO_IMAGES = f"An embedded judge takes no images. {TEXT_ONLY}"


def _digest(value: Any) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_as_key).encode()).digest()


def _as_key(value: Any) -> str:
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else str(value)


def captioned(images: Sequence[bytes], owner: str) -> dict[str, bytes]:
    """Return the images by the captions under which the model is shown them."""
    return {f"[image {number}] of {owner}": image for number, image in enumerate(images, 1)}


@dataclass(frozen=True)
class ResolvedCallSettings:
    """The settings for one grader's calls: its own, or else those of the graders around it or of `judge`."""

    task: str
    backend: BackendConfig
    timeout_seconds: float
    deadline_seconds: float
    max_retries: int
    max_output_tokens: int
    show_images: bool
    show_prompt: bool = True
    expected_rating: bool = False


@dataclass
class _SharedCall:
    """A call in flight, which every response with the same prompt waits for."""

    task: asyncio.Task[Any]
    unclaimed: pb.Usage = field(default_factory=pb.Usage)
    """The first waiter to leave takes this usage, so that it is counted once."""
    waiters: int = 0


class JudgeModel:
    """The model that one grader asks. It adds the cache, the deadline and the accounting to a backend.

    If `writes` is true, ask with `write`, and otherwise with `estimate`, or a reward model with
    `classify`. They all raise `Rejected` or `Failed`. A grader puts `identity` into its fingerprint.
    """

    def __init__(
        self,
        backend: Backend,
        settings: ResolvedCallSettings,
        cache: VerdictCache,
        costs: CostTracker,
        metrics: Metrics,
        steering: Steering,
    ) -> None:
        self.steering = steering
        self.gives_probabilities = settings.expected_rating
        self.identity = dict(backend.identity)
        if not settings.show_images:
            self.identity["images"] = False
        self.shows_images = settings.show_images
        self._address = backend.address
        self.writes = isinstance(backend, Writer)
        self._backend = backend
        self._settings = settings
        self._cache = cache
        self._costs = costs
        self._metrics = metrics
        self._shared_calls: dict[object, _SharedCall] = {}
        self._blocks = RecentBlocks()
        self._request_defaults: dict[str, Any] = {}
        self._slots: AbstractAsyncContextManager[None] = nullcontext()

    def set_request_defaults(self, fields: Mapping[str, Any]) -> None:
        """Send these fields too, unless the backend sets them. They become part of the cache key."""
        if self.writes:
            self._request_defaults = {key: value for key, value in fields.items() if key not in self.identity}

    def limit_concurrency(self, calls: int) -> None:
        """Keep at most this many of the grader's calls in flight."""
        self._slots = asyncio.Semaphore(calls)

    async def write(
        self,
        prompt: JudgePrompt,
        inputs: GraderInput,
        without_response: JudgePrompt | None = None,
        *,
        images: Mapping[str, bytes] | None = None,
        **variables: str,
    ) -> Any:
        """Return the model's output: parsed JSON that conforms to the prompt's schema.

        `without_response` is sent if the prompt is rejected, to learn whether the response is to blame. By
        default it is the prompt without its `judged` text. The images of `inputs` are added here, unless
        `images` brings those of several responses. So are the user's instructions and examples. The user's
        template, if there is one, gets `variables`, with the `judged` text as the default `response`.
        """

        def ask(prompt: JudgePrompt) -> Awaitable[Any]:
            send = partial(cast(Writer, self._backend).write, prompt)
            parts = {part.name: getattr(prompt, part.name) for part in dataclasses.fields(prompt)}
            if self.gives_probabilities:  # no release has cached those without a checksum
                return self._ask(parts | {"logprobs": True}, inputs, send, lambda _: True)
            return self._ask(parts, inputs, send, partial(conforms, schema=prompt.schema))

        without_response = without_response or replace(prompt, judged="")
        prompt, without_response = self.steering.prompts(prompt, without_response, inputs.row, variables)
        shared, judged = self._images(inputs)
        whole = replace(prompt, shared_images=shared, judged_images=judged if images is None else images)
        without_response = replace(without_response, shared_images=shared, judged_images={})
        return await blame(ask, whole, without_response, inputs.row)

    async def estimate(
        self, questions: Sequence[str], inputs: GraderInput, without_response: Sequence[str] = ()
    ) -> list[float]:
        """Return the probability of "yes" for each question, from a model that does not write.

        The grader passes each of its questions through `steering.question`.
        """
        if any(self._images(inputs)):
            raise Failed(pb.FAILURE_PERMANENT, EMBEDDED_TAKES_NO_IMAGES)

        def ask(questions: Sequence[str]) -> Awaitable[Any]:
            def answers_each(found: Any) -> bool:
                return isinstance(found, list) and len(found) == len(questions)

            send = partial(cast(Estimator, self._backend).estimate, questions)
            return self._ask(questions, inputs, send, answers_each)

        if without_response:
            return list(await blame(ask, questions, without_response, inputs.row))
        return list(await ask(questions))

    async def classify(self, prompt: str, response: str, inputs: GraderInput) -> dict[str, list[float]]:
        """Return the logit and the probability of each label of a sequence classifier."""
        if any(self._images(inputs)):
            raise Failed(pb.FAILURE_PERMANENT, EMBEDDED_TAKES_NO_IMAGES)

        def ask(response: str) -> Awaitable[Any]:
            send = partial(cast(Classifier, self._backend).classify, prompt, response)
            return self._ask([prompt, response], inputs, send, lambda found: isinstance(found, dict))

        return dict(await blame(ask, response, "", inputs.row))

    def _images(self, inputs: GraderInput) -> tuple[Mapping[str, bytes], Mapping[str, bytes]]:
        """Return the images of the row's prompt and of the response, as far as this grader shows them."""
        if not self.shows_images:
            return {}, {}
        of_prompt = inputs.row.images if self._settings.show_prompt else ()
        return captioned(of_prompt, "the prompt"), captioned(inputs.response.images, "the response")

    def _cache_key(self, prompt: Any) -> bytes:
        """Hash all that decides an output. Caches on disk hold these keys, so their form must not change."""
        settings = self._request_defaults | self.identity
        if content := self._backend.content:
            settings["model"] = content
        return _digest([settings, self._address, prompt])

    async def _ask(
        self, prompt: Any, inputs: GraderInput, send: Send, is_valid: Callable[[Any], bool]
    ) -> Any:
        """Return the output for a prompt, joining an identical call if one is in flight.

        `is_valid` tells whether a cached output can be an answer to this prompt.
        """
        key, note_reply = None, _ignore
        if inputs.group.explain:
            inputs.explanation.calls.append(_model_call(self.identity.get("model") or "", prompt))
            note_reply = partial(_note, inputs.explanation.calls[-1])
        elif not inputs.group.fresh:
            key = self._cache_key([prompt, inputs.vote] if inputs.vote else prompt)
        call_key = key or object()  # a fresh call is shared with no other
        if shared_call := self._shared_calls.get(call_key):
            self._metrics.reused.labels(self._settings.task, "merged").inc()
        else:
            usage = pb.Usage()
            fetching = self._fetch(key, send, is_valid, usage, note_reply, inputs.group.needed_at)
            shared_call = _SharedCall(asyncio.create_task(fetching), usage)
            self._shared_calls[call_key] = shared_call
        shared_call.waiters += 1
        try:
            await asyncio.wait([shared_call.task])  # unlike awaiting the task, this never cancels it
            return shared_call.task.result()
        finally:
            add_usage(inputs.usage, shared_call.unclaimed)
            shared_call.unclaimed.Clear()
            shared_call.waiters -= 1
            if not shared_call.waiters:
                del self._shared_calls[call_key]
                shared_call.task.cancel()

    async def _fetch(
        self,
        key: bytes | None,
        send: Send,
        is_valid: Callable[[Any], bool],
        total: pb.Usage,
        note_reply: Callable[[str], None],
        needed_at: float | None,
    ) -> Any:
        """Return the cached output, or else call the backend and cache its output. Usage goes to `total`."""
        settings = self._settings
        if key and (cached := await self._cache.get(key, is_valid)) is not None:
            self._metrics.reused.labels(settings.task, "cache").inc()
            return cached
        if key and (block := self._blocks.get(key)):
            raise block

        call = CallContext(
            task=settings.task,
            timeout_seconds=settings.timeout_seconds,
            deadline=clock.now() + settings.deadline_seconds,
            max_retries=settings.max_retries,
            max_output_tokens=settings.max_output_tokens,
            costs=self._costs,
            usage=total,
            needed_at=needed_at,
            request_defaults=self._request_defaults,
            logprobs=self.gives_probabilities,
            note_reply=note_reply,
        )
        try:
            async with asyncio.timeout(settings.deadline_seconds), self._slots:
                output = await send(call)
        except TimeoutError:
            late = f"No verdict within judge.deadline_seconds ({settings.deadline_seconds:g} s)."
            raise Failed(pb.FAILURE_UNAVAILABLE, late) from None
        except Rejected as rejection:
            if key:
                self._blocks.add(key, rejection)
            raise
        if key:
            self._cache.put(key, output)
        return output


def _model_call(model: str, prompt: Any) -> pb.ModelCall:
    """Describe a call for an explanation. `prompt` is a `JudgePrompt`'s fields, or a list of texts."""
    if not isinstance(prompt, dict):
        return pb.ModelCall(model=model, user=filter(None, prompt))
    parts = [prompt["shared"], *prompt["shared_images"], prompt["judged"], *prompt["judged_images"]]
    user = "\n\n".join(filter(None, parts))
    system = JudgePrompt(prompt["instructions"], "", "", prompt["schema"]).system_message
    schema_json = json.dumps(as_sent(prompt["schema"]))
    return pb.ModelCall(model=model, system=system, user=[user], schema_json=schema_json)


def _note(call: pb.ModelCall, reply: str) -> None:
    call.replies.append(mask_known(reply).encode(errors="replace").decode())


def _ignore(reply: str) -> None:
    pass
