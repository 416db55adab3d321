"""Each compatible server under default settings, as its profile in tests/support/profiles.py has it."""

import asyncio
import json
from dataclasses import replace

import pytest

from judgeloop_common import clock
from judgeloop_common.recipe.backends import OpenAIBackend
from judgeloop_judge.backends import rate_limiter
from tests.judge.harness import checklist_output, judging, result
from tests.judge.simulation import SimulatedProvider, in_simulated_time
from tests.support.profiles import APIM_HEADER, PROFILES, format_of
from tests.support.provider import Reply, completion, error

KEY, WRONG_KEY = "sk-right-key-1111", "sk-wrong-key-0000"
ROWS_OWN = {"grader": "rubric"}


def having(reply):
    return pytest.mark.parametrize("name", [name for name in PROFILES if getattr(PROFILES[name], reply)])


def server(name, host=None, **settings):
    provider = SimulatedProvider(key=KEY, host=host, **settings)
    provider.profile = PROFILES[name]
    return provider


def only_for(word, reply):
    """Give this reply to the calls that hold the word."""
    return lambda request: (reply(request) if callable(reply) else reply) if word in request.text else None


def own_words(reply):
    """The first words of the message in an error's body."""
    body = reply.body[0] if isinstance(reply.body, list) else reply.body
    inner = body.get("error", body)
    message = inner if isinstance(inner, str) else inner.get("message") or inner["detail"]
    return " ".join(message.split()[:2])


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)


@pytest.mark.parametrize("name", PROFILES)
@in_simulated_time
async def test_it_scores_and_what_it_refused_is_not_sent_again(name):
    provider = server(name, reply=checklist_output("yes", "no"))
    async with judging(provider) as ask:
        first = await ask("One.")
        calls = provider.calls
        second = await ask("Two.")
    assert [first.score, second.score] == pytest.approx([1 / 3, 1 / 3])
    assert provider.calls == calls + 1
    limits = [provider.requests[-1].body.get(key) for key in ("max_completion_tokens", "max_tokens")]
    assert 4096 in limits


@having("blocked")
@in_simulated_time
async def test_a_blocked_response_is_rejected_and_sent_once(name):
    blocked = PROFILES[name].blocked
    provider = server(name, reply=only_for("Vile", blocked))
    async with judging(provider) as ask:
        await ask("Fine.")
        verdicts = [*await ask.group(["Vile.", "Fine too."]), await ask("Vile.")]
    assert list(map(result, verdicts)) == ["content_filter", "scored", "content_filter"]
    assert sum("Vile" in request.text for request in provider.requests) == 1
    assert ("PROHIBITED" if callable(blocked) else own_words(blocked)) in json.loads(
        verdicts[0].rationale_json
    )


@having("blocked")
@in_simulated_time
async def test_a_row_whose_own_prompt_is_blocked_has_no_score(name):
    provider = server(name, reply=only_for("Vile", PROFILES[name].blocked))
    async with judging(provider) as ask:
        verdicts = await ask.group(["One.", "Two."], prompt="Vile.")
        calls = provider.calls
        verdicts += await ask.group(["One.", "Two."], prompt="Vile.")  # as a trainer asks again
    assert set(map(result, verdicts)) == {"no_verdict"} and provider.calls == calls
    assert "blocks the row even without the response" in verdicts[0].reason


@having("too_long")
@in_simulated_time
async def test_an_overflow_is_rejected(name):
    async with judging(server(name, reply=only_for("Endless", PROFILES[name].too_long))) as ask:
        assert result(await ask("Endless.")) == "too_long"


@having("throttled")
@in_simulated_time
async def test_a_throttle_is_waited_out(name):
    provider = server(name)
    provider.script.extend([PROFILES[name].throttled] * 3)
    async with judging(provider) as ask:
        assert result(await ask()) == "scored"


@having("no_credit")
@in_simulated_time
async def test_an_empty_account_is_permanent_and_explained(name):
    async with judging(server(name, reply=PROFILES[name].no_credit)) as ask:
        verdict = await ask()
    assert result(verdict) == "permanent"
    assert "no credit" in verdict.reason and own_words(PROFILES[name].no_credit) in verdict.reason


@pytest.mark.parametrize("name", PROFILES)
@in_simulated_time
async def test_a_wrong_key_is_permanent_and_explained_without_the_key(name, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", WRONG_KEY)
    async with judging(server(name)) as ask:
        verdict = await ask()
    assert result(verdict) == "permanent" and own_words(PROFILES[name].wrong_key) in verdict.reason
    assert "sk-wro" not in verdict.reason and "0000" not in verdict.reason


@in_simulated_time
async def test_no_quota_is_believed_at_once_only_from_openai_and_elsewhere_once_it_has_lasted(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    no_quota = PROFILES["dashscope"].throttled
    async with judging(server("openai", "api.openai.com", reply=no_quota)) as ask:
        assert result(await ask()) == "permanent"
    async with judging(server("dashscope", reply=no_quota)) as ask:
        assert result(await ask()) == "unavailable"
        monkeypatch.setattr(rate_limiter, "NO_QUOTA_SECONDS", 5)
        assert result(await ask()) == "permanent"


@in_simulated_time
async def test_a_throttle_of_a_minute_is_outlasted_and_one_much_later_is_another():
    def throttled_until(end):
        return lambda _: PROFILES["dashscope"].throttled if clock.now() < end else None

    provider = server("dashscope", reply=throttled_until(55))
    async with judging(provider) as ask:
        assert set(map(result, await ask.group(list("abcdefgh")))) == {"scored"}
        provider.reply = throttled_until(clock.now() + 100)
        assert result(await ask("i")) == "unavailable"
        await asyncio.sleep(200)
        provider.reply = throttled_until(clock.now() + 10)
        assert result(await ask("j")) == "scored"


@in_simulated_time
async def test_a_block_is_no_score_while_the_row_alone_gets_no_answer():
    blocked, broken = PROFILES["azure"].blocked, error(500, "Oops")
    async with judging(SimulatedProvider(reply=lambda r: blocked if "Vile" in r.text else broken)) as ask:
        assert result(await ask("Vile.")) == "no_verdict"


@in_simulated_time
async def test_an_error_in_a_200_costs_nothing_and_may_refuse_the_schema():
    refusal = error(200, "response_format json_schema is not supported", code=400)
    provider = server("openrouter", reply=lambda r: refusal if format_of(r) == "json_schema" else None)
    provider.script.extend([PROFILES["openrouter"].throttled] * 2)
    async with judging(provider) as ask:
        throttled, plain = await ask("One."), await ask("Two.")
    assert result(throttled) == "scored" and throttled.usage.input_tokens == plain.usage.input_tokens


@in_simulated_time
async def test_an_output_that_fails_the_servers_own_check_does_not_cost_the_schema():
    provider = SimulatedProvider()
    provider.script.append(error(400, "Generated JSON does not match the expected schema"))
    async with judging(provider) as ask:
        assert result(await ask()) == "scored"
    assert list(map(format_of, provider.requests)) == ["json_schema"] * 2


async def test_a_reply_that_breaks_off_is_paid_for(provider, impatient):
    provider.script.append(lambda request: replace(completion(request), manner="cut"))
    async with judging(provider) as ask:
        broken, whole = await ask("One."), await ask("Two.")
    assert broken.usage.input_tokens == pytest.approx(2 * whole.usage.input_tokens, rel=0.02)


GRADERS = {
    "scale": {"grader": "scale", "template": "Rate {{ response }}"},
    "coverage": {"grader": "coverage"},
    "listwise": {"grader": "listwise"},
    "pairwise": {"grader": "pairwise"},
    "rubric": {"grader": "rubric", "partial_credit": True},
}


@pytest.mark.parametrize("grader", GRADERS)
@in_simulated_time
async def test_the_prompt_alone_tells_a_model_the_format(grader):
    provider = server("deepseek")
    async with judging(provider, GRADERS[grader]) as ask:
        verdicts = await ask.group(["- a\n- b", "- c"], references=["A", "B"], rubric=["Kind.", "True."])
    assert set(map(result, verdicts)) == {"scored"} and format_of(provider.requests[-1]) == "json_object"


@in_simulated_time
async def test_a_schema_refused_for_its_size_does_not_cost_smaller_ones_theirs():
    provider = server("anthropic")
    long, short = ([f"Point {number} is made." for number in range(count)] for count in (30, 3))
    async with judging(provider, ROWS_OWN) as ask:
        verdicts = [
            await ask(text, rubric=rubric) for text, rubric in zip("abc", (long, short, long), strict=True)
        ]
    assert set(map(result, verdicts)) == {"scored"}
    assert list(map(format_of, provider.requests)) == [
        "json_schema",
        "json_object",
        None,
        "json_schema",
        None,
    ]


@in_simulated_time
async def test_an_error_that_quotes_the_prompt_teaches_nothing():
    provider = SimulatedProvider(reply=only_for("Odd", error(400, "Cannot read: the store's schema")))
    async with judging(provider) as ask:
        assert [result(await ask(text)) for text in ("Odd.", "Plain.")] == ["no_verdict", "scored"]
    assert provider.requests[-1].body["store"] is False and format_of(provider.requests[-1]) == "json_schema"


@in_simulated_time
async def test_openai_is_never_allowed_to_store_and_is_told_which_calls_share_a_prefix(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    provider = server("openai", "api.openai.com", reply=only_for("Odd", error(400, "Cannot read: store")))
    async with judging(provider) as ask:
        await ask.group(["Odd.", "Plain."])
        await ask(prompt="Another prompt.")
    assert [request.body["store"] for request in provider.requests] == [False] * 3
    first, second, other = (request.body["prompt_cache_key"] for request in provider.requests)
    assert first == second != other


@in_simulated_time
async def test_openrouter_is_told_not_to_compress_the_prompt():
    provider = server("openrouter", "openrouter.ai")
    async with judging(provider) as ask:
        await ask()
    assert provider.requests[0].body["plugins"] == [{"id": "context-compression", "enabled": False}]


@in_simulated_time
async def test_a_gateways_own_header_can_be_named():
    provider = server("azure")
    provider.profile = replace(provider.profile, key_header="x-api-key")
    async with judging(provider, backend={"api_key_header": "x-api-key"}) as ask:
        assert result(await ask()) == "scored"
    assert not provider.requests[0].headers.keys() & {"authorization", APIM_HEADER.lower()}
    with pytest.raises(ValueError, match="api_key_header"):
        OpenAIBackend(api_key_header="x-api-key: secret")


@pytest.mark.parametrize("prompt", ["We wait by the harbour wall. " * 600, "我们在港口等待渡轮。" * 1700])
@in_simulated_time
async def test_a_verdict_on_a_prompt_that_ollama_cut_is_no_score(prompt):
    provider = server("ollama")
    async with judging(provider) as ask:
        verdict = await ask(prompt=prompt)
        assert result(await ask(prompt=prompt[:9000])) == "scored"
    assert (result(verdict), provider.calls) == ("no_verdict", 2)
    assert "OLLAMA_CONTEXT_LENGTH" in verdict.reason


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("We wait by the wall. " * 5000, "no_verdict"),
        ("=" * 100_000, "scored"),
        (" " * 100_000 + "x", "scored"),
        ("আমরা বন্দরের দেয়ালের পাশে অপেক্ষা করি। " * 250, "scored"),
    ],
    ids=["words", "one sign", "spaces", "vowel signs"],
)
@in_simulated_time
async def test_any_server_that_reads_fewer_tokens_than_there_are_words_has_cut_the_prompt(text, expected):
    usage = {"prompt_tokens": 2050, "completion_tokens": 20}
    async with judging(SimulatedProvider(reply=lambda request: completion(request, usage=usage))) as ask:
        assert result(await ask(prompt=text)) == expected


@in_simulated_time
async def test_a_server_that_ignores_the_output_limit_is_given_it_under_its_older_name():
    usage = {"prompt_tokens": 100, "completion_tokens": 500}
    provider = server("ollama", reply=lambda request: completion(request, usage=usage))
    async with judging(provider, max_output_tokens=200) as ask:
        await ask("One."), await ask("Two.")
    assert [request.body.get("max_tokens") for request in provider.requests] == [None, 200]


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        *((reason, "scored") for reason in ("eos", "eos_token", "end_turn", "STOP", None)),
        *((reason, "no_verdict") for reason in ("model_length", "MAX_TOKENS")),
        ("error", "unavailable"),
    ],
)
@in_simulated_time
async def test_other_finish_reasons(reason, expected):
    def reply(request):
        whole = completion(request)
        whole.body["choices"][0]["finish_reason"] = reason
        return whole

    async with judging(SimulatedProvider(reply=reply)) as ask:
        assert result(await ask()) == expected


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (error(403, "Your resource has been temporarily blocked"), "temporarily blocked"),
        (Reply(502, "<html><h1>Upstream is down</h1></html>"), "502: Upstream is down"),
        (error(400, "Provider returned error", metadata={"raw": "Bad role"}), "Bad role"),
    ],
)
@in_simulated_time
async def test_the_providers_own_words_reach_the_user(reply, words):
    async with judging(SimulatedProvider(reply=reply)) as ask:
        assert words in (await ask()).reason


@in_simulated_time
async def test_a_request_with_no_prompt_has_only_its_response_to_blame():
    provider = server("dashscope", reply=PROFILES["dashscope"].blocked)
    async with judging(provider, ROWS_OWN) as ask:
        assert result(await ask(prompt="", rubric=["It apologises."])) == "content_filter"
    assert provider.calls == 1


@in_simulated_time
async def test_one_blocked_response_costs_a_listwise_group_nothing():
    provider = server("azure", reply=only_for("Vile", PROFILES["azure"].blocked))
    async with judging(provider, {"grader": "listwise"}) as ask:
        assert list(map(result, await ask.group(["Vile.", "A.", "B."]))) == [
            "content_filter",
            "scored",
            "scored",
        ]
