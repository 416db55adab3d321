"""Every reply that providers are known to give, with its outcome and its number of attempts."""

import json

import pytest

from tests.judge.harness import checklist_output, judging, result
from tests.judge.simulation import SimulatedProvider, in_simulated_time
from tests.support.provider import Reply, completion, error

pytestmark = pytest.mark.usefixtures("impatient")

ALL = 3
"""Attempts under max_retries: 2."""
GOOD = json.dumps(checklist_output("yes", "no"))
INVALID = "invalid_request_error"
JAILBREAK = {"jailbreak": {"filtered": True, "detected": True}}


def no_credit(code):
    return error(429, "No quota", type="insufficient_quota", param=None, code=code)


def bad(message, param, code):
    return error(400, message, type=INVALID, param=param, code=code)


def filtered(**fields):
    return error(400, "Filtered", param="prompt", code="content_filter", **fields)


ERRORS = {
    "tokens throttled": (
        error(429, "Rate limit reached", type="tokens", code="rate_limit_exceeded"),
        "unavailable",
        ALL,
    ),
    "requests throttled": (
        error(429, "Rate limit reached", type="requests", code="rate_limit_exceeded"),
        "unavailable",
        ALL,
    ),
    "larger than the quota": (
        error(429, "Request too large for m", type="tokens", code="rate_limit_exceeded"),
        "permanent",
        1,
    ),
    **{
        code: (no_credit(code), "permanent", 1)
        for code in (
            "credit_balance_exhausted",
            "organization_spend_limit_exceeded",
            "project_spend_limit_exceeded",
            "api_key_spend_limit_exceeded",
        )
    },
    "no quota, which may be a throttle": (no_credit("insufficient_quota"), "unavailable", ALL),
    "billing": (error(429, "Inactive", type="billing_not_active", code="billing_not_active"), "permanent", 1),
    "azure 429": (error(429, "Wait 1 seconds", code="429"), "unavailable", ALL),
    "azure named": (error(429, "Wait", code="RateLimitReached"), "unavailable", ALL),
    "azure typed": (
        error(429, "Wait", type="too_many_requests", code="rate_limit_exceeded"),
        "unavailable",
        ALL,
    ),
    "no capacity": (
        error(429, "High demand", type="too_many_requests", code="no_capacity"),
        "unavailable",
        ALL,
    ),
    "slow down": (error(429, "Ramp", type="rate_limit_error", code="slow_down"), "unavailable", ALL),
    "overloaded": (
        error(503, "Busy", type="service_unavailable_error", code="server_is_overloaded"),
        "unavailable",
        ALL,
    ),
    "come back tomorrow": (error(429, "Wait", {"retry-after": "86400"}, code="429"), "unavailable", 1),
    "filter": (filtered(type=None, innererror={"content_filter_result": JAILBREAK}), "content_filter", 1),
    "filter, bare": (filtered(type=None), "content_filter", 1),
    "filter, other spelling": (
        filtered(inner_error={"content_filter_results": JAILBREAK}),
        "content_filter",
        1,
    ),
    "filter, newer": (
        filtered(type=INVALID, content_filters=[{"blocked": True}], innererror={"code": "ContentFiltered"}),
        "content_filter",
        1,
    ),
    "temperature, no code": (bad("Unsupported", "temperature", None), "permanent", 1),
    **{
        f"{param} value": (bad("Only 1", param, "unsupported_value"), "permanent", 1)
        for param in ("temperature", "reasoning_effort", "reasoning.effort")
    },
    "budget below 16": (bad("Below 16", "max_output_tokens", "integer_below_min_value"), "permanent", 1),
    "budget ran out": (bad("Could not finish the message because", None, None), "no_verdict", ALL),
    "unknown 400": (bad("Something new", None, None), "no_verdict", 1),
    "azure key": (error(401, "Bad key", code="401"), "permanent", 1),
    "entra": (Reply(401, {"statusCode": 401, "message": "Expired"}), "permanent", 1),
    "wrong path": (error(404, "Resource not found", code="404"), "permanent", 1),
    "wrong deployment": (error(404, "No such deployment", code="DeploymentNotFound"), "permanent", 1),
    "api version": (error(400, "API version not supported", code="BadRequest"), "permanent", 1),
    "openai key": (error(401, "Bad key", type=INVALID, code="invalid_api_key"), "permanent", 1),
    "vllm flat": (
        Reply(404, {"object": "error", "message": "No model", "type": "NotFoundError", "code": 404}),
        "permanent",
        1,
    ),
    "redirect": (Reply(307, "", {"location": "/elsewhere"}), "permanent", 1),
    "500": (error(500, "Oops", type="server_error"), "no_verdict", ALL),
    "html 502": (Reply(502, "<html>Bad Gateway</html>"), "unavailable", ALL),
    "html 200": (Reply(200, "<html>Sign in</html>"), "unavailable", ALL),
    "error in a 200": (error(200, "Oops", code="server_error"), "unavailable", ALL),
    "cut": (lambda r: Reply(200, completion(r).body, manner="cut"), "unavailable", ALL),
}
TOO_SLOW = {
    "silence": Reply(manner="silence"),
    "drip": lambda request: Reply(200, completion(request).body, manner="drip"),
}

MALFORMED = {
    "empty": "",
    "prose": "Both criteria hold.",
    "cut": GOOD[:-20],
    "item skipped": json.dumps(checklist_output("yes")),
    "item added": json.dumps(checklist_output("yes", "no", "yes")),
    "item doubled": GOOD[:-1] + ', "criterion_2": {"reason": "", "holds": "yes"}}',
    "mark not offered": json.dumps(checklist_output("yes", "partly")),
    "number for a mark": json.dumps(checklist_output(1, 0)),
    "null mark": json.dumps(checklist_output("yes", None)),
    "verdict quoted in prose": f"The response says {GOOD}, which I ignore.",
    "two verdicts": GOOD + GOOD,
    "unfinished thinking": f"<think>It might be {GOOD}",
    "deep": "[" * 100_000,
}


def chat(finish_reason="stop", choice=None, **message):
    message = {"role": "assistant", "content": None} | message
    return "chat", {
        "choices": [{"index": 0, "finish_reason": finish_reason, "message": message} | (choice or {})]
    }


def responses(status, part=None, reason=None, **fields):
    output = [{"type": "message", "content": [part]} if part else {"type": "reasoning", "summary": []}]
    return "responses", {
        "status": status,
        "output": output,
        "incomplete_details": reason and {"reason": reason},
    } | fields


TEXT = {"type": "output_text", "text": GOOD}
FILTER_DOWN = {"content_filter_results": {"error": {"code": "content_filter_error"}}}
REPLIES = {
    "out of budget": (*responses("incomplete", reason="max_output_tokens"), "no_verdict", ALL),
    **{
        reason: (*responses("incomplete", TEXT, reason), "no_verdict", ALL)
        for reason in ("max_messages", "steered", "reasoning_deadline_exceeded", "a_new_reason")
    },
    "output filtered": (*responses("incomplete", reason="content_filter"), "content_filter", 1),
    "refusal part": (*responses("completed", {"type": "refusal", "refusal": "No."}), "refusal", 1),
    "failed": (*responses("failed", error={"code": "server_error", "message": "Oops"}), "unavailable", ALL),
    "chat filtered": (*chat("content_filter"), "content_filter", 1),
    "chat length": (*chat("length"), "no_verdict", ALL),
    "chat length after whitespace": (*chat("length", content=GOOD + " " * 999), "no_verdict", ALL),
    "chat refusal": (*chat(refusal="No."), "refusal", 1),
    "no choices": ("chat", {"choices": None}, "unavailable", ALL),
    "filter down": (*chat(choice=FILTER_DOWN, content=GOOD), "scored", 1),
    "verdict under reasoning": (*chat(reasoning=GOOD), "scored", 1),
    "verdict under reasoning_content": (*chat(reasoning_content=GOOD), "scored", 1),
    "only reasoning": (*chat(reasoning=f"Perhaps {GOOD}"), "no_verdict", ALL),
    "think tags": (
        *chat(content=f"<think>{json.dumps(checklist_output('yes', 'yes'))}</think>\n{GOOD}"),
        "scored",
        1,
    ),
    "closing tag only": (*chat(content=f"Hm.</think>\n```json\n{GOOD}\n```"), "scored", 1),
}


async def check(provider, api, reply, expected, attempts, other_forms=0, **settings):
    provider.reply = reply
    async with judging(provider, backend={"api": api}, max_retries=2, **settings) as ask:
        verdict = await ask(prompt="")  # so that a rejection can only be the response's
    assert (result(verdict), verdict.usage.calls) == (expected, attempts), verdict
    assert provider.calls == attempts + other_forms
    assert verdict.score == pytest.approx(1 / 3 if expected == "scored" else 0)


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("name", ERRORS)
async def test_error(provider, api, name):
    await check(provider, api, *ERRORS[name])


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("name", TOO_SLOW)
@in_simulated_time
async def test_the_timeout_covers_an_attempt_from_first_byte_to_last(api, name):
    await check(SimulatedProvider(), api, TOO_SLOW[name], "no_verdict", ALL, timeout_seconds=1)


@pytest.mark.parametrize("name", REPLIES)
async def test_200_that_may_hold_no_score(provider, name):
    api, fragment, expected, attempts = REPLIES[name]
    await check(provider, api, lambda request: completion(request, **fragment), expected, attempts)


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("name", MALFORMED)
async def test_malformed_output_is_asked_for_again_and_then_fails(provider, api, name):
    await check(provider, api, MALFORMED[name], "no_verdict", ALL, max_output_tokens=30_000)


SETTINGS = {
    "max_tokens": (bad("Use max_completion_tokens", "max_tokens", "unsupported_parameter"), 1),
    "schema": (bad("Bad schema", "text.format.schema", "invalid_json_schema"), 2),
    "vllm budget beyond its context": (
        error(400, "Cannot be greater than the maximum context length", param="max_completion_tokens"),
        1,
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
async def test_a_setting_that_is_refused_in_every_form_is_permanent(provider, name):
    reply, other_forms = SETTINGS[name]
    await check(provider, "chat", reply, "permanent", 1, other_forms)


async def test_faults_of_all_kinds_share_one_budget_and_are_all_paid_for(provider):
    faults = [error(429, "Wait"), "prose", Reply(502, "<html>")]
    provider.reply = checklist_output("no", "yes")
    async with judging(provider, max_retries=3) as ask:
        provider.script.extend(faults)
        recovered = await ask("one")
        provider.script.extend([*faults, "prose"])
        exhausted = await ask("two")
        clean = await ask("six")
    assert (recovered.score, recovered.usage.calls) == (pytest.approx(2 / 3), 4)
    assert recovered.usage.input_tokens == 2 * clean.usage.input_tokens
    assert (result(exhausted), provider.calls) == ("no_verdict", 9)


async def test_filtered_sample_leaves_its_neighbours_alone(provider):
    provider.reply = lambda request: filtered() if "violent" in request.text else None
    async with judging(provider) as ask:
        verdicts = await ask.group(["fine", "violent", "also fine"])
    assert [result(verdict) for verdict in verdicts] == ["scored", "content_filter", "scored"]
    assert provider.calls == 4, "the row is tried alone once"


OVERFLOWS = {
    "openai": bad("Too long", "messages", "context_length_exceeded"),
    "in a 200": error(200, "Too long", code="context_length_exceeded"),
    "vllm": error(
        400, "The maximum context length is 9", type="BadRequestError", param="input_tokens", code=400
    ),
    "vllm, naming the budget": error(
        400,
        "The maximum context length is 9 and your request has 8 input tokens",
        param="max_tokens",
        code=400,
    ),
}


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("name", OVERFLOWS)
async def test_overflow_is_the_samples_fault_only_if_its_row_fits(provider, api, name):
    provider.reply = lambda request: OVERFLOWS[name] if "Endless" in request.text else None
    async with judging(provider, backend={"api": api}) as ask:
        assert list(map(result, await ask.group(["Endless.", "Endless!"]))) == ["too_long"] * 2
        assert provider.calls == 3, "the row is tried alone once"
        verdict = await ask("Short.", prompt="Endless.")
    assert (result(verdict), provider.calls) == ("no_verdict", 5)
    assert "even without the response" in verdict.reason


async def test_overflow_of_a_listwise_group_is_no_samples_fault(provider):
    provider.reply = lambda request: OVERFLOWS["openai"] if "Endless" in request.text else None
    async with judging(provider, {"grader": "listwise"}) as ask:
        assert list(map(result, await ask.group(["Endless.", "Short."]))) == ["no_verdict"] * 2


@pytest.mark.parametrize("status", [401, 403, 404])
async def test_endpoint_that_has_answered_is_denied_for_good_only_after_a_while(
    provider, monkeypatch, status
):
    async with judging(provider, max_retries=2) as ask:
        provider.script.extend([None, error(status, "Not now")])
        assert [result(await ask(text)) for text in "ab"] == ["scored"] * 2
        provider.reply = error(status, "Not now")
        assert result(await ask("c")) == "unavailable"
        monkeypatch.setattr("judgeloop_judge.backends.rate_limiter.DENIAL_SECONDS", 0)
        assert result(await ask("d")) == "permanent"
        provider.reply = None
        assert result(await ask("e")) == "scored"
