"""This module holds all that the command may import of the judge service."""

from judgeloop_judge.backends.prompt_cache import LEAST_CACHED_TOKENS
from judgeloop_judge.backends.token_counts import TOKENS_PER_IMAGE
from judgeloop_judge.backends.urls import endpoint_url, endpoints, find_route
from judgeloop_judge.catalog import ABFORGE_PREFIXES, narrowed, served_tasks
from judgeloop_judge.context_window import RenderedPrompt, listed_context, rendered_prompts
from judgeloop_judge.graders.abforge_task1 import parse_candidates
from judgeloop_judge.graders.criteria import parse_rubric
from judgeloop_judge.graders.rubric import RUBRIC_FIELDS
from judgeloop_judge.graders.rubric_score import earned_points
from judgeloop_judge.graders.rules import likely_tokens
from judgeloop_judge.judge import Judge
from judgeloop_judge.service import serve
from judgeloop_judge.text import after_thinking, fence, tagged
from judgeloop_judge.trial_calls import (
    calls_per_group,
    estimate_cost,
    image_problem,
    responses_per_call,
    row_problem,
    rubric_criteria,
    trial_call,
)
from judgeloop_judge.untrusted import parse_object

__all__ = [
    "ABFORGE_PREFIXES",
    "LEAST_CACHED_TOKENS",
    "RUBRIC_FIELDS",
    "TOKENS_PER_IMAGE",
    "Judge",
    "RenderedPrompt",
    "after_thinking",
    "calls_per_group",
    "earned_points",
    "endpoint_url",
    "endpoints",
    "estimate_cost",
    "fence",
    "find_route",
    "image_problem",
    "likely_tokens",
    "listed_context",
    "narrowed",
    "parse_candidates",
    "parse_object",
    "parse_rubric",
    "rendered_prompts",
    "responses_per_call",
    "row_problem",
    "rubric_criteria",
    "serve",
    "served_tasks",
    "tagged",
    "trial_call",
]
