"""A model provider on loopback that speaks the Chat Completions and Responses APIs, and their faults.

    with Provider(latency=2.0) as provider:
        ...  # backend: {url: provider.url, model: any}

It checks requests as strictly as Azure does, or as the `profile` of another server in profiles.py. Its
default output fits the request's format and depends only on the last message. `script` holds replies to give
first, and `reply` decides all the others.
"""

import asyncio
import base64
import hashlib
import inspect
import json
import math
import random
import re
import socket
import threading
import time
from collections import deque
from dataclasses import dataclass, field

from aiohttp import web

_ROUTE = re.compile(r"(/v1|/openai)/responses$|(/v1|/openai/deployments/[^/]+)/chat/completions$")
_UNSUPPORTED_KEYWORDS = {"minimum", "maximum", "pattern", "format", "minItems", "maxItems", "maxLength"}
_IMAGE_TYPES = {
    f"data:image/{name};base64": start
    for name, start in {"png": b"\x89PNG", "jpeg": b"\xff\xd8", "webp": b"RIFF", "gif": b"GIF8"}.items()
}


@dataclass
class Request:
    path: str
    query: dict
    headers: dict
    body: dict

    @property
    def chat(self):
        return self.path.endswith("/chat/completions")

    @property
    def messages(self):
        """The text of each message."""
        contents = [message["content"] for message in self.body["messages" if self.chat else "input"]]
        return [c if isinstance(c, str) else "".join(part.get("text", "") for part in c) for c in contents]

    @property
    def parts(self):
        contents = [message["content"] for message in self.body["messages" if self.chat else "input"]]
        return [part for content in contents if not isinstance(content, str) for part in content]

    @property
    def image_urls(self):
        urls = [part["image_url"] for part in self.parts if "image_url" in part]
        return [url["url"] for url in urls] if self.chat else urls

    @property
    def images(self):
        """The files, in order."""
        return [base64.b64decode(url.partition(",")[2], validate=True) for url in self.image_urls]

    @property
    def text(self):
        return self.messages[-1]

    @property
    def format(self):
        asked = (
            self.body.get("response_format", {}) if self.chat else self.body.get("text", {}).get("format", {})
        )
        return asked.get("json_schema", asked)

    @property
    def schema(self):
        """The schema that was sent, or else what a model would make of the system message."""
        return self.format.get("schema") or _stated_format(self.messages[0])

    def output(self):
        """A valid output that depends only on the last message."""
        rng = random.Random(hashlib.sha256(self.text.encode()).digest())
        return _invent(self.schema, self.schema, rng, items=len(re.findall(r"(?m)^item_\d+: ", self.text)))


@dataclass
class Reply:
    """A string is sent as HTML, and all else as JSON. `manner` may be "silence", "drip" or "cut"."""

    status: int = 200
    body: dict | list | str = ""
    headers: dict = field(default_factory=dict)
    manner: str = "whole"

    def encoded(self):
        """Return the headers and the bytes of the body."""
        is_json = not isinstance(self.body, str)
        data = (json.dumps(self.body) if is_json else self.body).encode()
        return {"content-type": "application/json" if is_json else "text/html"} | self.headers, data


def error(status, message, headers=None, **fields):
    return Reply(status, {"error": {"message": message, **fields}}, headers or {})


def completion(request, content=None, **fragment):
    """A 200 that says `content` (an output, or raw text), with `fragment` in place of its own fields."""
    text = content if isinstance(content, str) else json.dumps(content or request.output())
    read, written = sum(map(len, request.messages)) // 4, len(text) // 4
    if request.chat:
        message = {"role": "assistant", "content": text, "refusal": None}
        body = {
            "object": "chat.completion",
            "choices": [{"index": 0, "finish_reason": "stop", "message": message}],
            "usage": {"prompt_tokens": read, "completion_tokens": written, "prompt_tokens_details": None},
        }
    else:
        message = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
        body = {
            "object": "response",
            "status": "completed",
            "error": None,
            "incomplete_details": None,
            "output": [{"type": "reasoning", "id": "rs_1", "summary": []}, message],
            "usage": {"input_tokens": read, "output_tokens": written, "input_tokens_details": {}},
        }
    body["usage"]["total_tokens"] = read + written
    return Reply(200, {"id": "reply_1", "model": request.body["model"], "created": 0} | body | fragment)


def with_logprobs(request, output, chances):
    """A 200 with logprobs. `chances` has the probabilities for each choice in `output`, in order.

    Tokens are cut as a real tokenizer cuts them, so that a choice's token begins with its quote or space.
    """
    remaining, tokens = iter(chances), []
    pieces = re.split(r'((?<="rating":) \d+|(?<="holds": )"\w+|(?<="better": )"\w+)', json.dumps(output))
    for place, piece in enumerate(pieces):
        others = {f"{piece[0]}{choice}": p for choice, p in next(remaining).items()} if place % 2 else {}
        top = [_token(text, p) for text, p in (others or {piece: 1}).items() if p > 0]
        tokens.append(_token(piece, others.get(piece) or 1e-9 if others else 1) | {"top_logprobs": top})
    reply = completion(request, output)
    if request.chat and request.body.get("logprobs"):
        reply.body["choices"][0]["logprobs"] = {"content": tokens, "refusal": None}
    elif "message.output_text.logprobs" in request.body.get("include", ()):
        reply.body["output"][-1]["content"][0]["logprobs"] = tokens
    return reply


def _token(text, probability):
    return {"token": text, "logprob": math.log(probability), "bytes": list(text.encode())}


class Provider:
    """Every attribute may be changed while it runs.

    `reply(request)`, plain or async, returns a `Reply`, an output, raw text, or None for the default.
    `latency` is seconds, or a function of the request. `requests_per_second` is a quota in windows of a
    second, and `max_in_flight` one on concurrency. With `record` off, `requests` stays empty.
    With `vision` off, the model reads only text. `models` is the list at /v1/models, if it has one.
    """

    def __init__(
        self, latency=0.0, *, reply=None, key=None, requests_per_second=None, max_in_flight=None, record=True
    ):
        self.latency, self.reply, self.key, self.record = latency, reply, key, record
        self.requests_per_second, self.max_in_flight = requests_per_second, max_in_flight
        self.vision = True
        self.profile = None
        self.models = None
        self.script = deque()
        self.requests = []
        self.calls = self.refused = self.abandoned = self.in_flight = self.peak_in_flight = 0
        self._window, self._in_window = 0, 0

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.root = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.url = f"{self.root}/v1"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._run(self._start(listener))
        return self

    def __exit__(self, *_):
        self._run(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start(self, listener):
        app = web.Application(client_max_size=2**26)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_post("/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.SockSite(self._runner, listener, backlog=4096).start()

    async def _list_models(self, http):
        is_known = not self.key or http.headers.get("authorization") == f"Bearer {self.key}"
        listed = Reply(200, {"object": "list", "data": self.models})
        return await _send(http, listed if self.models and is_known else error(404, "Resource not found"))

    async def _handle(self, http):
        headers = {name.lower(): value for name, value in http.headers.items()}
        request = Request(http.path, dict(http.query), headers, await http.json())
        return await self._answer(request, lambda reply: _send(http, reply))

    async def _answer(self, request, send):
        self.calls += 1
        if self.record:
            self.requests.append(request)
        if refusal := self._check(request) or self._throttle():
            return await send(refusal)
        self.in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
        try:
            reply = self.script.popleft() if self.script else self.reply
            await asyncio.sleep(self.latency(request) if callable(self.latency) else self.latency)
            reply = reply(request) if callable(reply) else reply
            reply = await reply if inspect.isawaitable(reply) else reply
            if not isinstance(reply, Reply):
                reply = completion(request, reply)
                if self.profile:
                    self.profile.reshape(request, reply.body)
            return await send(reply)
        except asyncio.CancelledError:
            self.abandoned += 1
            raise
        finally:
            self.in_flight -= 1

    def _check(self, request):
        if self.profile:
            return self.profile.check(request, self.key)
        dated = "/openai/" in request.path and "/v1/" not in request.path
        if not _ROUTE.search(request.path) or (dated and "api-version" not in request.query):
            return error(404, "Resource not found", code="404")
        if not dated and request.query.get("api-version", "v")[0].isdigit():
            return error(400, "API version not supported", code="BadRequest")
        offered = request.headers.get("api-key") or request.headers.get("authorization", "")[len("Bearer ") :]
        if self.key and offered != self.key:
            return error(401, f"Incorrect API key provided: {offered}", code="invalid_api_key")
        if "max_tokens" in request.body:
            return error(400, "Use max_completion_tokens", param="max_tokens", code="unsupported_parameter")
        if request.body.get("max_output_tokens", 16) < 16:
            return error(400, "Below 16", param="max_output_tokens", code="integer_below_min_value")
        is_strict = request.format.get("strict") and 0 < _count_properties(request.schema) <= 100
        if "schema" in request.format and not is_strict:
            return error(400, "Invalid schema", param="text.format.schema", code="invalid_json_schema")
        return self._check_parts(request)

    def _check_parts(self, request):
        text, image = ("text", "image_url") if request.chat else ("input_text", "input_image")
        for part in request.parts:
            if part["type"] not in (text, image):
                return error(400, f"Invalid value: '{part['type']}'", param="messages", code="invalid_value")
            if part["type"] == image and isinstance(part["image_url"], dict) != request.chat:
                return error(400, "Invalid type for image_url", param="messages", code="invalid_type")
            if part["type"] == image and not self.vision:
                message = "Invalid content type. image_url is only supported by certain models."
                return error(400, message, param="messages.[1].content.[1].type", code=None)
        for url, file in zip(request.image_urls, request.images, strict=True):
            if not file.startswith(_IMAGE_TYPES.get(url.partition(",")[0], ())):
                return error(400, "You uploaded an unsupported image.", code="invalid_image_format")
        return None

    def _throttle(self):
        now = time.monotonic()
        if int(now) != self._window:
            self._window, self._in_window = int(now), 0
        if self.requests_per_second and self._in_window >= self.requests_per_second:
            headers = {"retry-after-ms": str(int((self._window + 1 - now) * 1000) + 1), "retry-after": "1"}
        elif self.max_in_flight and self.in_flight >= self.max_in_flight:
            headers = {}
        else:
            self._in_window += 1
            return None
        self.refused += 1
        return error(429, "Rate limit reached", headers, type="requests", code="rate_limit_exceeded")


async def _send(http, reply):
    headers, data = reply.encoded()
    if reply.manner == "whole":
        return web.Response(status=reply.status, body=data, headers=headers)
    if reply.manner == "silence":
        await asyncio.Event().wait()
    response = web.StreamResponse(status=reply.status, headers=headers | {"content-length": str(len(data))})
    await response.prepare(http)
    if reply.manner == "cut":
        await response.write(data[: len(data) // 2])
        http.transport.close()
        return response
    for byte in data:
        await response.write(bytes([byte]))
        await asyncio.sleep(0.05)
    return response


def _stated_format(instructions):
    """Read the form of the verdict from the words that describe it."""

    def field(match):
        if span := re.search(r"from (\d+) to (\d+)", match[1]):
            return json.dumps([{"enum": list(range(int(span[1]), int(span[2]) + 1))}])
        if choices := re.findall(r'"(\w+)"', match[1]):
            return json.dumps([{"enum": choices}])
        return json.dumps([{"type": "string" if match[1] == "text" else "integer"}])

    def schema(form):
        if isinstance(form, list):
            return form[0]
        return {"type": "object", "properties": {name: schema(inner) for name, inner in form.items()}}

    form = json.loads(re.sub(r"<([^<>]+)>", field, re.findall(r"(?m)\{.*\}$", instructions)[-1]))
    for kind, last in re.findall(r"for each of (\w+)_1 to \w+_(\d+)", instructions):
        form |= {f"{kind}_{number}": form[f"{kind}_1"] for number in range(2, int(last) + 1)}
    return schema(form)


def _invent(schema, root, rng, items):
    if "$ref" in schema:
        schema = root["$defs"][schema["$ref"].rpartition("/")[2]]
    if "enum" in schema:
        return rng.choice(schema["enum"])
    if schema["type"] == "object":
        return {name: _invent(part, root, rng, items) for name, part in schema["properties"].items()}
    if schema["type"] == "integer":
        return rng.randint(0, items)
    return "It reads that way."


def _count_properties(schema):
    """Far too many if the schema is not strict."""
    parts = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    loose = schema.get("type") == "object" and (
        schema.get("additionalProperties") is not False or schema["required"] != list(schema["properties"])
    )
    if loose or _UNSUPPORTED_KEYWORDS & schema.keys():
        return 1000
    return len(schema.get("properties", {})) + sum(map(_count_properties, parts))
