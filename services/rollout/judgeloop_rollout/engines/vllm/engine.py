"""Implements the `Engine` interface with vLLM's HTTP routes."""

import asyncio
import json
import re
import shutil
import uuid
from collections.abc import AsyncGenerator
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from judgeloop_common.errors import InputError, JudgeloopError, UnavailableError
from judgeloop_common.process.vllm_server import VllmServer
from judgeloop_rollout.engines import GroupRequest, ResponseHead, Sample
from judgeloop_rollout.engines.vllm import canary
from judgeloop_rollout.engines.vllm.client import ADMIN_SECONDS, NotFoundError, RefusedError, VllmClient
from judgeloop_rollout.engines.vllm.images import ImagePrompt, ImagePrompts
from judgeloop_rollout.engines.vllm.reload_check import ReloadCheck
from judgeloop_rollout.permissions import let_all_read
from judgeloop_rollout.probe import top_logprobs

_PROGRESS = re.compile(r"^vllm:(?:prompt|generation)_tokens_total.*", re.MULTILINE)
_ATTACHED_SERVER_ADVICE = (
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
    """A vLLM server, which this service has either started itself or attached to by URL."""

    context_length: int

    def __init__(self, client: VllmClient, server: VllmServer | None, float32: bool) -> None:
        """`server` is the process that this service started, or None for an attached server."""
        self.float32 = float32
        self._client = client
        self._url = client.url
        self._server = server
        self._base_model = ""
        self._image_prompts = ImagePrompts(client)
        self._proven_layouts: set[str] = set()
        self._reload_check = ReloadCheck(client)
        self._weights_tag: str | None = None
        self._unusable: asyncio.Future[JudgeloopError] = asyncio.Future()
        """Resolves to the reason why a server that still runs is of no more use."""

    async def connect(self, model: str, reloads: bool) -> None:
        """Learn what the server holds, and prove that its logprobs are the sampled distribution's."""
        cards = json.loads(await self._client.get("/v1/models"))["data"]
        bases = [card for card in cards if not card.get("parent")]
        card = next((card for card in bases if model in (card["id"], card.get("root"))), None)
        if card is None:
            raise InputError(
                f"vLLM at {self._url} serves {bases[0]['root']}, but the recipe's model is {model}. "
                "If they are the same, add the recipe's name to its --served-model-name."
            )
        self._base_model, self.context_length = card["id"], card["max_model_len"]
        if reloads:
            try:
                await self._client.post("/resume")  # a service that was killed may have left it paused
            except NotFoundError:
                raise InputError(
                    f"vLLM at {self._url} cannot reload its weights, as `model.tuning: full` needs. "
                    "Start it with VLLM_SERVER_DEV_MODE=1, out of others' reach: those routes take no key."
                ) from None
        # With one token left to choose, its processed logprob is 0 and its raw one is not.
        only_likeliest = {"max_tokens": 1, "temperature": 1, "top_k": 1}
        _, (logprob,) = await self._complete(card["id"], [7, 11, 13], only_likeliest, ADMIN_SECONDS)
        if logprob < -1e-5:
            raise InputError(
                f"vLLM at {self._url} reports logprobs from before temperature and top-p, which would "
                "bias training. Start it with --logprobs-mode processed_logprobs."
            )

    async def generate(self, request: GroupRequest, adapter: str | None) -> AsyncGenerator[Sample]:
        model = adapter or self._base_model
        image_prompt = None
        if request.images:
            image_prompt = await self._image_prompts.collapse(request, self._base_model)
        sampling: dict[str, Any] = _NEUTRAL_SAMPLING | {
            "max_tokens": request.max_new_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "stop_token_ids": sorted(request.stop_token_ids),
            "ignore_eos": True,  # the request's stop tokens are the only ones
        }
        if request.stop:
            sampling |= {
                "stop": list(request.stop),
                "skip_special_tokens": False,
                "spaces_between_special_tokens": False,
            }
        if request.urgent:
            sampling["priority"] = -1  # samples have 0, and the lowest goes first

        async def sample(index: int, seed: int) -> Sample:
            seeded = sampling | {"seed": seed}
            try:
                if image_prompt:
                    token_ids, logprobs = await self._complete_images(model, image_prompt, seeded)
                else:
                    token_ids, logprobs = await self._complete(model, request.prompt_ids, seeded)
            except NotFoundError:
                self._give_up(
                    UnavailableError(f"vLLM at {self._url} has lost {model}, so it must have restarted.")
                )
                raise
            await self._require_own_weights()
            return Sample(index, token_ids, logprobs)

        # A request per sample lets each one return as it ends. The prefix cache shares their prompt.
        tasks = [asyncio.create_task(sample(index, seed)) for index, seed in enumerate(request.seeds)]
        try:
            for finished in asyncio.as_completed(tasks):
                yield await finished
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def openai(
        self, route: str, body: dict[str, Any], adapter: str | None
    ) -> AsyncGenerator[ResponseHead | bytes]:
        return self._client.stream(f"/v1/{route}", body | {"model": adapter or self._base_model})

    async def load(self, adapter: str, folder: Path) -> None:
        layout = canary.layout(folder)
        if layout not in self._proven_layouts:
            for block in canary.blocks(folder):
                await self._require_canary_effect(adapter, folder, block)
            self._proven_layouts.add(layout)
        await self._load(adapter, folder)

    async def unload(self, adapter: str) -> None:
        with suppress(NotFoundError):
            await self._client.post("/v1/unload_lora_adapter", {"lora_name": adapter})

    async def reload(self, folder: Path) -> None:
        post, tag = self._client.post, uuid.uuid4().hex
        self._weights_tag = None
        try:
            # The pause's own clearing would also drop processed images that requests on their way rely on.
            await post("/pause?mode=keep&clear_cache=false")
            call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            async with self._reload_check.watching(folder):
                await post("/collective_rpc", call, timeout=None)
            # Requests in flight compute their context again, so no key or value of the old weights is used.
            await post("/reset_prefix_cache?reset_running_requests=true")
            await post("/reset_encoder_cache")
            await post("/update_weight_version", {"new_version": tag})
            await post("/resume")
        except JudgeloopError as error:
            raise await self._abandon(folder, error) from None
        self._weights_tag = tag

    async def progress(self) -> object:
        return _PROGRESS.findall(await self._client.get("/metrics"))

    async def died(self) -> NoReturn:
        async def unusable() -> NoReturn:
            raise await asyncio.shield(self._unusable)

        watchers = [asyncio.create_task(unusable())]
        if self._server:
            watchers.append(asyncio.create_task(self._server.died()))
        try:
            await next(asyncio.as_completed(watchers))
        finally:
            for watcher in watchers:
                watcher.cancel()

    def _give_up(self, why: JudgeloopError) -> JudgeloopError:
        """Declare the server unusable, so that `died` raises `why`. Return `why`."""
        if not self._unusable.done():
            self._unusable.set_result(why)
        return why

    async def _abandon(self, folder: Path, error: JudgeloopError) -> JudgeloopError:
        """Give the server up after a failed reload, and return the error for the caller.

        vLLM keeps the parts of a failed reload, and would mix them into the next. So it stays paused.
        """
        problem = f"vLLM did not load the weights in {folder}: {error}"
        if self._server:
            refused = isinstance(error, RefusedError) and await self._server.is_healthy()
            self._give_up(UnavailableError(problem))
            return (InputError if refused else UnavailableError)(problem)
        if isinstance(error, RefusedError):
            advice = "It must see that folder at the same path. It has lost its weights, so restart it."
            return self._give_up(InputError(f"{problem} {advice}"))
        return self._give_up(UnavailableError(problem))

    async def _require_own_weights(self) -> None:
        """Raise unless an attached server still holds the full weights that this service last gave it.

        Nothing else shows that it has restarted, and is back on the base model.
        """
        if self._server is None and (tag := self._weights_tag):
            found = json.loads(await self._client.get("/weight_info"))["weight_version"]
            reload_began_meanwhile = self._weights_tag != tag
            if found != tag and not reload_began_meanwhile:
                cause = "it has restarted, or another service uses it"
                raise self._give_up(UnavailableError(f"vLLM at {self._url} has other weights: {cause}."))

    async def _require_canary_effect(self, adapter: str, folder: Path, block: str) -> None:
        """Raise `InputError` unless the canary of one of the adapter's blocks changes vLLM's output.

        vLLM loads an adapter for layers that it does not know, and ignores it. The adapter itself cannot show
        that while it is near zero, but a canary of the same shape does.
        """
        name, canary_folder = f"{adapter}-canary-{block}", folder / f"canary-{block}"
        await asyncio.to_thread(canary.write_canary, folder, canary_folder, block)
        await self._load(name, canary_folder)
        try:
            base = await top_logprobs(self, canary.PROMPTS, None)
            with_canary = await top_logprobs(self, canary.PROMPTS, name)
            base_again = await top_logprobs(self, canary.PROMPTS, None)
        finally:
            await self.unload(name)
            shutil.rmtree(canary_folder)
        if not canary.had_effect(base, with_canary, base_again):
            raise InputError(
                f"The adapter has no effect on vLLM's {block or 'model'} layers, which vLLM knows by other "
                "names or cannot adapt. Leave them out of model.lora.target_modules."
            )

    async def _load(self, adapter: str, folder: Path) -> None:
        if self._server is None:
            let_all_read(folder)
        try:
            # The last key says that an adapter on experts has PEFT's layout. It does nothing for others.
            request = {"lora_name": adapter, "lora_path": str(folder), "is_3d_lora_weight": True}
            await self._client.post("/v1/load_lora_adapter", request)
        except RefusedError as error:
            if self._server and not await self._server.is_healthy():
                raise
            advice = "" if self._server else _ATTACHED_SERVER_ADVICE
            raise InputError(f"vLLM did not load the adapter: {error}{advice}") from None

    async def _complete(
        self, model: str, prompt_ids: list[int], sampling: dict[str, Any], timeout: float | None = None
    ) -> tuple[list[int], list[float]]:
        """Generate one sample from a prompt without images, and return its token ids and logprobs."""
        body = sampling | {"model": model, "prompt": prompt_ids, "logprobs": 0}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        choice = _finished_choice(json.loads(await self._client.post("/v1/completions", body, timeout)))
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    async def _complete_images(
        self, model: str, prompt: ImagePrompt, sampling: dict[str, Any]
    ) -> tuple[list[int], list[float]]:
        """Generate one sample from a prompt with images, by the only route that takes ids and images."""
        body = {
            "model": model,
            "token_ids": prompt.collapsed,
            "content_parts": [{"type": "image_url", "url": url} for url in prompt.urls],
            "sampling_params": sampling | {"logprobs": 0},
            "return_token_ids": True,
        }
        reply = json.loads(await self._client.post("/inference/v1/generate", body, timeout=None))
        if reply["prompt_token_ids"] != prompt.expanded:
            raise InputError(
                "vLLM changed the prompt's tokens when it put in the images, so the learner would see "
                "another prompt. Use the embedded engine for this model."
            )
        choice = _finished_choice(reply)
        return choice["token_ids"], [token["logprob"] for token in choice["logprobs"]["content"]]


def _finished_choice(reply: dict[str, Any]) -> Any:
    """Return the reply's only choice, unless vLLM aborted it."""
    (choice,) = reply["choices"]
    if choice["finish_reason"] not in ("stop", "length"):
        raise UnavailableError(f"vLLM ended a request with `{choice['finish_reason']}`.")
    return choice
