"""Graders, by their name in a recipe."""

from collections.abc import Callable
from typing import Any

from judgeloop_judge.graders.base import Grader, Kit
from judgeloop_judge.graders.mathematics import Math
from judgeloop_judge.graders.rubric import Rubric
from judgeloop_judge.graders.rules import Length, Regex, Repetition
from judgeloop_judge.graders.weighted import Weighted

GRADERS: dict[str, Callable[[Any, Kit], Grader]] = {
    "length": Length,
    "math": Math,
    "regex": Regex,
    "repetition": Repetition,
    "rubric": Rubric,
    "weighted": Weighted,
}
