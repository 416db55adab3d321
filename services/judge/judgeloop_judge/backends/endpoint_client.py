"""Makes one attempt at one endpoint, in the dialect that it takes, and charges for it however it ends."""

import asyncio
import json
import logging
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import aiohttp
import httpx2
import openai

from judgeloop_common.errors import InputError, summarize
from judgeloop_common.recipe.backends import OpenAIBackend
from judgeloop_common.redaction import mask_known
from judgeloop_common.service.auth import is_loopback
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge.backends.base import CallContext, JudgePrompt
from judgeloop_judge.backends.credentials import Credential, without_secret
from judgeloop_judge.backends.dialect import Dialect
from judgeloop_judge.backends.faults import Fault, FaultKind, classify
from judgeloop_judge.backends.prompt_cache import PromptCache
from judgeloop_judge.backends.replies import read_output
from judgeloop_judge.backends.token_counts import (
    prompt_tokens,
    read_usage,
    require_whole_prompt,
    shared_tokens,
)
from judgeloop_judge.backends.urls import Route
from judgeloop_judge.backends.wire import request_body
from judgeloop_judge.grading import Rejected

log = logging.getLogger(__name__)

_ONLY_TO_CONNECT = httpx2.Timeout(None, connect=10)
"""An attempt has a limit of its own on the whole."""
_MAX_MESSAGE = 600
_KEY_HEADER = re.compile(r'AzureApiManagementKey .*name="([\w-]+)"')
"""When API Management misses its key, it names the header in which it wants it."""


class _BrokenOff(Fault):
    """The connection broke in the middle of an answer, which the provider bills all the same."""


class EndpointClient:
    """The HTTP client of one endpoint. It never retries a fault: `ApiBackend` does."""

    def __init__(
        self,
        config: OpenAIBackend,
        route: Route,
        credential: Credential,
        prompt_cache: PromptCache,
        own_server: httpx2.AsyncClient | None = None,
    ) -> None:
        """`own_server` reaches a server that the judge has started itself."""
        self.route = route
        self._config = config
        self._credential = credential
        self._prompt_cache = prompt_cache
        self._is_own_server = own_server is not None
        self._dialect = Dialect(key_header=credential.header)
        self._last_output_tokens = 0
        self._tokens_per_estimated = 1.0
        self._timeouts: dict[asyncio.Timeout, float] = {}
        self._http = own_server or _http_client(route)
        self._headers = _fixed_headers(route, self._http)

    async def close(self) -> None:
        await self._http.aclose()

    async def attempt(self, prompt: JudgePrompt, call: CallContext, flex_seconds: float = 0) -> Any:
        """Return an output that conforms to the schema, or raise `Fault` or `Rejected`. Either way, charge.

        With `flex_seconds`, it asks the flex tier and waits that long.
        """
        # Until it says otherwise, the provider has read the call, and bills for an answer like the last.
        is_warm = self._prompt_cache.is_warm(prompt)
        usage, tier = self._likely_usage(prompt, is_warm), "flex" if flex_seconds else None
        secret, reply, seconds = "", None, flex_seconds or call.timeout_seconds
        try:
            async with self._timeout(seconds):
                try:
                    secret = await self._credential.secret()
                    reply = await self._post(prompt, call, secret, on_flex=bool(flex_seconds))
                except _BrokenOff:
                    raise
                except (Fault, Rejected):
                    usage = pb.Usage(calls=1)
                    raise
            tier = reply.get("service_tier")
            usage.output_tokens = len(str(reply)) // 4  # for a server that reports none
            reported = read_usage(reply)
            usage = reported or usage
            usage.flex_calls = int(tier == "flex")
            self._last_output_tokens = usage.output_tokens
            if reported:
                require_whole_prompt(prompt, reply, reported.input_tokens)
                self._prompt_cache.answered(prompt, reported, was_warm=is_warm)
                self._learn(prompt, call, reported)
            return read_output(self.route, reply, prompt.schema, call)
        except TimeoutError:
            raise Fault(FaultKind.LOST, f"{self.route.name} did not answer within {seconds:g} s.") from None
        except Fault as fault:
            raise Fault(fault.kind, self._quote(str(fault), secret), fault.retry_after) from None
        except Rejected as rejection:
            raise Rejected(str(rejection), self._quote(rejection.said, secret)) from None
        finally:
            call.charge(usage, tier, given_up=reply is None)

    @asynccontextmanager
    async def _timeout(self, seconds: float) -> AsyncIterator[None]:
        """Limit an attempt. On our own server the time starts again whenever another call is answered.

        That server queues what it has no room for, and a call that is cancelled there only goes to the back.
        """
        async with asyncio.timeout(seconds) as timeout:
            self._timeouts[timeout] = seconds
            try:
                yield
            finally:
                del self._timeouts[timeout]
        if self._is_own_server:
            now = asyncio.get_running_loop().time()
            for other, its_seconds in self._timeouts.items():
                if not other.expired():
                    other.reschedule(now + its_seconds)

    def _likely_usage(self, prompt: JudgePrompt, is_warm: bool) -> pb.Usage:
        cached = shared_tokens(prompt) if is_warm and self._prompt_cache.has_hit else 0
        return pb.Usage(
            calls=1,
            input_tokens=round(prompt_tokens(prompt) * self._tokens_per_estimated),
            cached_tokens=round(cached * self._tokens_per_estimated),
            output_tokens=self._last_output_tokens,
        )

    def _learn(self, prompt: JudgePrompt, call: CallContext, usage: pb.Usage) -> None:
        """Note what a reply's usage shows about the server."""
        if usage.input_tokens and not (prompt.shared_images or prompt.judged_images):
            self._tokens_per_estimated = usage.input_tokens / max(prompt_tokens(prompt), 1)
        if usage.cache_write_tokens:
            self._dialect = replace(self._dialect, bills_cache_writes=True)
        if usage.output_tokens - usage.reasoning_tokens > call.max_output_tokens:
            self._dialect = replace(self._dialect, overran_limit=True)

    def _quote(self, said: str, secret: str) -> str:
        """Return what the provider said as one line without secrets, after the endpoint's name."""
        line = " ".join(mask_known(without_secret(said, secret))[:_MAX_MESSAGE].split())
        return f"{self.route.name} {line}"

    async def _post(self, prompt: JudgePrompt, call: CallContext, secret: str, *, on_flex: bool) -> Any:
        """Post the prompt, and again without each thing that the server refuses. Return the reply's JSON."""

        def body_in(dialect: Dialect) -> dict[str, Any]:
            return request_body(self._config, self.route, dialect, prompt, call, on_flex=on_flex)

        dialect = self._dialect
        while True:
            body = body_in(dialect)
            reply = await self._send(body, dialect.key_header, secret)
            content = _content(reply)
            # An error can come as a 200. It was paid for only if it has a usage.
            is_answer = isinstance(content, dict) and (content.get("usage") or not content.get("error"))
            if reply.is_success and is_answer:
                self._remember(dialect)  # only now, since an error may merely have quoted the prompt
                return content
            if header := self._wanted_key_header(reply, dialect):
                dialect = replace(dialect, key_header=header)
                continue
            problem = classify(reply.status_code, content, reply.headers)
            simpler = dialect.simpler(str(problem), prompt.schema) if _is_refusal(problem) else []
            if (changed := next((each for each in simpler if body_in(each) != body), None)) is None:
                raise problem
            dialect = changed

    def _remember(self, dialect: Dialect) -> None:
        if newly_refused := dialect.refused - self._dialect.refused:
            log.info("%s does not take %s, so calls go without.", self.route.name, ", ".join(newly_refused))
        self._dialect = self._dialect.joined(dialect)

    def _wanted_key_header(self, refusal: httpx2.Response, dialect: Dialect) -> str | None:
        wanted = _KEY_HEADER.match(refusal.headers.get("www-authenticate", ""))
        is_untried = self._config.auth == "key" and dialect.key_header == self._credential.header
        return wanted[1] if wanted and is_untried and wanted[1] != dialect.key_header else None

    async def _send(self, body: dict[str, Any], key_header: str, secret: str) -> httpx2.Response:
        """Post without the SDK's own methods, which would take a third of a call's processor time."""
        key = {key_header: f"Bearer {secret}" if key_header == "Authorization" else secret} if secret else {}
        content = json.dumps(body, ensure_ascii=False).encode(errors="replace")
        reply = None
        try:
            async with self._http.stream(
                "POST", self.route.url, content=content, headers=self._headers | key, timeout=_ONLY_TO_CONNECT
            ) as reply:
                await reply.aread()
                return reply
        except (httpx2.HTTPError, aiohttp.ClientError, OSError) as error:
            if reply is not None and reply.is_success:
                raise _BrokenOff(FaultKind.OUTAGE, f"broke off its reply: {summarize(error)}") from None
            raise Fault(FaultKind.OUTAGE, f"cannot be reached: {summarize(error)}") from None


def _fixed_headers(route: Route, http: httpx2.AsyncClient) -> dict[str, str]:
    """Return the headers of every call. Those made of OPENAI_ variables are for OpenAI alone."""
    if not route.is_openai:
        return {"Accept": "application/json", "Content-Type": "application/json", "User-Agent": "judgeloop"}
    made = openai.AsyncOpenAI(api_key="set-for-each-call", http_client=http).default_headers
    return {
        name: value
        for name, value in made.items()
        if isinstance(value, str) and name.lower() != "authorization"
    }


def _is_refusal(problem: Fault | Rejected) -> bool:
    return isinstance(problem, Fault) and problem.kind in (FaultKind.REFUSED, FaultKind.MISCONFIGURED)


def _http_client(route: Route) -> httpx2.AsyncClient:
    try:
        return openai.DefaultAioHttpClient(
            trust_env=not is_loopback(route.host),
            follow_redirects=False,
            limits=httpx2.Limits(
                max_connections=0, keepalive_expiry=4
            ),  # 0: the rate limiter is the only cap
        )
    except (ValueError, httpx2.InvalidURL):  # whose message could hold the proxy's password
        raise InputError("HTTP_PROXY, HTTPS_PROXY, ALL_PROXY or NO_PROXY holds no valid URL.") from None


def _content(reply: httpx2.Response) -> Any:
    """Return the reply's JSON, or else its text."""
    try:
        return json.loads(reply.content)
    except (ValueError, RecursionError):
        return reply.text
