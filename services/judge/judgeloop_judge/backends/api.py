"""Asks a model behind an OpenAI-compatible API, with retries, failover and hedges under one retry budget."""

import asyncio
import logging
import zlib
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import httpx2
import tenacity

from judgeloop_common import clock
from judgeloop_common.errors import InputError
from judgeloop_common.recipe.backends import Decoding, OpenAIBackend
from judgeloop_common.recipe.judge import JudgeConfig
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge.backends.base import CallContext, JudgePrompt
from judgeloop_judge.backends.credentials import Credential, find_credential
from judgeloop_judge.backends.dispatch import Dispatcher, EndpointSlot
from judgeloop_judge.backends.endpoint_client import EndpointClient
from judgeloop_judge.backends.faults import Fault, FaultKind
from judgeloop_judge.backends.hedging import HedgePolicy, race
from judgeloop_judge.backends.prompt_cache import PromptCache, Turn
from judgeloop_judge.backends.rate_limiter import RateLimiter, Ticket, wait_as_asked
from judgeloop_judge.backends.slack import SlackPolicy
from judgeloop_judge.backends.token_counts import prompt_tokens, usage_bound
from judgeloop_judge.backends.urls import NO_MODEL, Route, endpoints, find_route
from judgeloop_judge.grading import Failed, Rejected
from judgeloop_judge.metrics import Metrics

log = logging.getLogger(__name__)

_BACKOFF = tenacity.wait_exponential(multiplier=0.5, max=30) + tenacity.wait_random(0, 0.5)
_LONG_HINT_PAUSE_SECONDS = 60
_NO_QUOTA_WAIT_SECONDS = 15
"""With the default retries, this outlasts a quota by the minute that names no wait."""
_FLEX_SHARE_OF_PLACES = 7 / 8
_FAILURES = {
    FaultKind.THROTTLED: pb.FAILURE_UNAVAILABLE,
    FaultKind.OUTAGE: pb.FAILURE_UNAVAILABLE,
    FaultKind.CUT: pb.FAILURE_NO_VERDICT,
    FaultKind.LOST: pb.FAILURE_NO_VERDICT,
    FaultKind.MALFORMED: pb.FAILURE_NO_VERDICT,
    FaultKind.REFUSED: pb.FAILURE_NO_VERDICT,
    FaultKind.DENIED: pb.FAILURE_PERMANENT,
    FaultKind.MISCONFIGURED: pb.FAILURE_PERMANENT,
}
_FINAL = (FaultKind.MISCONFIGURED, FaultKind.REFUSED, FaultKind.CUT)
_OF_OUR_CHOOSING = (FaultKind.FLEX_UNAVAILABLE, FaultKind.FULL)
"""These come of trying for a lower price or a higher limit, so they cost a call none of its retries."""
_OF_THE_ANSWER = (FaultKind.MALFORMED, FaultKind.CUT)
"""These faults come with an answer that was paid for, so they say nothing against the flex tier."""


def decoding_identity(config: Decoding) -> dict[str, Any]:
    """Return the decoding settings that can change an output and are not at their defaults."""
    return config.model_dump(include=set(Decoding.model_fields) - {"prices"}, exclude_defaults=True)


@dataclass
class _PendingRequest:
    """One prompt that awaits its output, with the state that its retries and hedges share."""

    prompt: JudgePrompt
    call: CallContext
    preferred: int
    """The next attempt prefers the endpoint with this index, modulo their number."""
    bound: pb.Usage
    """One attempt can use at most this much."""
    needed_at: float
    turn: Turn
    attempts: int = 0
    was_sent: bool = False
    has_left_flex: bool = False

    @property
    def tokens(self) -> int:
        return prompt_tokens(self.prompt) + self.call.max_output_tokens

    @property
    def may_retry(self) -> bool:
        return self.attempts <= self.call.max_retries


class ApiBackend:
    """A model at one or more API endpoints. Each has an `EndpointClient` and a `RateLimiter`.

    An attempt waits in the `Dispatcher` for an endpoint, reserves its cost, and is sent. How it ends updates
    that endpoint's limiter, and decides whether to retry.
    """

    content = None

    def __init__(
        self,
        config: OpenAIBackend,
        limits: JudgeConfig,
        metrics: Metrics,
        key: str | None = None,
        own_server: httpx2.AsyncClient | None = None,
    ) -> None:
        """`key` and `own_server` are given only for a server that the judge has started itself.

        Its calls are not hedged, since a copy would queue for the same GPUs, and never wait to save money.
        """
        self._config = config
        self._limits = limits
        self._metrics = metrics
        self._key = key
        self._own_server = own_server
        self._clients: list[EndpointClient] = []
        self._denied: set[RateLimiter] = set()
        self._hedging = HedgePolicy()
        self._slack = SlackPolicy(self._hedging.latencies, uses_flex=config.service_tier == "flex")
        self._prompt_cache = PromptCache()

    @property
    def identity(self) -> dict[str, Any]:
        model = self._config.model
        with suppress(InputError):  # `running` reports it
            model = find_route(self._config, self._config.api).model
        return {"model": model} | decoding_identity(self._config)

    @property
    def address(self) -> str | None:
        """Replicas are declared to serve the same model, so they share the first endpoint's verdicts."""
        with suppress(InputError):
            route = find_route(self._config, self._config.api)
            return route.url.partition("?")[0]
        return None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            limiters = []
            for endpoint in endpoints(self._config):
                route = find_route(endpoint, self._config.api)
                if self._key:
                    credential = Credential.fixed(self._key)
                else:
                    credential = await find_credential(self._config, endpoint, route, stack)
                client = EndpointClient(self._config, route, credential, self._prompt_cache, self._own_server)
                self._clients.append(client)
                stack.push_async_callback(client.close)
                limiter = RateLimiter(
                    self._limits.max_concurrency, endpoint.requests_per_minute, endpoint.tokens_per_minute
                )
                limiters.append(limiter)
                self._export_metrics(limiter, route.name)
                log.info("The judge asks %s through the %s API", route.name, route.api)
            self._dispatcher = Dispatcher(limiters)
            self._name = self._clients[0].route.name
            self._metrics.queue_depth.labels(self._name).set_function(lambda: self._dispatcher.waiting)
            yield

    async def write(self, prompt: JudgePrompt, call: CallContext) -> Any:
        if not self._clients:
            raise Failed(pb.FAILURE_PERMANENT, NO_MODEL)
        # A group prefers one endpoint, whose prefix cache then serves all its samples.
        preferred = zlib.crc32(prompt.shared.encode())
        bound = usage_bound(self._config, prompt, call.max_output_tokens)
        needed_at = clock.now() if self._own_server else self._slack.needed_at(call)
        wait_until = clock.now() + self._slack.spare_seconds(call.task, needed_at)
        async with self._prompt_cache.turn(prompt, wait_until) as turn:
            return await self._with_retries(_PendingRequest(prompt, call, preferred, bound, needed_at, turn))

    async def _with_retries(self, request: _PendingRequest) -> Any:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(lambda error: self._worth_retrying(error, request)),
            wait=self._wait,
            reraise=True,
        )
        try:
            return await retrying(self._attempt, request)
        except Fault as fault:
            failure = _FAILURES[fault.kind]
            if fault.kind is FaultKind.LOST and self._all_circuits_open:
                failure = pb.FAILURE_UNAVAILABLE  # it is not this sample alone
            if fault.kind is FaultKind.DENIED and not self._all_denied:
                failure = pb.FAILURE_UNAVAILABLE  # another endpoint may yet recover
            tries = f" ({request.attempts} attempts)" if request.attempts > 1 else ""
            was_answered = fault.kind is FaultKind.MALFORMED
            raise Failed(failure, f"{fault}{tries}", was_answered=was_answered) from None

    @property
    def _all_circuits_open(self) -> bool:
        return all(limiter.circuit_open for limiter in self._dispatcher.limiters)

    @property
    def _all_denied(self) -> bool:
        return self._all_circuits_open and len(self._denied) == len(self._clients)

    def _worth_retrying(self, error: BaseException, request: _PendingRequest) -> bool:
        if not isinstance(error, Fault) or error.kind in _FINAL:
            return False
        if error.kind is FaultKind.DENIED and self._all_denied:
            return False
        if _wait_exceeds_deadline(error, request.call):
            return request.may_retry and not self._all_circuits_open
        return request.may_retry

    def _wait(self, state: tenacity.RetryCallState) -> float:
        """Return the seconds to wait before the next attempt."""
        fault = state.outcome and state.outcome.exception()
        assert isinstance(fault, Fault)
        if fault.kind in (FaultKind.MALFORMED, FaultKind.DENIED, FaultKind.FLEX_UNAVAILABLE):
            return 0
        if fault.retry_after:
            return wait_as_asked(fault.retry_after, state.attempt_number)
        return 0 if fault.kind is FaultKind.FULL else _BACKOFF(state)

    async def _attempt(self, request: _PendingRequest) -> Any:
        """Make one attempt, and race it against hedges if it turns out slow."""
        request.call.costs.require_below_cap()
        request.attempts += 1
        has_waited = request.was_sent or request.turn.has_waited
        slot = await self._dispatcher.acquire(request.tokens, request.preferred, has_waited=has_waited)
        try:
            # Only now, or a long queue would hold money that the calls ahead of it could use.
            reserved = await request.call.costs.reserve(request.bound)
        except BaseException:
            self._dispatcher.release(slot.endpoint)
            raise
        task, flex_seconds = request.call.task, 0.0
        # Calls that are needed at once must find a place that flex does not hold for minutes.
        places = _FLEX_SHARE_OF_PLACES * self._limits.max_concurrency * len(self._clients)
        has_room = request.call.needed_at is None or self._slack.on_flex < places
        if has_room and not request.has_left_flex:
            flex_seconds = self._slack.flex_seconds(task, request.needed_at, is_awaited=request.turn.is_first)
        first = self._launch(slot, reserved, request, flex_seconds)
        if flex_seconds or self._own_server or not self._limits.hedge:
            return await first
        return await race(first, delay=lambda: self._hedging.delay(task), hedge=lambda: self._hedge(request))

    def _hedge(self, request: _PendingRequest) -> asyncio.Task[Any] | None:
        """Send a copy of a slow attempt, if it is needed soon and there is room for one."""
        can_wait = self._slack.spare_seconds(request.call.task, request.needed_at) > 0
        if can_wait or not (request.may_retry and self._hedging.affordable):
            return None
        reserved = request.call.costs.reserve_spare(request.bound)
        if reserved is None:
            return None
        slot = self._dispatcher.acquire_spare(request.tokens, request.preferred)
        if slot is None:
            request.call.costs.release(reserved)
            return None
        request.attempts += 1
        self._hedging.spend()
        self._metrics.hedges.labels(self._name).inc()
        return self._launch(slot, reserved, request)

    def _launch(
        self, slot: EndpointSlot, reserved: float, request: _PendingRequest, flex_seconds: float = 0
    ) -> asyncio.Task[Any]:
        """Start sending in a task that gives back its slot and its reservation when it ends."""
        index, ticket = slot
        request.was_sent = True
        if not flex_seconds:
            request.preferred = index + 1  # a retry or a hedge goes elsewhere
        task = asyncio.create_task(self._send(index, ticket, request, flex_seconds))
        # Not `finally`, which never runs in a task that is cancelled before it starts.
        task.add_done_callback(lambda _: self._dispatcher.release(index))
        task.add_done_callback(lambda _: request.call.costs.release(reserved))
        if flex_seconds:
            self._slack.watch_flex_call(task)
        return task

    async def _send(self, index: int, ticket: Ticket, request: _PendingRequest, flex_seconds: float) -> Any:
        """Call one endpoint, and tell its limiter and the metrics how that ended."""
        client, limiter = self._clients[index], self._dispatcher.limiters[index]
        started, result = clock.now(), "abandoned"
        try:
            output = await client.attempt(request.prompt, request.call, flex_seconds)
        except Rejected:
            result = "rejected"
            limiter.answered()
            raise
        except Fault as fault:
            if flex_seconds and fault.kind not in _OF_THE_ANSWER:
                settled = self._leave_flex(request, fault, clock.now() - started)
            else:
                settled = _reclassified(fault, limiter, client.route, clock.now())
                settled = self._update_limiter(limiter, ticket, settled, request.call, clock.now())
            if settled.kind in _OF_OUR_CHOOSING:
                request.attempts -= 1
            result = settled.kind.value
            raise settled from None
        else:
            result = "ok"
            limiter.answered()
            record = self._slack.flex_answered if flex_seconds else self._hedging.record
            record(request.call.task, clock.now() - started)
            return output
        finally:
            if result == FaultKind.DENIED.value:
                self._denied.add(limiter)
            elif result != "abandoned":
                self._denied.discard(limiter)
            self._metrics.calls.labels(client.route.name, result).inc()

    def _leave_flex(self, request: _PendingRequest, fault: Fault, seconds: float) -> Fault:
        """Hand the call to the standard tier. If the fault is not that of flex, it shows again there."""
        self._slack.flex_failed(request.call.task, seconds, fault)
        request.has_left_flex = True
        request.call.note_reply(f"(The flex tier did not serve it: {fault})")
        return Fault(FaultKind.FLEX_UNAVAILABLE, str(fault))

    def _update_limiter(
        self, limiter: RateLimiter, ticket: Ticket, fault: Fault, call: CallContext, now: float
    ) -> Fault:
        """Slow down, pause or open the endpoint's circuit. Return the fault as the limiter understands it."""
        if _wait_exceeds_deadline(fault, call):  # Azure has been known to ask for a day
            limiter.pause(now + min(fault.retry_after or 0, _LONG_HINT_PAUSE_SECONDS))
            limiter.faulted(fatal=True)
        elif fault.kind is FaultKind.THROTTLED:
            if limiter.throttled(now, ticket, fault.retry_after):
                return Fault(FaultKind.FULL, str(fault), fault.retry_after)
        elif fault.kind in (FaultKind.OUTAGE, FaultKind.LOST, FaultKind.DENIED):
            limiter.pause(now + (fault.retry_after or 0))
            limiter.faulted(fatal=fault.kind is FaultKind.DENIED)
        else:
            limiter.answered()
        if self._all_circuits_open:
            self._dispatcher.fail_waiting(fault)
        return fault

    def _export_metrics(self, limiter: RateLimiter, name: str) -> None:
        self._metrics.in_flight.labels(name).set_function(lambda: limiter.in_flight)
        self._metrics.concurrency.labels(name).set_function(
            lambda: min(limiter.cap // 1, limiter.concurrency.limit)
        )
        self._metrics.rate.labels(name).set_function(lambda: limiter.adaptive_rate.rate)
        self._metrics.circuit_open.labels(name).set_function(lambda: limiter.circuit_open)


def _reclassified(fault: Fault, limiter: RateLimiter, route: Route, now: float) -> Fault:
    """Count a denial as an outage until it has lasted, and a lack of credit as a denial at once.

    A key in rotation or a deployment being updated is refused for a moment, which must not end a run.
    """
    if fault.kind is FaultKind.NO_QUOTA:
        if route.is_openai or limiter.lacks_quota(now):
            return Fault(FaultKind.DENIED, f"{fault} Its account has no credit left.")
        return Fault(FaultKind.THROTTLED, str(fault), fault.retry_after or _NO_QUOTA_WAIT_SECONDS)
    if fault.kind is FaultKind.NO_CREDIT:
        return Fault(FaultKind.DENIED, str(fault))
    if fault.kind is FaultKind.DENIED and not limiter.denied(now):
        return Fault(FaultKind.OUTAGE, str(fault))
    return fault


def _wait_exceeds_deadline(fault: Fault, call: CallContext) -> bool:
    """Return whether the provider asks for a longer wait than the call has left."""
    if not fault.retry_after:
        return False
    return clock.now() + fault.retry_after > call.deadline
