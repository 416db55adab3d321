"""vLLM as the engine, reached over HTTP only: started here, or attached by URL."""

import asyncio
import json
import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, NoReturn

import aiohttp

from judgeloop_common.errors import InputError, UnavailableError, summarize
from judgeloop_common.files import read_text
from judgeloop_common.recipe import RolloutRecipe
from judgeloop_common.vllm_server import VllmServer, start_vllm
from judgeloop_rollout.engines import CONFIG_FILE, GroupRequest, Sample

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_ADMIN_SECONDS = 300.0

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

    def __init__(self, http: aiohttp.ClientSession, url: str, server: VllmServer | None) -> None:
        self._http = http
        self._url = url
        self._server = server
        self._base_model = ""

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
        _, (logprob,) = await self._complete(probe)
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

    async def load(self, adapter: str, folder: Path) -> None:
        try:
            await self._request(
                "POST", "/v1/load_lora_adapter", {"lora_name": adapter, "lora_path": str(folder)}
            )
        except _RefusedError as error:
            advice = (
                ""
                if self._server
                else (
                    " An attached server needs --enable-lora, a --max-lora-rank that fits, "
                    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and rollout.adapter_dir at the same path."
                )
            )
            raise InputError(f"vLLM did not load the adapter: {error}{advice}") from None

    async def unload(self, adapter: str) -> None:
        await self._request("POST", "/v1/unload_lora_adapter", {"lora_name": adapter})

    async def died(self) -> NoReturn:
        if self._server is not None:
            await self._server.died()
        while True:  # an attached server is its owner's to watch
            await asyncio.Future()

    async def _complete(self, body: dict[str, Any]) -> tuple[list[int], list[float]]:
        body = body | {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
        (choice,) = json.loads(await self._request("POST", "/v1/completions", body, timeout=None))["choices"]
        if choice["finish_reason"] not in ("stop", "length"):
            raise UnavailableError(f"vLLM ended a request with `{choice['finish_reason']}`.")
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    async def _request(
        self, method: str, path: str, body: Any = None, timeout: float | None = _ADMIN_SECONDS
    ) -> str:
        """Without a timeout, the deadline of the gRPC call that is being served applies."""
        try:
            limit = aiohttp.ClientTimeout(total=timeout, sock_connect=30)
            async with self._http.request(method, self._url + path, json=body, timeout=limit) as reply:
                text = await reply.text()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UnavailableError(f"vLLM at {self._url} does not answer: {summarize(error)}") from None
        if reply.status == 401:
            raise InputError(f"vLLM at {self._url} refused the key. See rollout.vllm.api_key_env.")
        if reply.status == 400:
            raise InputError(f"vLLM refused the request: {text[:500]}")
        if not reply.ok:
            raise _RefusedError(f"vLLM answered {path} with {reply.status}: {text[:500]}")
        return text


class _RefusedError(UnavailableError):
    """An error status, as opposed to no answer."""


@asynccontextmanager
async def open_vllm(recipe: RolloutRecipe) -> AsyncIterator[VllmEngine]:
    config = recipe.rollout.vllm
    async with AsyncExitStack() as stack:
        server = None
        if config.url:
            url, key = config.url.rstrip("/").removesuffix("/v1"), os.environ.get(config.api_key_env)
        else:
            if config.max_model_len is None and recipe.data is not None:
                longest = recipe.data.max_prompt_tokens + recipe.rollout.max_new_tokens
                config = config.model_copy(update={"max_model_len": longest})
            env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
            server = await stack.enter_async_context(
                start_vllm(config, recipe.model.name, _flags(recipe), env)
            )
            url, key = server.url, server.api_key
        http = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            # vLLM drops an idle connection after 5 s, and a request that raced it would be lost.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        )
        engine = VllmEngine(await stack.enter_async_context(http), url, server)
        await engine.connect(recipe.model.name)
        yield engine


def _flags(recipe: RolloutRecipe) -> list[str]:
    model = recipe.model
    rank = model.lora.rank
    if model.adapter:
        rank = json.loads(read_text(model.adapter / CONFIG_FILE, "adapter's settings"))["r"]
    flags = ["--logprobs-mode", "processed_logprobs", "--enable-prefix-caching", "--enable-lora"]
    flags += ["--max-lora-rank", str(next((size for size in _RANKS if size >= rank), rank))]
    flags += ["--max-loras", str(recipe.train.max_staleness + 2)]
    flags += ["--max-num-seqs", str(recipe.rollout.batch_size)]
    if model.dtype != "auto":
        flags += ["--dtype", model.dtype]
    if model.tokenizer:
        flags += ["--tokenizer", model.tokenizer]
    if model.trust_remote_code:
        flags += ["--trust-remote-code"]
    return flags
