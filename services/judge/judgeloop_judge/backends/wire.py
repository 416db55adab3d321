"""Writes the request bodies of the Chat Completions and Responses APIs."""

from collections.abc import Mapping
from typing import Any

from judgeloop_common.images import data_url
from judgeloop_common.recipe.backends import OpenAIBackend
from judgeloop_judge.backends.base import CallContext, JudgePrompt
from judgeloop_judge.backends.dialect import Dialect
from judgeloop_judge.backends.logprobs import TOP_LOGPROBS
from judgeloop_judge.backends.urls import Route
from judgeloop_judge.schemas import as_sent

_EXPLICIT = {"mode": "explicit"}
_FIELDS_BY_HOST: dict[str, dict[str, Any]] = {
    # It would otherwise cut the middle out of a prompt that is too long for a small model.
    "openrouter.ai": {"plugins": [{"id": "context-compression", "enabled": False}]},
}


def request_body(
    config: OpenAIBackend,
    route: Route,
    dialect: Dialect,
    prompt: JudgePrompt,
    call: CallContext,
    *,
    on_flex: bool = False,
) -> dict[str, Any]:
    """Build a request. `extra_body` wins over the backend's settings, and those over the grader's defaults.

    A field whose value is None is left out.
    """
    chat = route.api == "chat"
    learnt_breakpoint = dialect.bills_cache_writes and dialect.takes("cache_breakpoint")
    wants_breakpoint = learnt_breakpoint if config.cache_breakpoint is None else config.cache_breakpoint
    has_breakpoint = wants_breakpoint and bool(prompt.shared and prompt.judged)
    messages = [
        {"role": "system", "content": prompt.system_message},
        {"role": "user", "content": _content(prompt, chat, has_breakpoint)},
    ]
    routes_by_key = route.is_openai_or_azure and prompt.shared and dialect.takes("prompt_cache_key")
    body: dict[str, Any] = {
        "model": route.model,
        # OpenAI and Azure would keep the texts, so there no error can talk us out of this.
        "store": False if route.is_openai_or_azure or dialect.takes("store") else None,
        "temperature": config.temperature,
        "service_tier": "flex" if on_flex else None,
        "prompt_cache_key": prompt.prefix_key if routes_by_key else None,
        "prompt_cache_options": _EXPLICIT if has_breakpoint else None,
        "chat_template_kwargs": None if config.thinking is None else {"enable_thinking": config.thinking},
    }
    output_format = _output_format(dialect, prompt, chat)
    if chat:
        has_new_limit = dialect.takes("max_completion_tokens")
        has_old_limit = not has_new_limit or (dialect.overran_limit and dialect.takes("max_tokens"))
        body |= {
            "messages": messages,
            "response_format": output_format,
            "max_completion_tokens": call.max_output_tokens if has_new_limit else None,
            "max_tokens": call.max_output_tokens if has_old_limit else None,
            "reasoning_effort": config.reasoning_effort,
        }
    else:
        body |= {
            "input": messages,
            "text": {"format": output_format} if output_format else None,
            "max_output_tokens": call.max_output_tokens,
            "reasoning": {"effort": config.reasoning_effort} if config.reasoning_effort else None,
        }
    if call.logprobs:
        body["top_logprobs"] = TOP_LOGPROBS
        body |= {"logprobs": True} if chat else {"include": ["message.output_text.logprobs"]}
    defaults = {**_FIELDS_BY_HOST.get(route.host, {}), **call.request_defaults}
    if not dialect.takes("temperature"):
        defaults.pop("temperature", None)
    given = {key: value for key, value in body.items() if value is not None}
    merged = {**defaults, **given, **config.extra_body}
    return {key: value for key, value in merged.items() if value is not None}


def _output_format(dialect: Dialect, prompt: JudgePrompt, chat: bool) -> dict[str, Any] | None:
    """Return the strictest form of output that the server takes."""
    if not dialect.takes_schema(prompt.schema):
        return {"type": "json_object"} if dialect.takes("json_object") else None
    strict = {"name": "verdict", "strict": True, "schema": as_sent(prompt.schema)}
    return {"type": "json_schema", **({"json_schema": strict} if chat else strict)}


def _content(prompt: JudgePrompt, chat: bool, has_breakpoint: bool) -> str | list[dict[str, Any]]:
    """Return the user's message, as plain text unless it needs parts."""
    if not (has_breakpoint or prompt.shared_images or prompt.judged_images):
        return "\n\n".join(filter(None, [prompt.shared, prompt.judged]))
    shared = _parts(prompt.shared and f"{prompt.shared}\n\n", prompt.shared_images, chat)
    if has_breakpoint:
        shared[-1]["prompt_cache_breakpoint"] = _EXPLICIT
    return shared + _parts(prompt.judged, prompt.judged_images, chat)


def _parts(text: str, images: Mapping[str, bytes], chat: bool) -> list[dict[str, Any]]:
    kind = "text" if chat else "input_text"
    parts: list[dict[str, Any]] = [{"type": kind, "text": text}] if text else []
    for caption, image in images.items():
        parts.append({"type": kind, "text": f"\n{caption}:\n"})
        if chat:
            parts.append({"type": "image_url", "image_url": {"url": data_url(image)}})
        else:
            parts.append({"type": "input_image", "image_url": data_url(image), "detail": "auto"})
    return parts
