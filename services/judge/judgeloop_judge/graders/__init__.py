"""The graders, by their name in a recipe.

To add one, follow "Adding a grader" in docs/judge-graders.md. In short: declare its settings in
judgeloop_common/recipe/tasks.py, write a class like the one in equivalence.py, and list it below.
"""

from collections.abc import Callable
from typing import Any

from judgeloop_judge.graders.abforge_benchmark import AbforgeBenchmarkGrader
from judgeloop_judge.graders.abforge_task1 import AbforgeTask1Grader
from judgeloop_judge.graders.abforge_task2 import AbforgeTask2Grader
from judgeloop_judge.graders.base import Grader, GraderContext
from judgeloop_judge.graders.coverage import CoverageGrader
from judgeloop_judge.graders.equivalence import EquivalenceGrader
from judgeloop_judge.graders.function import PythonGrader
from judgeloop_judge.graders.listwise import ListwiseGrader
from judgeloop_judge.graders.mathematics import MathGrader
from judgeloop_judge.graders.pairwise import PairwiseGrader
from judgeloop_judge.graders.reward_model import RewardModelGrader
from judgeloop_judge.graders.rubric import RubricGrader
from judgeloop_judge.graders.rules import LengthGrader, RegexGrader, RepetitionGrader
from judgeloop_judge.graders.scale import ScaleGrader
from judgeloop_judge.graders.weighted import WeightedGrader

GRADERS: dict[str, Callable[[Any, GraderContext], Grader]] = {
    "abforge_task1": AbforgeTask1Grader,
    "abforge_task1_benchmark": AbforgeBenchmarkGrader,
    "abforge_task2": AbforgeTask2Grader,
    "coverage": CoverageGrader,
    "equivalence": EquivalenceGrader,
    "length": LengthGrader,
    "listwise": ListwiseGrader,
    "math": MathGrader,
    "pairwise": PairwiseGrader,
    "python": PythonGrader,
    "regex": RegexGrader,
    "repetition": RepetitionGrader,
    "reward_model": RewardModelGrader,
    "rubric": RubricGrader,
    "scale": ScaleGrader,
    "weighted": WeightedGrader,
}
