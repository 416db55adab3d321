"""Tries a provider's flex tier and its prompt cache, with a second call about the trial's row."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from judgeloop.check.trial_requests import trial_request
from judgeloop.check.workload import RowPrompts
from judgeloop_common.errors import InputError
from judgeloop_common.recipe.backends import BackendConfig, OpenAIBackend
from judgeloop_common.recipe.judge import JudgeConfig
from judgeloop_common.recipe.tasks import TaskConfig, leaves
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge.api import LEAST_CACHED_TOKENS, find_route

if TYPE_CHECKING:
    from judgeloop_store.data import Row

_SLACK_SECONDS = 120
"""A judge that has timed no call gives flex half of this, or a quarter if the prompt is long."""


@dataclass(frozen=True)
class SavingsTrial:
    """What the second call showed."""

    has_cache: bool
    flex_backends: list[OpenAIBackend]
    """These were asked for the flex tier, whether the recipe chooses it or not."""
    flex_seconds: float | None
    """How long flex took, or None if it did not serve the call."""
    flex_refusal: str

    @classmethod
    def of(cls, judge: JudgeConfig, task: TaskConfig, verdict: pb.Verdict, seconds: float) -> Self:
        replies = [reply for call in verdict.explanation.calls for reply in call.replies]
        refusal = next((reply.strip("()") for reply in replies if reply.startswith("(The flex")), "")
        flex_seconds = seconds if verdict.usage.flex_calls else None
        # A provider that bills for writes hits only once a breakpoint is set, as a run's judge then does.
        has_cache = bool(verdict.usage.cached_tokens or verdict.usage.cache_write_tokens)
        return cls(has_cache, _flex_backends(judge, task), flex_seconds, refusal)


def uses_flex(backend: BackendConfig | None) -> bool:
    return isinstance(backend, OpenAIBackend) and backend.service_tier == "flex"


def with_flex_on_offer(judge: JudgeConfig) -> JudgeConfig:
    """Choose flex for `judge.backend` if that is on OpenAI or Azure, to tell the user what it would save."""
    backend = judge.backend
    if isinstance(backend, OpenAIBackend) and backend.prices and "service_tier" not in backend.extra_body:
        with suppress(InputError):  # no task may be using it
            if find_route(backend, backend.api).is_openai_or_azure:
                return judge.model_copy(
                    update={"backend": backend.model_copy(update={"service_tier": "flex"})}
                )
    return judge


def worth_trying(judge: JudgeConfig, task: TaskConfig, tried: RowPrompts, usage: pb.Usage) -> bool:
    """Tell whether either saving could apply, given the first trial's prompts and usage."""
    tokens_per_byte = usage.input_tokens / max(tried.sent_bytes, 1)
    may_be_cached = any(
        getattr(getattr(prompt.backend, "prices", None), "cached_input", None) is not None
        and (prompt.shared_bytes + tried.image_bytes) * tokens_per_byte >= LEAST_CACHED_TOKENS
        for prompt in tried.prompts
    )
    return bool(usage.calls) and (may_be_cached or bool(_flex_backends(judge, task)))


def savings_request(name: str, task: TaskConfig, row: "Row") -> pb.ScoreRequest:
    """Make a request with other responses to the same row, from a caller that can wait."""
    request = trial_request(name, task, row)
    for response in request.responses:
        response.text = response.text.replace("attention layer", "gating network")
    request.slack_seconds, request.explain = _SLACK_SECONDS, True
    return request


def _flex_backends(judge: JudgeConfig, task: TaskConfig) -> list[OpenAIBackend]:
    asked = [backend for grader, backend in leaves(task, judge.backend) if grader.asks_model]
    return [backend for backend in asked if isinstance(backend, OpenAIBackend) and uses_flex(backend)]
