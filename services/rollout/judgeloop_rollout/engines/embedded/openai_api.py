"""Serves OpenAI's completion routes on the embedded engine, without tools or constrained output."""

import asyncio
import json
import random
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any, Literal

import jinja2
from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError

from judgeloop_common.errors import InputError, summarize
from judgeloop_common.images import MAX_IMAGES, decode_inline
from judgeloop_common.model.tokenizer import load_tokenizer
from judgeloop_common.model.vision import Vision, takes_no_images
from judgeloop_common.recipe.model import ModelConfig
from judgeloop_common.response import ResponseDecoder
from judgeloop_rollout.engines import GroupRequest, ResponseHead, Sample
from judgeloop_rollout.engines.embedded.images import expand_images

Generate = Callable[[GroupRequest], AsyncGenerator[Sample]]
StopText = Annotated[str, Field(min_length=1, max_length=1000)]


class _Part(BaseModel):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: dict[str, str] = {}


class _Message(BaseModel):
    role: str
    content: list[_Part] | str


class _Body(BaseModel):
    """The request fields that the embedded engine supports. Any other is refused by name."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str
    prompt: str | list[Annotated[int, Field(ge=0)]] = ""
    messages: list[_Message] = []
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1, ge=0)
    top_p: float = Field(1, gt=0, le=1)
    n: int = Field(1, ge=1)
    seed: int = Field(default_factory=lambda: random.getrandbits(63))
    stop: StopText | Annotated[list[StopText], Field(max_length=16)] = []
    stream: bool = False
    stream_options: dict[str, bool] = {}
    chat_template_kwargs: dict[str, StrictBool] = {}
    user: str = ""


@dataclass
class _Choice:
    """What has been generated so far for one of a request's `n` choices."""

    text: str = ""
    tokens: int = 0
    finish_reason: str | None = None


class OpenAiApi:
    """Turns OpenAI's requests into token ids for the engine, and the engine's samples into replies."""

    def __init__(self, config: ModelConfig, model: Any, vision: Vision | None, context_length: int) -> None:
        self._config = config
        self._vision = vision
        self._context_length = context_length
        stops = model.generation_config.eos_token_id
        self._model_stops = stops if isinstance(stops, list) else [stops]

    @cached_property
    def _tokenizer(self) -> Any:
        """The policy's tokenizer. Training needs none, so it is loaded for the first person who asks."""
        return load_tokenizer(self._config, self._vision)

    def decoder(self) -> Callable[[list[int]], str]:
        """Return a function from ids to their text, with special tokens. The first call loads a tokenizer."""
        return partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)

    @cached_property
    def _stop_token_ids(self) -> frozenset[int]:
        configured = [*self._model_stops, self._tokenizer.eos_token_id]
        return frozenset(ResponseDecoder(self._tokenizer, configured).stop_token_ids)

    async def reply(
        self, route: str, fields: dict[str, Any], generate: Generate
    ) -> AsyncGenerator[ResponseHead | bytes]:
        """Yield the reply's head and then its body, which is server-sent events if the request streams."""
        body = _parse(fields)
        chat = route == "chat/completions"
        request = await asyncio.to_thread(self._group_request, body, chat)
        choices = [_Choice() for _ in request.seeds]
        kind = "text_completion"
        if chat:
            kind = "chat.completion.chunk" if body.stream else "chat.completion"
        envelope = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": body.model,
        }

        def choice_json(index: int, text: str) -> dict[str, Any]:
            common = {"index": index, "finish_reason": choices[index].finish_reason}
            if not chat:
                return common | {"text": text}
            return common | {"delta" if body.stream else "message": {"role": "assistant", "content": text}}

        started = False
        async with aclosing(self._text_deltas(choices, request, body, generate)) as deltas:
            async for index, text in deltas:
                if body.stream:
                    if not started:  # not sooner, so that a refusal can still be a 400
                        started = True
                        yield ResponseHead(200, "text/event-stream")
                    yield _event(envelope | {"choices": [choice_json(index, text)]})
        read, written = len(request.prompt_ids), sum(choice.tokens for choice in choices)
        envelope["usage"] = {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        }
        if not body.stream:
            yield ResponseHead(200, "application/json")
            whole = [choice_json(index, choice.text) for index, choice in enumerate(choices)]
            yield json.dumps(envelope | {"choices": whole}).encode()
            return
        if body.stream_options.get("include_usage"):
            yield _event(envelope | {"choices": []})
        yield b"data: [DONE]\n\n"

    async def _text_deltas(
        self, choices: list[_Choice], request: GroupRequest, body: _Body, generate: Generate
    ) -> AsyncGenerator[tuple[int, str]]:
        """Fill in `choices` as the samples grow, and yield each choice's index with its new text."""
        stops = [body.stop] if isinstance(body.stop, str) else body.stop
        held_back = max(map(len, stops), default=1) - 1  # it may be the start of a stop string
        async with aclosing(generate(request)) as samples:
            async for sample in samples:
                choice = choices[sample.index]
                if choice.finish_reason:
                    continue
                text = self._tokenizer.decode(
                    sample.token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
                )
                choice.tokens = len(sample.token_ids)
                if stop_indices := [text.index(stop) for stop in stops if stop in text]:
                    text, choice.finish_reason = text[: min(stop_indices)], "stop"
                elif request.has_ended(sample.token_ids):
                    choice.finish_reason = (
                        "stop" if sample.token_ids[-1] in request.stop_token_ids else "length"
                    )
                else:
                    text = text.rstrip("\ufffd")  # the start of a character
                    text = text[: max(len(text) - held_back, len(choice.text))]
                new, choice.text = text[len(choice.text) :], text
                if new or choice.finish_reason:
                    yield sample.index, new
                if all(choice.finish_reason for choice in choices):
                    return

    def _group_request(self, body: _Body, chat: bool) -> GroupRequest:
        """Tokenize a request, and derive a seed for each of its choices."""
        prompt = body.prompt
        messages, images = _read_messages(body.messages if chat else [])
        if images and not self._vision:
            raise takes_no_images(self._config.name)
        try:
            if chat:
                options = body.chat_template_kwargs | {"add_generation_prompt": True, "tokenize": False}
                prompt = self._tokenizer.apply_chat_template(messages, **options)
            ids = (
                self._tokenizer.encode(prompt, add_special_tokens=not chat)
                if isinstance(prompt, str)
                else prompt
            )
        except (ValueError, TypeError, IndexError, jinja2.TemplateError) as error:
            raise InputError(f"The prompt cannot be encoded: {summarize(error)}") from None
        if images and self._vision:
            ids = expand_images(self._vision, ids, images)
        room = self._context_length - len(ids)
        if not ids or room < 1:
            raise InputError(
                f"The prompt has {len(ids)} tokens; the maximum context length is {self._context_length}."
            )
        wanted = body.max_completion_tokens or body.max_tokens or (4096 if chat else 16)
        stops = self._stop_token_ids
        rng = random.Random(body.seed)
        seeds = [rng.getrandbits(63) for _ in range(body.n)]
        temperature = max(body.temperature, 0.01) if body.temperature else 0.0
        return GroupRequest(ids, seeds, min(wanted, room), temperature, body.top_p, stops, images)


def _read_messages(messages: list[_Message]) -> tuple[list[dict[str, Any]], list[bytes]]:
    """Return the messages as chat templates take them, and their images."""
    read, images = [], []
    for message in messages:
        content: Any = message.content
        if not isinstance(content, str):
            own_images = [_read_image(part) for part in content if part.type == "image_url"]
            parts = [
                {"type": "text", "text": p.text} if p.type == "text" else {"type": "image"} for p in content
            ]
            content = parts if own_images else "\n".join(part.text for part in content)
            images += own_images
        read.append({"role": message.role, "content": content})
    if len(images) > MAX_IMAGES:
        raise InputError(f"`messages`: there are {len(images)} images, and the most is {MAX_IMAGES}.")
    return read, images


def _read_image(part: _Part) -> bytes:
    try:
        image = decode_inline(part.image_url.get("url", ""))
    except InputError as error:
        raise InputError(f"`image_url`: {error}") from None
    if image is None:
        raise InputError("`image_url`: the embedded engine fetches nothing. Give a base64 data: URL.")
    return image


def _parse(fields: dict[str, Any]) -> _Body:
    fields = {name: value for name, value in fields.items() if value is not None}
    try:
        return _Body.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        unknown = problem["type"] == "extra_forbidden"
        advice = "the embedded engine does not support it, but vLLM may" if unknown else problem["msg"]
        raise InputError(f"`{str(problem['loc'][0])[:100]}`: {advice}.") from None


def _event(data: dict[str, Any]) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()
