"""The settings that graders have in common."""

import re
from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat

from judgeloop_common.recipe.backends import BackendConfig
from judgeloop_common.recipe.base import Section


def _readable(read: str) -> str:
    if not re.fullmatch(r"all|answer|<[A-Za-z][\w-]*>", read):
        raise ValueError(f"write all, answer or a tag such as <Result>, not {read!r}.")
    return read


Read = Annotated[str, AfterValidator(_readable)]
Weight = Annotated[float, Field(ge=-1e6, le=1e6)]


class GraderConfig(Section):
    asks_model: ClassVar[bool] = False
    needs_writer: ClassVar[bool] = False
    needs_group: ClassVar[bool] = False

    weight: Weight = 1
    """For a part of a `weighted` grader: what its score is multiplied by."""
    rejected_score: float | None = None
    """For a task: the score of a sample that the judge's model cannot take, being filtered or too long.
    By default the lowest score that the grader can give, or 0 if it has none."""
    mask_rejected: bool = False
    """For a task: the trainer leaves such samples out, so that they escape any penalty."""


class CallSettings(GraderConfig):
    """Each is taken from the enclosing grader, or from the `judge` section, unless it is given."""

    backend: BackendConfig | None = None
    """The model that this grader asks, in place of `judge.backend`."""
    timeout_seconds: PositiveFloat | None = None
    """In place of `judge.timeout_seconds`."""
    max_retries: NonNegativeInt | None = None
    """In place of `judge.max_retries`."""
    max_output_tokens: Annotated[int, Field(ge=16)] | None = None
    """In place of `judge.max_output_tokens`."""
    show_images: bool | None = None
    """In place of `judge.show_images`."""


class ModelGrader(CallSettings):
    asks_model = True

    read: Read = "answer"
    """What is graded: the `answer` that follows any thinking, `all` of the response, or the text in a
    tag such as `<Result>`."""
    show_prompt: bool = True
    """Show the judge the prompt, and its images. Without it a judgement is shorter and cheaper."""
