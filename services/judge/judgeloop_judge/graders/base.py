"""What a grader is, and what it may ask for when it is made."""

from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from judgeloop_common.recipe.graders import GraderConfig
from judgeloop_judge.case import Case, Grade, Row
from judgeloop_judge.model import Model


class Grader(Protocol):
    """Made from its settings and a `Kit`, at no cost."""

    fingerprint: Any
    """What decides its scores besides its settings: its prompts, its model, a user's file."""

    def score_range(self, row: Row) -> tuple[float, float]:
        """The lowest and highest score for this row. Raises `InputError` if the row lacks something."""

    async def grade(self, case: Case) -> Grade:
        """Raises `Rejected` or `Failed` when there is no grade."""


class Kit(Protocol):
    def model(self) -> Model:
        """The model that the recipe gives this grader."""

    def grader(self, config: GraderConfig) -> Grader:
        """Another grader, which inherits this one's backend and limits."""

    def keep_running(self, resource: AbstractAsyncContextManager[None]) -> None:
        """Have the service enter `resource` when it starts, and leave it when it stops."""
