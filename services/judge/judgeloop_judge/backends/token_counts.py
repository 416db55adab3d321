"""Counts a call's tokens: as estimated before it, and as its reply reports them."""

import re
from typing import Any

from judgeloop_common.recipe.backends import OpenAIBackend
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge.backends.base import JudgePrompt
from judgeloop_judge.backends.faults import Fault, FaultKind

TOKENS_PER_IMAGE = 1000
"""This guess serves rate limiting, forecasts, and calls whose usage is never reported."""
_MOST_TOKENS_PER_IMAGE = 16_384
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_SHORTEST_CONTEXT = 500
"""A count of input tokens below this is a server's placeholder, and no sign of a cut."""
_AT_LEAST_A_TOKEN = re.compile(r"[\u3040-\u9fff]{1,4}|[^\s\u3000-\u9fff\uff00-\uffef]+")
"""A word between spaces, or four characters of Chinese or Japanese."""
_MERGED_WORDS = 0.85
"""A few tokens hold two of those words, as a run of lines with one sign each can."""
_OLLAMA_CUTS = {2**power + kept for power in range(11, 21) for kept in (0, 2)}
"""Ollama cuts a prompt to its context, or to half of it and two tokens."""


def prompt_tokens(prompt: JudgePrompt) -> int:
    """Estimate the prompt's input tokens, at four characters each."""
    return shared_tokens(prompt) + len(prompt.judged) // 4 + len(prompt.judged_images) * TOKENS_PER_IMAGE


def shared_tokens(prompt: JudgePrompt) -> int:
    """Estimate the tokens that precede the response."""
    characters = len(prompt.system_message) + len(prompt.shared)
    return characters // 4 + len(prompt.shared_images) * TOKENS_PER_IMAGE


def usage_bound(config: OpenAIBackend, prompt: JudgePrompt, max_output_tokens: int) -> pb.Usage:
    """Return the most that one call can use.

    No token is shorter than a byte, and `extra_body` may ask for more.
    """
    text = f"{prompt.system_message}{prompt.shared}{prompt.judged}{prompt.schema}"
    images = len(prompt.shared_images) + len(prompt.judged_images)
    asked = {key: value for key, value in config.extra_body.items() if isinstance(value, int)}
    output = max(max_output_tokens, *(asked.get(key, 0) for key in _OUTPUT_LIMITS))
    return pb.Usage(
        input_tokens=len(text.encode(errors="replace")) + images * _MOST_TOKENS_PER_IMAGE,
        output_tokens=output * max(asked.get("n", 1), 1),
    )


def read_usage(reply: Any) -> pb.Usage | None:
    """Return the tokens that a reply reports, or None if it reports none that can be read."""
    try:
        usage = reply["usage"]
        read_as, written_as = ("prompt", "completion") if "prompt_tokens" in usage else ("input", "output")
        read, written = usage[f"{read_as}_tokens"], usage[f"{written_as}_tokens"]
        of_input = usage.get(f"{read_as}_tokens_details") or {}
        of_output = usage.get(f"{written_as}_tokens_details") or {}
        # The second names are DeepSeek's and LiteLLM's.
        cached = min(of_input.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0, read)
        cache_writes = of_input.get("cache_write_tokens") or usage.get("cache_creation_input_tokens") or 0
        # xAI and Gemini count reasoning only in the total.
        uncounted = max((usage.get("total_tokens") or 0) - read - written, 0)
        return pb.Usage(
            calls=1,
            input_tokens=read,
            cached_tokens=cached,
            cache_write_tokens=min(cache_writes, read - cached),
            output_tokens=written + uncounted,
            reasoning_tokens=min(of_output.get("reasoning_tokens") or uncounted, written + uncounted),
        )
    except (LookupError, TypeError, AttributeError, ValueError):
        return None


def require_whole_prompt(prompt: JudgePrompt, reply: dict[str, Any], read: int) -> None:
    """Raise if the server reports having `read` too few tokens to have read all of the prompt."""
    if read < _SHORTEST_CONTEXT:
        return
    text = f"{prompt.system_message}\n{prompt.shared}\n{prompt.judged}"
    size = len(text.encode(errors="replace"))
    is_ollama = reply.get("system_fingerprint") == "fp_ollama"
    is_at_ollamas_limit = is_ollama and read in _OLLAMA_CUTS
    # Counting words takes a millisecond, which a call with a usual number of bytes to a token is spared.
    has_more_words = size > 5 * read and _MERGED_WORDS * len(_AT_LEAST_A_TOKEN.findall(text)) > read
    if is_at_ollamas_limit or has_more_words:
        setting = " (OLLAMA_CONTEXT_LENGTH)" if is_ollama else ""
        raise Fault(
            FaultKind.CUT,
            f"read only {read:,} tokens of a prompt of {size:,} bytes, so its verdict does not count. "
            f"Give the server a longer context{setting}.",
        )
