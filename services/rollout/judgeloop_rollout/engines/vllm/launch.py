"""Starts vLLM with the flags that training needs, or attaches to a server by URL."""

import asyncio
import json
import logging
import math
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp
import tenacity
from huggingface_hub import hf_hub_download
from packaging.version import Version

from judgeloop_common import clock
from judgeloop_common.errors import InputError, UnavailableError
from judgeloop_common.process.vllm_server import start_vllm
from judgeloop_common.recipe import RolloutRecipe
from judgeloop_common.recipe.model import ModelConfig
from judgeloop_rollout.engines.vllm.client import VllmClient
from judgeloop_rollout.engines.vllm.engine import VllmEngine

log = logging.getLogger(__name__)

_VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_PROBE_SLOTS = 16
"""vLLM gets this many sequences beyond the batch, so that a probe need not wait for long samples to end."""
_MISAPPLIED_LAYERS = {"attention_k_eq_v": "k_proj", "kv_lora_rank": "kv_b_proj"}
"""Maps a key of a model's config to the layer whose adapter an older vLLM then misapplies. In Gemma 4 it
leaves the values unadapted, and in latent attention it decodes with the base weights."""
_WHOLE_ADAPTER_RELEASE = (0, 36)
_IMAGE_FLAGS = [
    "--enable-scale-out",  # the routes for token ids with images
    "--no-mm-device-do-normalize",  # which skips what the processor's file leaves to its defaults
    *("--limit-mm-per-prompt", '{"video": 0}'),  # or memory is set aside for the largest video
    *("--allowed-media-domains", "none.invalid"),  # or it would fetch any URL that a chat request names
]


@asynccontextmanager
async def open_vllm(recipe: RolloutRecipe) -> AsyncIterator[VllmEngine]:
    """Yield a connected engine. A server that was started here is stopped afterwards."""
    config, full = recipe.rollout.vllm, recipe.model.tuning == "full"
    async with AsyncExitStack() as stack:
        server = None
        settings = await asyncio.to_thread(_model_settings, recipe.model.name)
        if config.url:
            url, key = config.url.rstrip("/").removesuffix("/v1"), os.environ.get(config.api_key_env)
        else:
            if config.max_model_len is None and recipe.data is not None:
                longest = _longest_sequence(recipe, recipe.data.max_prompt_tokens, settings)
                config = config.model_copy(update={"max_model_len": longest})
            env = {"VLLM_SERVER_DEV_MODE" if full else "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
            flags = _flags(recipe) + ([] if full else _adapter_flags(recipe))
            flags += _IMAGE_FLAGS if "vision_config" in settings else []
            server = await stack.enter_async_context(start_vllm(config, recipe.model.name, flags, env))
            url, key = server.url, server.api_key
        http = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            # vLLM drops an idle connection after 5 s, and a request that raced it would be lost.
            connector=(server.connector if server else aiohttp.TCPConnector)(limit=0, keepalive_timeout=2),
        )
        client = VllmClient(await stack.enter_async_context(http), url)
        engine = VllmEngine(client, server, recipe.model.dtype == "float32")
        await _connect(engine, recipe.model.name, full, 0 if server else config.start_timeout_seconds)
        if not full:
            await _require_whole_adapter(client, recipe.model, settings)
        yield engine


async def _require_whole_adapter(client: VllmClient, model: ModelConfig, settings: dict[str, Any]) -> None:
    """Refuse a vLLM that applies only a part of this model's adapter. Neither canary nor probe shows that."""
    text, targets = settings.get("text_config", settings), model.lora.target_modules
    for key, layer in _MISAPPLIED_LAYERS.items():
        is_adapted = model.adapter or not targets or any(name.endswith(layer) for name in targets)
        if text.get(key) and is_adapted:
            version = json.loads(await client.get("/version"))["version"]
            if Version(version).release < _WHOLE_ADAPTER_RELEASE:
                raise InputError(
                    f"vLLM {version} applies only a part of an adapter on this model's {layer} layers. "
                    "Use vLLM 0.36, or list the other layers in model.lora.target_modules."
                )


async def _connect(engine: VllmEngine, model: str, reloads: bool, timeout_seconds: float) -> None:
    """Connect to vLLM, trying each second until the timeout, since an attached server may be starting."""
    deadline = clock.now() + timeout_seconds

    def warn_each_minute(state: tenacity.RetryCallState) -> None:
        if state.outcome and state.attempt_number % 60 == 1:
            log.warning("Waiting: %s", state.outcome.exception())

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(UnavailableError),
        stop=lambda _: clock.now() > deadline,
        wait=tenacity.wait_fixed(1),
        before_sleep=warn_each_minute,
        reraise=True,
    )
    await retrying(engine.connect, model, reloads)


def _longest_sequence(recipe: RolloutRecipe, max_prompt_tokens: int, settings: dict[str, Any]) -> int:
    """Return the most tokens that a prompt with its sample, or a whole episode, can have in this run."""
    longest = max_prompt_tokens + recipe.rollout.max_new_tokens
    if not recipe.environments:
        return longest
    longest_episode = max(environment.max_tokens for environment in recipe.environments.values())
    context = settings.get("text_config", settings).get("max_position_embeddings") or math.inf
    return max(longest, int(min(longest_episode, context)))


def _model_settings(model: str) -> dict[str, Any]:
    """Return the model's config.json. It is read without transformers, which this service may lack."""
    try:
        file = Path(model, "config.json") if Path(model).is_dir() else hf_hub_download(model, "config.json")
        return dict(json.loads(Path(file).read_text()))
    except (OSError, ValueError, TypeError):  # vLLM will say what is wrong with the model
        return {}


def _adapter_flags(recipe: RolloutRecipe) -> list[str]:
    rank = recipe.model.lora.rank
    max_rank = next((size for size in _VLLM_LORA_RANKS if size >= rank), rank)
    max_loras = recipe.train.max_staleness + 2
    flags = ["--enable-lora", "--max-loras", str(max_loras), "--max-lora-rank", str(max_rank)]
    if "experts" in (recipe.model.lora.target_modules or ()):
        flags.append("--enable-mixed-moe-lora-format")  # without it, only some models take PEFT's layout
    return flags


def _flags(recipe: RolloutRecipe) -> list[str]:
    model = recipe.model
    flags = ["--logprobs-mode", "processed_logprobs", "--enable-prefix-caching"]
    flags += ["--max-num-seqs", str(recipe.rollout.batch_size + _PROBE_SLOTS)]
    flags += ["--scheduling-policy", "priority"]  # so that a probe goes ahead of samples that wait for cache
    if model.dtype != "auto":
        flags += ["--dtype", model.dtype]
    if model.tokenizer:
        flags += ["--tokenizer", model.tokenizer]
    if model.chat_template:
        flags += ["--chat-template", str(model.chat_template)]
    if model.trust_remote_code:
        flags += ["--trust-remote-code"]
    return flags
