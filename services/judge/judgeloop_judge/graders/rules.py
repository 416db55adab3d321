"""Holds the graders that need no model: a pattern, length and repetition."""

import asyncio
import itertools
import math

import regex

from judgeloop_common.recipe.tasks import LengthTask, RegexTask, RepetitionTask
from judgeloop_judge.graders.base import GraderContext
from judgeloop_judge.graders.repeats import repeated_share
from judgeloop_judge.grading import Grade, GraderInput, JudgeRow, Rejected
from judgeloop_judge.text import select

_REGEX_SECONDS = 2
_TOKENS_PER_CHARACTER = {
    r"\d": 1.0,
    r"\p{ASCII}": 0.25,
    r"\p{Cyrillic}": 0.35,
    r"\p{Arabic}\p{Hebrew}\p{Thai}": 0.5,
    r"\p{Greek}\p{Armenian}\p{Georgian}": 0.65,
    r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}": 0.75,
    r"\p{Lao}\p{Khmer}\p{Tibetan}\p{Sinhala}\p{Ethiopic}\p{Extended_Pictographic}": 2.0,
    r"\s\S": 1.0,
}
"""These rates lie between those of Qwen's and Mistral's tokenizers.

A character has the first that fits it.
"""
_SCRIPTS = [(regex.compile(f"[{script}]+"), rate) for script, rate in _TOKENS_PER_CHARACTER.items()]


def excess(amount: float, allowed: float, unit: float) -> float:
    """Return how many units `amount` lies beyond what is allowed, pro rata."""
    return max(0, amount - allowed) / unit


def likely_tokens(text: str) -> int:
    """Estimate how many tokens a multilingual model takes to write the text."""
    tokens, rest = 0.0, text
    for script, rate in _SCRIPTS:
        others = script.sub("", rest)
        tokens += rate * (len(rest) - len(others))
        rest = others
    return max(len(text.split()), math.ceil(tokens))


class _RuleGrader:
    fingerprint = None

    def score_range(self, row: JudgeRow) -> tuple[float, float]:
        return 0, 1


class RegexGrader(_RuleGrader):
    """Scores 1 if the pattern occurs at least `min_matches` times, and else 0."""

    def __init__(self, config: RegexTask, context: GraderContext) -> None:
        self._config = config
        self._pattern = regex.compile(config.pattern)

    async def grade(self, inputs: GraderInput) -> Grade:
        try:
            found = await asyncio.to_thread(self._count, select(inputs.response.text, self._config.read))
        except TimeoutError:
            raise Rejected("timeout") from None
        needed = self._config.min_matches
        arithmetic = f"{found} of {needed} needed matches of `{self._config.pattern}`"
        return Grade(float(found == needed), arithmetic=arithmetic)

    def _count(self, text: str) -> int:
        matches = self._pattern.finditer(text, concurrent=True, timeout=_REGEX_SECONDS)
        return sum(1 for _ in itertools.islice(matches, self._config.min_matches))


class LengthGrader(_RuleGrader):
    """Scores 0 up to `max_tokens`, rising to 1 over the next `ramp_tokens`."""

    def __init__(self, config: LengthTask, context: GraderContext) -> None:
        self._config = config

    async def grade(self, inputs: GraderInput) -> Grade:
        config, response = self._config, inputs.response
        tokens: float = likely_tokens(select(response.text, config.read))
        if response.HasField("tokens"):
            # The count is of the whole response, and the part that is read gets its share of it.
            whole = likely_tokens(response.text)
            tokens = response.tokens if tokens == whole else response.tokens * tokens / whole
        score = min(1.0, excess(tokens, config.max_tokens, config.ramp_tokens))
        return Grade(score, arithmetic=f"{tokens:.0f} tokens, and {config.max_tokens} are free")


class RepetitionGrader(_RuleGrader):
    """Scores the share of word n-grams that repeat an earlier one."""

    def __init__(self, config: RepetitionTask, context: GraderContext) -> None:
        self._config = config

    async def grade(self, inputs: GraderInput) -> Grade:
        ngram = self._config.ngram
        share = repeated_share(select(inputs.response.text, self._config.read), ngram)
        return Grade(share, arithmetic=f"{share:.0%} of its word {ngram}-grams repeat an earlier one")
