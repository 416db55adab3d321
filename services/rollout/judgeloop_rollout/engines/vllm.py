"""vLLM as the engine, reached over HTTP only."""

import asyncio
import json
import re
import shutil
from collections.abc import AsyncGenerator
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import aiohttp

from judgeloop_common.errors import InputError, UnavailableError, summarize
from judgeloop_common.vllm_server import VllmServer
from judgeloop_rollout.engines import GroupRequest, Head, Sample, canary
from judgeloop_rollout.probe import top_logprobs

_ADMIN_SECONDS = 300.0
_PROGRESS = re.compile(r"^vllm:(?:prompt|generation)_tokens_total.*", re.MULTILINE)
_ATTACHING = (
    " An attached server needs --enable-lora, a --max-lora-rank that fits, "
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and rollout.adapter_dir at the same path."
)

# Sent with every request, because an attached server may fill gaps from generation_config.json.
_NEUTRAL_SAMPLING = {
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}


class VllmEngine:
    context_length: int

    def __init__(
        self, http: aiohttp.ClientSession, url: str, server: VllmServer | None, float32: bool
    ) -> None:
        self.float32 = float32
        self._http = http
        self._url = url
        self._server = server
        self._base_model = ""
        self._proven_layouts: set[str] = set()
        self._lost_adapter = asyncio.Event()

    async def connect(self, model: str) -> None:
        """Learn what the server holds, and prove that its logprobs are the sampled distribution's."""
        cards = json.loads(await self._request("GET", "/v1/models"))["data"]
        bases = [card for card in cards if not card.get("parent")]
        card = next((card for card in bases if model in (card["id"], card.get("root"))), None)
        if card is None:
            raise InputError(
                f"vLLM at {self._url} serves {bases[0]['root']}, but the recipe's model is {model}. "
                "If they are the same, add the recipe's name to its --served-model-name."
            )
        self._base_model, self.context_length = card["id"], card["max_model_len"]
        # With one token left to choose, its processed logprob is 0 and its raw one is not.
        probe = {"model": card["id"], "prompt": [7, 11, 13], "max_tokens": 1, "temperature": 1, "top_k": 1}
        _, (logprob,) = await self._complete(probe, _ADMIN_SECONDS)
        if logprob < -1e-5:
            raise InputError(
                f"vLLM at {self._url} reports logprobs from before temperature and top-p, which would "
                "bias training. Start it with --logprobs-mode processed_logprobs."
            )

    async def generate(self, request: GroupRequest, adapter: str | None) -> AsyncGenerator[Sample]:
        body = _NEUTRAL_SAMPLING | {
            "model": adapter or self._base_model,
            "prompt": request.prompt_ids,
            "max_tokens": request.max_new_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "stop_token_ids": sorted(request.stop_token_ids),
            "ignore_eos": True,  # the request's stop tokens are the only ones
        }

        async def sample(index: int, seed: int) -> Sample:
            return Sample(index, *await self._complete(body | {"seed": seed}))

        # A request per sample lets each one return as it ends. The prefix cache shares their prompt.
        tasks = [asyncio.create_task(sample(index, seed)) for index, seed in enumerate(request.seeds)]
        try:
            for finished in asyncio.as_completed(tasks):
                yield await finished
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def openai(
        self, route: str, body: dict[str, Any], adapter: str | None
    ) -> AsyncGenerator[Head | bytes]:
        body = body | {"model": adapter or self._base_model}
        try:
            async with self._http.post(f"{self._url}/v1/{route}", json=body, timeout=_limit(None)) as reply:
                yield Head(reply.status, reply.content_type)
                async for piece in reply.content.iter_any():
                    yield piece
        except aiohttp.ClientError as error:
            raise UnavailableError(f"vLLM does not answer: {summarize(error)}") from None

    async def load(self, adapter: str, folder: Path) -> None:
        layout = canary.layout(folder)
        if layout not in self._proven_layouts:
            await self._prove_effect(adapter, folder)
            self._proven_layouts.add(layout)
        await self._load(adapter, folder)

    async def unload(self, adapter: str) -> None:
        with suppress(_NotFoundError):
            await self._request("POST", "/v1/unload_lora_adapter", {"lora_name": adapter})

    async def progress(self) -> object:
        return _PROGRESS.findall(await self._request("GET", "/metrics"))

    async def died(self) -> NoReturn:
        if self._server is not None:
            await self._server.died()
        await self._lost_adapter.wait()
        raise UnavailableError(f"vLLM at {self._url} has lost its adapters, so it must have restarted.")

    async def _prove_effect(self, adapter: str, folder: Path) -> None:
        """vLLM loads an adapter for layers that it does not know, and ignores it.

        The adapter itself cannot show that while it is near zero, but a loud one of the same shape does.
        """
        name, loud = f"{adapter}-canary", folder / "canary"
        await asyncio.to_thread(canary.write_loud_copy, folder, loud)
        await self._load(name, loud)
        try:
            plain, adapted, again = [
                await top_logprobs(self, canary.PROMPTS, each) for each in (None, name, None)
            ]
        finally:
            await self.unload(name)
            shutil.rmtree(loud)
        if not canary.had_effect(plain, adapted, again):
            raise InputError("The adapter has no effect on vLLM: its layers' names are not this model's.")

    async def _load(self, adapter: str, folder: Path) -> None:
        try:
            await self._request(
                "POST", "/v1/load_lora_adapter", {"lora_name": adapter, "lora_path": str(folder)}
            )
        except _RefusedError as error:
            if self._server and not await self._server.is_healthy():
                raise
            raise InputError(
                f"vLLM did not load the adapter: {error}{'' if self._server else _ATTACHING}"
            ) from None

    async def _complete(
        self, body: dict[str, Any], timeout: float | None = None
    ) -> tuple[list[int], list[float]]:
        body = body | {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
        try:
            (choice,) = json.loads(await self._request("POST", "/v1/completions", body, timeout))["choices"]
        except _NotFoundError:
            self._lost_adapter.set()
            raise
        if choice["finish_reason"] not in ("stop", "length"):
            raise UnavailableError(f"vLLM ended a request with `{choice['finish_reason']}`.")
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    async def _request(
        self, method: str, path: str, body: Any = None, timeout: float | None = _ADMIN_SECONDS
    ) -> str:
        """Without a timeout, the deadline of the gRPC call that is being served applies."""
        if self._http.closed:
            raise UnavailableError("vLLM is being restarted.")
        try:
            async with self._http.request(
                method, self._url + path, json=body, timeout=_limit(timeout)
            ) as reply:
                text = await reply.text()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UnavailableError(f"vLLM at {self._url} does not answer: {summarize(error)}") from None
        if reply.status == 401:
            raise InputError(f"vLLM at {self._url} refused the key. See rollout.vllm.api_key_env.")
        if reply.status == 400:
            raise InputError(f"vLLM refused the request: {text[:500]}")
        if not reply.ok:
            refusal = _NotFoundError if reply.status == 404 else _RefusedError
            raise refusal(f"vLLM answered {path} with {reply.status}: {text[:500]}")
        return text


class _RefusedError(UnavailableError):
    """An error status, as opposed to no answer."""


class _NotFoundError(_RefusedError):
    pass


def _limit(seconds: float | None) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=seconds, sock_connect=30)
