"""Graders that need no model: a pattern, length and repetition."""

import asyncio
import itertools

import regex

from judgeloop_common.recipe.tasks import LengthTask, RegexTask, RepetitionTask
from judgeloop_judge.case import Case, Grade, Rejected, Row
from judgeloop_judge.graders.base import Kit
from judgeloop_judge.text import estimate_tokens, select

_REGEX_SECONDS = 2
# Scripts that put no spaces between words are counted by character.
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|\w+")


def excess(amount: float, allowed: float, unit: float) -> float:
    """How many units `amount` lies beyond what is allowed, pro rata."""
    return max(0, amount - allowed) / unit


def repeated_share(text: str, n: int) -> float:
    words = _WORD.findall(text.casefold()) or text.split()
    count = len(words) - n + 1
    return 1 - len(set(zip(*(words[i:] for i in range(n)), strict=False))) / count if count > 0 else 0.0


class _Rule:
    fingerprint = None

    def score_range(self, row: Row) -> tuple[float, float]:
        return 0, 1


class Regex(_Rule):
    def __init__(self, config: RegexTask, kit: Kit) -> None:
        self._config = config
        self._pattern = regex.compile(config.pattern)

    async def grade(self, case: Case) -> Grade:
        try:
            found = await asyncio.to_thread(self._count, select(case.response.text, self._config.read))
        except TimeoutError:
            raise Rejected("timeout") from None
        return Grade(float(found == self._config.min_matches))

    def _count(self, text: str) -> int:
        matches = self._pattern.finditer(text, concurrent=True, timeout=_REGEX_SECONDS)
        return sum(1 for _ in itertools.islice(matches, self._config.min_matches))


class Length(_Rule):
    def __init__(self, config: LengthTask, kit: Kit) -> None:
        self._config = config

    async def grade(self, case: Case) -> Grade:
        config, response = self._config, case.response
        counted = config.read == "all" and response.HasField("tokens")
        tokens = response.tokens if counted else estimate_tokens(select(response.text, config.read))
        return Grade(min(1.0, excess(tokens, config.max_tokens, config.ramp_tokens)))


class Repetition(_Rule):
    def __init__(self, config: RepetitionTask, kit: Kit) -> None:
        self._config = config

    async def grade(self, case: Case) -> Grade:
        return Grade(repeated_share(select(case.response.text, self._config.read), self._config.ngram))
