"""Decides what a provider's error means: whose fault it is, and whether to ask again.

No provider has a class of its own. Their differences are the codes and phrases at the top of this file.
"""

import email.utils
import enum
import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from judgeloop_judge.grading import Rejected


def _any_of(*phrases: str) -> re.Pattern[str]:
    return re.compile("|".join(phrases), re.IGNORECASE)


_FILTER_CODES = {
    *("content_filter", "content_policy_violation", "image_content_policy_violation"),  # OpenAI, Azure
    *("invalid_prompt", "bio_policy", "cyber_policy", "misalignment_policy_violation"),  # OpenAI
    *("data_inspection_failed", "DataInspectionFailed"),  # DashScope
}
_FILTERED = _any_of(
    "content management policy",  # Azure, also through a gateway that drops the code
    "content safety check",  # Azure API Management
    "ContentPolicyViolation",  # LiteLLM
    "content filtering policy",  # Anthropic
    "PROHIBITED_CONTENT",  # Gemini
    "Content Exists Risk",  # DeepSeek
    "may contain inappropriate content",  # DashScope
    "violates usage guidelines",  # xAI
    "input was flagged",  # OpenRouter
)
_NO_CREDIT_CODES = {"billing_not_active", "credit_balance_exhausted", "budget_exceeded", "Arrearage"}
_NO_CREDIT = _any_of("credit balance is too low", "used all available credits")  # Anthropic, xAI
_TOO_LONG = _any_of(
    r"maximum (context|model|prompt) length",  # OpenAI, vLLM, DeepSeek, Mistral, OpenRouter, xAI
    r"context (window|size)|ContextWindowExceeded",  # llama.cpp, LiteLLM
    r"(longer than|exceeds) the (model's )?context length|exceeds the maximum allowed length",  # SGLang
    "prompt is too long|exceed context limit",  # Anthropic
    "exceeds the maximum number of tokens",  # Gemini
    "Range of input length",  # DashScope
)
_WRONG_KEY = _any_of("valid API key|API key not valid|Incorrect API key")  # Gemini and xAI say so in a 400
_WRONG_ROUTE = _any_of("api version", "Model Not Exist", "Invalid model", "not a valid model ID")
_NO_IMAGES = _any_of(
    "image_url is only supported",
    "not a multimodal model",
    "not support image|support image input|image input is not supported",
    "At most 0 image",
    "unknown variant `image_url`",
)
_BAD_OUTPUT = _any_of("json_validate_failed", "Generated JSON does not match")  # Groq checks afterwards
_BAD_IMAGE_CODE = re.compile(r"(^|_)image(_|$)")
_WAIT_IN_MESSAGE = re.compile(r"retry in (\d+(?:\.\d+)?)s")  # Gemini sends no Retry-After
_INPUT = re.compile(r"input|prompt|messages")
_PROMPT_PARAMETERS = {"", "None", "messages", "input", "prompt", "input_tokens", "input_text"}

OUT_OF_ROOM = "ran out of output tokens before its JSON was complete. Raise max_output_tokens."
TEXT_ONLY = "Use a model that reads images, or set judge.show_images: false to grade without them."


class FaultKind(enum.Enum):
    """The ways in which an attempt can go wrong. The values label the `calls_total` metric."""

    THROTTLED = "throttled"
    """The endpoint asks us to slow down."""
    OUTAGE = "outage"
    """The endpoint could not be reached, or said that it is down."""
    LOST = "lost"
    """The endpoint took the call and then timed out or broke, which the response may have caused."""
    MALFORMED = "malformed"
    """The model's output is cut off, or does not conform to the schema."""
    CUT = "cut"
    """The server shortened the prompt to fit its context, so the verdict is on another text."""
    DENIED = "denied"
    """This endpoint will take no call, as with a wrong key or model. Another endpoint may."""
    NO_CREDIT = "no_credit"
    """The account has no credit. Unlike another denial, this is believed the first time."""
    NO_QUOTA = "no_quota"
    """OpenAI means an empty account by `insufficient_quota`, and DashScope a throttle."""
    MISCONFIGURED = "misconfigured"
    """A setting is wrong, on any endpoint."""
    REFUSED = "refused"
    """This call was refused for a reason that we do not know."""
    FLEX_UNAVAILABLE = "flex_unavailable"
    """The flex tier refused the call, or did not answer in time. The standard tier is asked next."""
    FULL = "full"
    """The endpoint takes no more calls at once. The call goes again as soon as another has ended."""


class Fault(Exception):
    """One attempt went wrong."""

    def __init__(self, kind: FaultKind, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after


class _Error(NamedTuple):
    """The fields of an error reply, each empty if the provider left it out."""

    code: str
    type: str
    parameter: str
    message: str


def classify(status: int, body: Any, headers: Mapping[str, str]) -> Fault | Rejected:
    """Return the exception for an error reply. `body` is its JSON, or else its text."""
    error = _read_error(body)
    names, message = {error.code, error.type}, error.message
    said = f"answered {status}: {message or 'no error message'}"
    wait = retry_after(headers)

    # A validation error can quote the prompt, whose words must not decide anything.
    is_filtered = status != 422 and _FILTERED.search(message)
    if _FILTER_CODES & names or is_filtered:
        return Rejected("content_filter", said)
    if status in (402, 403) and wait is not None:  # a gateway's quota, or credit held by calls in flight
        return Fault(FaultKind.THROTTLED, said, wait)
    is_spent = _NO_CREDIT_CODES & names or error.code.endswith("_spend_limit_exceeded")
    if status == 402 or is_spent or (status != 422 and _NO_CREDIT.search(message)):
        return Fault(FaultKind.NO_CREDIT, f"has no credit left. It {said}")
    if "insufficient_quota" in names:
        return Fault(FaultKind.NO_QUOTA, said, wait)
    if status in (401, 403) or (status == 400 and _WRONG_KEY.search(message)):
        return Fault(FaultKind.DENIED, f"refused access. Check the key, or the Entra role. It {said}")
    if status == 429 and message.startswith("Request too large"):
        return Fault(FaultKind.MISCONFIGURED, f"{said} Lower max_output_tokens, or raise the quota.")
    if status in (429, 498) or error.code == "rate_limit_exceeded":
        named = _WAIT_IN_MESSAGE.search(message)
        return Fault(FaultKind.THROTTLED, said, float(named[1]) if named and wait is None else wait)
    if _NO_IMAGES.search(message):  # whatever the status, since some servers call it a 500
        return Fault(FaultKind.MISCONFIGURED, f"takes no images. {TEXT_ONLY} It {said}")
    # Responses reports these in a 200.
    if error.code == "context_length_exceeded":
        return Rejected("too_long", said)
    if _BAD_IMAGE_CODE.search(error.code):
        return Fault(FaultKind.REFUSED, said)
    if status == 200 and re.fullmatch(r"[45]\d\d", error.code):  # OpenRouter's status comes in the body
        return classify(int(error.code), body, headers)
    if status in (200, 408, 409) or status >= 500:
        return Fault(FaultKind.LOST if status in (408, 500, 504) else FaultKind.OUTAGE, said, wait)
    if status in (404, 405) or status < 400 or (status != 422 and _WRONG_ROUTE.search(message)):
        return Fault(FaultKind.DENIED, f"{said} Check the backend's url, model and api.")
    return _bad_request(status, error, said)


def _read_error(body: Any) -> _Error:
    """Find the error in any provider's envelope."""
    if isinstance(body, list) and body:  # Gemini
        body = body[0]
    if isinstance(body, str):  # a proxy's page
        return _Error("", "", "", re.sub(r"<[^<>]*>", " ", body[:10_000]).strip())
    error = (body.get("error") or body) if isinstance(body, dict) else {}
    if not isinstance(error, dict):
        error = {"message": error}
    message = _as_text(error.get("message") or error.get("detail"))
    metadata = error.get("metadata")
    if isinstance(metadata, dict) and metadata.get("raw"):  # OpenRouter, of the provider behind it
        message = f"{message}: {_as_text(metadata['raw'])}"
    code, kind, parameter = (str(error.get(key) or "") for key in ("code", "type", "param"))
    return _Error(code, kind, parameter, message)


def _as_text(message: Any) -> str:
    return message if isinstance(message, str) else json.dumps(message) if message else ""


def _bad_request(status: int, error: _Error, said: str) -> Fault | Rejected:
    if error.message.startswith("Could not finish the message"):
        return Fault(FaultKind.MALFORMED, OUT_OF_ROOM)
    if _BAD_OUTPUT.search(f"{error.code} {error.message}"):
        return Fault(FaultKind.MALFORMED, said)
    if status == 413 or error.code == "string_above_max_length":
        return Rejected("too_long", said)
    overflow = error.parameter == "input_tokens" or _TOO_LONG.search(error.message)
    is_about_a_setting = error.parameter.partition("[")[0] not in _PROMPT_PARAMETERS
    # vLLM may name the output budget when it is the input that leaves no room for it.
    if is_about_a_setting and not (overflow and _INPUT.search(error.message)):
        advice = f"refused `{error.parameter}`. Change or remove that setting."
        return Fault(FaultKind.MISCONFIGURED, f"{advice} It {said}")
    return Rejected("too_long", said) if overflow else Fault(FaultKind.REFUSED, said)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds that the provider asks us to wait, if it says."""
    for name, scale in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            seconds = float(headers[name]) * scale
            if 0 <= seconds < math.inf:
                return seconds
    with suppress(KeyError, ValueError):
        return max(0, email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
