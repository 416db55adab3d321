"""The clients of the judge service. They keep no connection, so they can be shared, forked and pickled."""

import asyncio
import io
import json
import math
import os
import random
import re
import ssl
from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypeVar
from urllib.parse import urlsplit

from judgeloop_client.tls import private_roots, tls_context
from judgeloop_common import clock
from judgeloop_common.errors import InputError, UnavailableError, summarize
from judgeloop_common.images import DEFAULT_MAX_PIXELS, data_url
from judgeloop_common.service.auth import environment_token

T = TypeVar("T")
Prompt = str | Sequence[Mapping[str, Any]]
Image = Any
"""A file's bytes, a `Path`, a data: URL or a Pillow image."""

WAIT_SECONDS = 120

_DEFAULT_URL = "http://127.0.0.1:6010"
_ROUTE = re.compile(r"/(v1(/reward(/batch|/group)?)?|get_reward\w*|openrlhf/reward)$")
"""Matches a route of the judge at the end of REWARD_URL. Any other path is a gateway's prefix."""
_CALL_SECONDS = 3600.0
"""The judge's own deadline bounds a call. This one is for a judge that hangs."""
_JITTER = random.SystemRandom()
"""The shared generator is the trainer's, which has seeded it."""


@dataclass(frozen=True)
class Verdict:
    """The judge's result for one response."""

    status: Literal["scored", "rejected", "failed"]
    """`rejected` is the sample's own fault, and has the task's floor score. `failed` has no score."""
    score: float | None = None
    components: dict[str, float] = field(default_factory=dict)
    rationale: Any = None
    reason: str | None = None
    """Why the response was rejected, or why its judgement failed."""
    failure: Literal["unavailable", "no_verdict", "permanent"] | None = None
    usage: dict[str, float] = field(default_factory=dict)


class AsyncJudgeClient:
    """Scores responses with a judge service, over HTTP.

    `url` defaults to REWARD_URL and `token` to JUDGELOOP_TOKEN. While the judge is away, starting or full, a
    call waits up to `wait_seconds` and then raises `UnavailableError`. A wrong request raises `InputError`. A
    failed judgement is returned, and not asked for again: the judge has used its retries on it.
    """

    def __init__(
        self, url: str | None = None, *, token: str | None = None, wait_seconds: float = WAIT_SECONDS
    ) -> None:
        url = url or os.environ.get("REWARD_URL") or _DEFAULT_URL
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise InputError(f"`{url}` is not the URL of a judge. Give one such as {_DEFAULT_URL}.")
        self._url = f"{parts.scheme}://{parts.netloc}{_ROUTE.sub('', parts.path.rstrip('/'))}"
        self._token = token
        self._wait_seconds = wait_seconds
        self._roots = private_roots() if parts.scheme == "https" else None
        self._tls()  # a wrong certificate is reported now, and not after the first generation

    def _tls(self) -> ssl.SSLContext | Literal[True]:
        """Return aiohttp's `ssl` argument. The client does not hold it, since it cannot be pickled."""
        return tls_context(self._roots) if self._url.startswith("https:") else True

    async def score(
        self,
        response: str,
        *,
        prompt: Prompt = "",
        images: Sequence[Image] = (),
        task: str | None = None,
        reference: Any = None,
        extra: Mapping[str, Any] | None = None,
        fresh: bool = False,
    ) -> Verdict:
        """Return the verdict for one response.

        `extra` holds the row's other fields, such as `rubric`. `fresh` bypasses the judge's cache.
        """
        group = self.score_group(
            [response], prompt=prompt, images=images, task=task, reference=reference, extra=extra, fresh=fresh
        )
        return (await group)[0]

    async def score_group(
        self,
        responses: Sequence[str],
        *,
        prompt: Prompt = "",
        images: Sequence[Image] = (),
        task: str | None = None,
        reference: Any = None,
        extra: Mapping[str, Any] | None = None,
        fresh: bool = False,
        tokens: Sequence[int] | None = None,
    ) -> list[Verdict]:
        """Return a verdict for each of several responses to one prompt.

        `tokens` has the policy's token count for each. The other arguments are those of `score`.
        """
        body = {"responses": responses, "prompt": prompt, "task": task, "reference": reference}
        body["images"] = [_image_url(image) for image in images]
        if tokens is not None:
            body["tokens"] = tokens
        data = json.dumps(body | {"extra": extra, "fresh": fresh}, default=_json_default).encode()
        results = (await self._post_with_retries("/v1/reward/group", data))["results"]
        known = {verdict_field.name for verdict_field in fields(Verdict)}
        return [Verdict(**{key: result[key] for key in known & result.keys()}) for result in results]

    async def _post_with_retries(self, route: str, data: bytes) -> Any:
        """Post until the judge answers, or until `wait_seconds` have passed since the first failure."""
        give_up_at, longest_pause = math.inf, 0.25
        while True:
            try:
                return await self._post(route, data)
            except ConnectionError as error:
                give_up_at = min(give_up_at, clock.now() + self._wait_seconds)
                if clock.now() >= give_up_at:
                    raise UnavailableError(f"The judge at {self._url} is unavailable: {error}") from None
            await asyncio.sleep(_JITTER.uniform(0.125, longest_pause))
            longest_pause = min(2 * longest_pause, 5)

    async def _post(self, route: str, data: bytes) -> Any:
        """Post once. Raises `ConnectionError` if trying again may help."""
        import aiohttp  # here, so that commands which ask no judge start without it

        token = self._token or environment_token()
        headers = {"Content-Type": "application/json"}
        if token:
            headers["Authorization"] = f"Bearer {token}"
        timeout = aiohttp.ClientTimeout(_CALL_SECONDS, sock_connect=30)
        try:
            async with (
                aiohttp.ClientSession(headers=headers, timeout=timeout) as http,
                http.post(self._url + route, data=data, ssl=self._tls()) as reply,
            ):
                status, body = reply.status, await reply.read()
        except aiohttp.ClientError as error:
            raise ConnectionError(summarize(error)) from None
        except asyncio.TimeoutError:
            raise UnavailableError(
                f"The judge at {self._url} gave no answer in {_CALL_SECONDS:g} s."
            ) from None
        try:
            answer = dict(json.loads(body))
        except (ValueError, TypeError):
            answer = {}
        if status == 200 and "results" in answer:
            return answer
        if status == 429 or status >= 500:
            raise ConnectionError(answer.get("reason") or f"status {status}")
        if status in (401, 403, 413, 422) and "detail" in answer:
            raise InputError(f"The judge at {self._url} refused the request: {answer['detail']}")
        raise InputError(f"{self._url} is not a judgeloop judge (status {status}).")


class JudgeClient:
    """The blocking form of `AsyncJudgeClient`, for code that is not async."""

    def __init__(
        self, url: str | None = None, *, token: str | None = None, wait_seconds: float = WAIT_SECONDS
    ) -> None:
        self._client = AsyncJudgeClient(url, token=token, wait_seconds=wait_seconds)

    def score(
        self,
        response: str,
        *,
        prompt: Prompt = "",
        images: Sequence[Image] = (),
        task: str | None = None,
        reference: Any = None,
        extra: Mapping[str, Any] | None = None,
        fresh: bool = False,
    ) -> Verdict:
        """Return the verdict for one response, as `AsyncJudgeClient.score` does."""
        return self.score_group(
            [response], prompt=prompt, images=images, task=task, reference=reference, extra=extra, fresh=fresh
        )[0]

    def score_group(
        self,
        responses: Sequence[str],
        *,
        prompt: Prompt = "",
        images: Sequence[Image] = (),
        task: str | None = None,
        reference: Any = None,
        extra: Mapping[str, Any] | None = None,
        fresh: bool = False,
        tokens: Sequence[int] | None = None,
    ) -> list[Verdict]:
        """Return a verdict for each response to one prompt, as `AsyncJudgeClient.score_group` does."""
        return run_blocking(
            self._client.score_group(
                responses,
                prompt=prompt,
                images=images,
                task=task,
                reference=reference,
                extra=extra,
                fresh=fresh,
                tokens=tokens,
            )
        )


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end, also from a thread that has a running loop, as a notebook's does."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, coroutine).result()
    return asyncio.run(coroutine)


def _image_url(image: Image) -> str:
    if isinstance(image, Path):
        image = image.read_bytes()
    elif hasattr(image, "getbands"):
        file = io.BytesIO()
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        if (scale := math.sqrt(DEFAULT_MAX_PIXELS / (image.width * image.height))) < 1:
            image.thumbnail([max(int(side * scale), 1) for side in image.size])
        image.save(file, "PNG")
        image = file.getvalue()
    return data_url(image) if isinstance(image, bytes) else str(image)


def _json_default(value: Any) -> Any:
    """Convert what JSON cannot hold. Other trainers' rows have arrays, tensors and dates."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else str(value)
