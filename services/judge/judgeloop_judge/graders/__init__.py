"""Graders, by their name in a recipe."""

from collections.abc import Callable
from typing import Any

from judgeloop_judge.graders.abforge_task1 import Objectives
from judgeloop_judge.graders.abforge_task2 import Plan
from judgeloop_judge.graders.base import Grader, Kit
from judgeloop_judge.graders.coverage import Coverage
from judgeloop_judge.graders.equivalence import Equivalence
from judgeloop_judge.graders.function import Function
from judgeloop_judge.graders.listwise import Listwise
from judgeloop_judge.graders.mathematics import Math
from judgeloop_judge.graders.rubric import Rubric
from judgeloop_judge.graders.rules import Length, Regex, Repetition
from judgeloop_judge.graders.scale import Scale
from judgeloop_judge.graders.weighted import Weighted

GRADERS: dict[str, Callable[[Any, Kit], Grader]] = {
    "abforge_task1": Objectives,
    "abforge_task2": Plan,
    "coverage": Coverage,
    "equivalence": Equivalence,
    "length": Length,
    "listwise": Listwise,
    "math": Math,
    "python": Function,
    "regex": Regex,
    "repetition": Repetition,
    "rubric": Rubric,
    "scale": Scale,
    "weighted": Weighted,
}
