"""Starts vLLM with the flags that training needs, or attaches to a server by URL."""

import asyncio
import itertools
import json
import logging
import math
import os
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import aiohttp
from huggingface_hub import hf_hub_download

from judgeloop_common.errors import UnavailableError
from judgeloop_common.files import read_text
from judgeloop_common.peft_files import CONFIG_FILE
from judgeloop_common.recipe import RolloutRecipe
from judgeloop_common.vllm_server import start_vllm
from judgeloop_rollout.engines.vllm import VllmEngine

log = logging.getLogger(__name__)

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_PROBE_PLACES = 16
"""Beyond the batch, so that a new version's probe does not wait for long samples to end."""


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
                if recipe.environments:
                    wanted = max(environment.max_tokens for environment in recipe.environments.values())
                    context = await asyncio.to_thread(_context, recipe.model.name)
                    longest = max(longest, int(min(wanted, context)))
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
        engine = VllmEngine(
            await stack.enter_async_context(http), url, server, recipe.model.dtype == "float32"
        )
        await _connect(engine, recipe.model.name, 0 if server else config.start_timeout_seconds)
        yield engine


async def _connect(engine: VllmEngine, model: str, patience_seconds: float) -> None:
    """An attached server may still be starting."""
    deadline = time.monotonic() + patience_seconds
    for attempt in itertools.count():
        try:
            await engine.connect(model)
            return
        except UnavailableError as error:
            if time.monotonic() > deadline:
                raise
            if attempt % 60 == 0:
                log.warning("Waiting: %s", error)
            await asyncio.sleep(1)


def _context(model: str) -> float:
    """Read without transformers, which an image for vLLM need not give this service."""
    try:
        file = Path(model, "config.json") if Path(model).is_dir() else hf_hub_download(model, "config.json")
        config = json.loads(Path(file).read_text())
        return int(config.get("text_config", config)["max_position_embeddings"])
    except (OSError, ValueError, KeyError, TypeError):  # vLLM will say what is wrong with the model
        return math.inf


def _flags(recipe: RolloutRecipe) -> list[str]:
    model = recipe.model
    rank = model.lora.rank
    if model.adapter:
        rank = json.loads(read_text(model.adapter / CONFIG_FILE, "adapter's settings"))["r"]
    flags = ["--logprobs-mode", "processed_logprobs", "--enable-prefix-caching", "--enable-lora"]
    flags += ["--max-lora-rank", str(next((size for size in _RANKS if size >= rank), rank))]
    flags += ["--max-loras", str(recipe.train.max_staleness + 2)]
    flags += ["--max-num-seqs", str(recipe.rollout.batch_size + _PROBE_PLACES)]
    if model.dtype != "auto":
        flags += ["--dtype", model.dtype]
    if model.tokenizer:
        flags += ["--tokenizer", model.tokenizer]
    if model.chat_template:
        flags += ["--chat-template", str(model.chat_template)]
    if model.trust_remote_code:
        flags += ["--trust-remote-code"]
    return flags
