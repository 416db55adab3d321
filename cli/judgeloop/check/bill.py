"""Prices a task's groups from the prompts of a sample of rows, scaled by the tokens of one real trial."""

from collections.abc import Sequence
from dataclasses import dataclass

from judgeloop.check.judging import TaskUse
from judgeloop.check.trial_requests import LISTWISE_TRIAL_RESPONSES
from judgeloop.check.workload import RowPrompts
from judgeloop.forecast import model_graders
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.abforge import AbforgeTask1
from judgeloop_common.recipe.tasks import ListwiseTask
from judgeloop_judge.api import LEAST_CACHED_TOKENS, RenderedPrompt, calls_per_group, responses_per_call
from judgeloop_store.data import Row

_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class Bill:
    """The standard price of some calls, and what could be saved of it. Bills add and scale."""

    standard: float = 0
    cache_saving: float = 0
    flex_saving: float = 0
    """This comes on top of the cache's saving, and is for the backends on which flex served the trial."""

    def __add__(self, other: "Bill") -> "Bill":
        return Bill(
            self.standard + other.standard,
            self.cache_saving + other.cache_saving,
            self.flex_saving + other.flex_saving,
        )

    def __mul__(self, times: float) -> "Bill":
        return Bill(self.standard * times, self.cache_saving * times, self.flex_saving * times)


def group_bill(
    recipe: Recipe, use: TaskUse, sample: Sequence[RowPrompts], samples: int, answer_tokens: float
) -> Bill:
    """Return the mean bill for a group of so many `samples`, if a turn of the policy has `answer_tokens`."""
    total = Bill()
    for each in sample:
        response_tokens = _response_tokens(recipe, each.row, answer_tokens)
        for grader in model_graders(use.config) if use.config else ():
            # A grader with votes, or one that compares, has written several prompts that are alike.
            if own := [prompt for prompt in each.prompts if prompt.grader is grader]:
                total += _graders_bill(use, each, own[0], samples, response_tokens)
    return total * (1 / max(len(sample), 1))


def _graders_bill(
    use: TaskUse, row: RowPrompts, prompt: RenderedPrompt, samples: int, response_tokens: float
) -> Bill:
    grader, prices = prompt.grader, getattr(prompt.backend, "prices", None)
    if not (prices and use.usage and use.tried):
        return Bill()
    calls, shown = calls_per_group(grader, samples), responses_per_call(grader, samples)
    if isinstance(grader, AbforgeTask1):  # which shows only the result's pairs
        response_tokens = min(response_tokens, grader.max_tokens)
    # The trial's usage is of all its attempts.
    attempts = max(use.usage.calls / max(len(use.tried.prompts), 1), 1)
    tokens_per_byte = use.usage.input_tokens / attempts / max(use.tried.sent_bytes, 1)
    tokens_per_field = use.usage.output_tokens / attempts / max(use.tried.verdict_fields, 1)
    shared = (prompt.shared_bytes + row.image_bytes) * tokens_per_byte
    around_responses = len(prompt.text.encode(errors="replace")) + row.image_bytes
    read = around_responses * tokens_per_byte + shown * response_tokens
    verdicts = shown / LISTWISE_TRIAL_RESPONSES if isinstance(grader, ListwiseTask) else 1
    written = min(prompt.verdict_fields * verdicts * tokens_per_field, prompt.max_output_tokens)

    standard = calls * prices.cost(read, 0, written)
    cache_saving = flex_saving = 0.0
    if use.savings and use.savings.has_cache and shared >= LEAST_CACHED_TOKENS and calls:
        cache_saving = (calls - 1) * (prices.cost(shared, 0, 0) - prices.cost(shared, shared, 0))
    if use.savings and use.savings.flex_seconds is not None:
        on_flex = prompt.backend.model_copy(update={"service_tier": "flex"})
        if on_flex in use.savings.flex_backends:
            flex_saving = (standard - cache_saving) * (1 - prices.flex_share)
    return Bill(standard, cache_saving, flex_saving)


def _response_tokens(recipe: Recipe, row: Row, answer_tokens: float) -> float:
    """An episode's transcript has all its turns and observations, as far as its context holds them."""
    if not (name := recipe.environment_for(row.task)):
        return answer_tokens
    config = recipe.environments[name]
    turn = answer_tokens + config.max_output_chars / _CHARACTERS_PER_TOKEN
    return min(config.max_turns * turn, config.max_tokens - len(row.prompt_ids))
