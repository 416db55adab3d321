"""How each provider differs, for the loopback provider: `provider.profile = PROFILES["gemini"]`.

Envelopes, codes and the phrases that a client must match are as the providers document them, or as their
users have recorded them. The rest of each message is ours.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tests.support.provider import Reply, completion, error

INVALID = "invalid_request_error"
APIM_HEADER = "Ocp-Apim-Subscription-Key"


@dataclass(frozen=True)
class Profile:
    """Each reply is a `Reply` or a function of the request. A server that has no such reply has None."""

    wrong_key: Reply
    too_long: Reply | None
    blocked: Reply | Callable | None = None
    throttled: Reply | None = None
    no_credit: Reply | None = None
    refuse: Callable = lambda request: None
    """Returns the reply to a request with something that this server does not take."""
    reshape: Callable = lambda request, body: None
    """Changes the body of a good reply into this server's form."""
    key_header: str | None = None

    def check(self, request, key):
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        offered = request.headers.get(self.key_header.lower()) if self.key_header else bearer
        return self.wrong_key if key and offered != key else self.refuse(request)


def finishing(reason):
    return lambda request: completion(request, choices=[{"index": 0, "finish_reason": reason}])


def format_of(request):
    return request.body.get("response_format", {}).get("type")


def gemini(code, status, message):
    return Reply(code, [{"error": {"code": code, "message": message, "status": status}}])


def xai(status, message):
    return Reply(status, {"code": "Client specified an invalid argument", "error": message})


def flat(status, message, **fields):
    return Reply(status, {"object": "error", "message": message, "param": None, "code": None} | fields)


def litellm(status, message, kind=None):
    return error(status, message, type=kind, param=None, code=str(status))


def _openai_refuses(request):
    if "max_tokens" in request.body:
        return error(400, "Use max_completion_tokens", param="max_tokens", code="unsupported_parameter")
    return None


def _anthropic_refuses(request):
    if format_of(request) == "json_object":
        return error(400, "response_format.type: Input should be 'json_schema'", type=INVALID)
    if format_of(request) and len(request.schema["properties"]) > 16:
        return error(400, "The compiled grammar is too large.", type=INVALID)
    return None


def _gemini_refuses(request):
    for name in request.body.keys() & {"store", "prompt_cache_key", "chat_template_kwargs"}:
        return gemini(400, "INVALID_ARGUMENT", f'Invalid JSON payload received. Unknown name "{name}".')
    return None


def _deepseek_refuses(request):
    if format_of(request) == "json_schema":
        return error(400, "This response_format type is unavailable now", type=INVALID, code=INVALID)
    return None


def _dashscope_refuses(request):
    if format_of(request) and "json" not in "".join(request.messages).lower():
        return error(400, "'messages' must contain the word 'json'", code="invalid_parameter_error")
    return None


def _mistral_refuses(request):
    extra = [name for name in ("store", "max_completion_tokens") if name in request.body]
    detail = [{"type": "extra_forbidden", "loc": ["body", name], "msg": "Not permitted"} for name in extra]
    return flat(422, {"detail": detail}, type=INVALID) if extra else None


def _reasoning_only_in_the_total(request, body):
    body["usage"]["total_tokens"] += 300


def _content_in_parts(request, body):
    message = body["choices"][0]["message"]
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "{}"}]}
    message["content"] = [thinking, {"type": "text", "text": message["content"]}]


def _cut_to_4096(request, body):
    body["system_fingerprint"] = "fp_ollama"
    usage = body["usage"]
    usage["prompt_tokens"] = min(usage["prompt_tokens"], 4096)
    usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]


_OPENAI_TOO_LONG = error(400, "Too long", param="messages", code="context_length_exceeded")
_NO_QUOTA = {"type": "insufficient_quota", "code": "insufficient_quota"}

PROFILES = {
    "openai": Profile(
        wrong_key=error(401, "Incorrect API key provided: sk-wro*******0000", code="invalid_api_key"),
        too_long=_OPENAI_TOO_LONG,
        blocked=error(400, "Flagged for possible risk", type=INVALID, code="cyber_policy"),
        throttled=error(429, "Rate limit reached", type="tokens", code="rate_limit_exceeded"),
        no_credit=error(429, "No credit", type="insufficient_quota", code="credit_balance_exhausted"),
        refuse=_openai_refuses,
    ),
    "azure": Profile(
        wrong_key=error(401, "Access denied due to invalid subscription key", code="401"),
        too_long=_OPENAI_TOO_LONG,
        blocked=error(400, "Filtered", param="prompt", code="content_filter"),
        throttled=error(429, "Over the limit", code="RateLimitReached"),
        refuse=_openai_refuses,
    ),
    "azure api management": Profile(
        wrong_key=Reply(
            401,
            {"statusCode": 401, "message": "Access denied due to missing subscription key."},
            {"www-authenticate": f'AzureApiManagementKey realm="here",name="{APIM_HEADER}",type="header"'},
        ),
        too_long=_OPENAI_TOO_LONG,
        blocked=Reply(403, {"statusCode": 403, "message": "Request failed content safety check."}),
        throttled=Reply(
            403, {"statusCode": 403, "message": "Out of call volume quota."}, {"retry-after": "2"}
        ),
        refuse=_openai_refuses,
        key_header=APIM_HEADER,
    ),
    "anthropic": Profile(
        wrong_key=error(401, "Invalid Anthropic API Key", type=INVALID, code="authentication_error"),
        too_long=error(400, "prompt is too long: 9 tokens > 8 maximum", type=INVALID, code=INVALID),
        blocked=error(400, "Output blocked by content filtering policy", type=INVALID, code=INVALID),
        throttled=error(529, "Overloaded", type="overloaded_error"),
        no_credit=error(400, "Your credit balance is too low for the API.", type=INVALID, code=INVALID),
        refuse=_anthropic_refuses,
    ),
    "gemini": Profile(
        wrong_key=gemini(400, "INVALID_ARGUMENT", "Please pass a valid API key"),
        too_long=gemini(
            400, "INVALID_ARGUMENT", "The input exceeds the maximum number of tokens allowed (8)."
        ),
        blocked=finishing("content_filter: PROHIBITED_CONTENT"),
        throttled=gemini(429, "RESOURCE_EXHAUSTED", "Over your quota, check billing. Please retry in 2.5s."),
        refuse=_gemini_refuses,
        reshape=_reasoning_only_in_the_total,
    ),
    "deepseek": Profile(
        wrong_key=error(401, "Authentication Fails, Your api key: ****0000 is invalid", code=INVALID),
        too_long=error(400, "This model's maximum context length is 8 tokens.", type=INVALID, code=INVALID),
        blocked=error(400, "Content Exists Risk", type=INVALID, param=None, code=INVALID),
        throttled=finishing("insufficient_system_resource"),
        no_credit=error(402, "Insufficient Balance", type="unknown_error", code=INVALID),
        refuse=_deepseek_refuses,
    ),
    "dashscope": Profile(
        wrong_key=error(401, "Incorrect API key provided.", type=INVALID, code="invalid_api_key"),
        too_long=error(400, "Range of input length should be [1, 8]", code="invalid_parameter_error"),
        blocked=error(400, "It did not pass.", type="data_inspection_failed", code="data_inspection_failed"),
        throttled=error(429, "You exceeded your current quota: error-code#token-limit", **_NO_QUOTA),
        no_credit=error(400, "The account is overdue.", type="Arrearage", code="Arrearage"),
        refuse=_dashscope_refuses,
    ),
    "mistral": Profile(
        wrong_key=Reply(401, {"detail": "Unauthorized"}),
        too_long=flat(400, "Prompt contains 9 tokens, too large for model with 8 maximum context length"),
        throttled=flat(429, "Service tier capacity exceeded for this model.", code="3505"),
        refuse=_mistral_refuses,
        reshape=_content_in_parts,
    ),
    "xai": Profile(
        wrong_key=xai(400, "Incorrect API key provided: sk***00."),
        too_long=xai(400, "This model's maximum prompt length is 8 but the request contains 9 tokens."),
        blocked=xai(403, "Content violates usage guidelines. Failed check: SAFETY_CHECK_TYPE_BIO"),
        throttled=xai(429, "Too many requests for the team."),
        no_credit=xai(429, "Your team has either used all available credits or reached its spending limit."),
        reshape=_reasoning_only_in_the_total,
    ),
    "openrouter": Profile(
        wrong_key=error(401, "No auth credentials found", code=401),
        too_long=error(400, "This endpoint's maximum context length is 8 tokens.", code=400),
        blocked=error(
            403, 'Your input was flagged for "violence"', code=403, metadata={"reasons": ["violence"]}
        ),
        throttled=error(200, "Provider returned error", code=429, metadata={"raw": "rate-limited upstream"}),
        no_credit=error(402, "Insufficient credits", code=402),
    ),
    "litellm": Profile(
        wrong_key=litellm(
            401, "Authentication Error. Received API Key = sk-...0000", "token_not_found_in_db"
        ),
        too_long=litellm(400, "litellm.ContextWindowExceededError: litellm.BadRequestError: it is too long"),
        blocked=litellm(400, "litellm.BadRequestError: litellm.ContentPolicyViolationError: filtered"),
        throttled=litellm(429, "litellm.RateLimitError: no deployments available", "throttling_error"),
        no_credit=litellm(422, "Budget has been exceeded!", "budget_exceeded"),
    ),
    "ollama": Profile(
        wrong_key=Reply(401, {"error": "unauthorized"}),
        too_long=None,
        throttled=error(503, "server busy, please try again", type="api_error"),
        reshape=_cut_to_4096,
    ),
    "llama.cpp": Profile(
        wrong_key=error(401, "Invalid API Key", type="authentication_error", code=401),
        too_long=error(400, "request exceeds the available context size", type="exceed_context_size_error"),
        throttled=error(503, "Loading model", type="unavailable_error", code=503),
    ),
    "sglang": Profile(
        wrong_key=Reply(401, {"error": "Unauthorized"}),
        too_long=flat(400, "The input (9 tokens) is longer than the model's context length (8 tokens)."),
        throttled=flat(503, "The request queue is full."),
    ),
}
