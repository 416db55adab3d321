"""ABForge's two tasks. The defaults are the constants of its own reward."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from judgeloop_common.recipe.base import Share
from judgeloop_common.recipe.graders import CallSettings

Tag = Annotated[str, Field(pattern=r"^[A-Za-z][\w-]*$")]
ReferenceWeight = Annotated[float, Field(ge=1e-6, le=1e6)]


class AbforgeTask1(CallSettings):
    asks_model = True
    needs_writer = True

    grader: Literal["abforge_task1"]
    """Name the ablation objectives: coverage of the row's `candidates`, less four penalties."""
    tag: Tag = "Result"
    """The tag around the pairs of Target Module and Research Question."""
    central_keywords: list[str] = [
        *("central claim", "core", "necessity", "causal", "main mechanism", "critical component")
    ]
    """A reference that contains any of these, in any letter case, is central."""
    central_weight: ReferenceWeight = 3
    """The weight of a central reference."""
    other_weight: ReferenceWeight = 2
    """The weight of any other reference."""
    single_pair_factor: Share = 0.5
    """The coverage of a result with one pair is multiplied by this."""

    max_tokens: NonNegativeInt = 768
    """The result's estimated tokens that are free."""
    length_penalty: NonNegativeFloat = 0.05
    """Charged pro rata for each `length_unit` beyond them."""
    length_unit: PositiveInt = 100
    """In tokens."""

    spare_pairs: NonNegativeInt = 1
    """The pairs beyond the number of references that are free."""
    count_penalty: NonNegativeFloat = 0.005
    """Charged for each further pair up to `max_pairs`."""
    max_pairs: NonNegativeInt = 7
    """Pairs beyond this many cost `excess_count_penalty`."""
    excess_count_penalty: NonNegativeFloat = 0.05
    """Charged for each pair beyond `max_pairs`."""
    max_count_penalty: NonNegativeFloat = 0.5
    """The cap on those two together."""

    max_question_words: NonNegativeInt = 80
    """The words of each research question that are free."""
    verbosity_penalty: NonNegativeFloat = 0.05
    """Charged pro rata for each `verbosity_unit` beyond them."""
    verbosity_unit: PositiveInt = 50
    """In words."""
    max_verbosity_penalty: NonNegativeFloat = 0.3
    """The cap on the sum over all questions."""

    doubling_penalty: NonNegativeFloat = 0.06
    """Charged for each target that repeats an earlier one."""
    max_doubling_penalty: NonNegativeFloat = 0.2
    """The cap on their sum."""
    repeat_min_characters: PositiveInt = 8
    """A target that contains another repeats it if both are this long."""
    repeat_min_words: PositiveInt = 2
    """Two targets also repeat if they share this many content words and more than `repeat_overlap`."""
    repeat_overlap: Share = 0.7
    """As a share of the content words of the shorter target."""
    generic_words: list[str] = [
        *("a", "an", "and", "by", "for", "in", "of", "on", "or", "the", "to", "with"),
        *("approach", "component", "mechanism", "method", "model", "module", "strategy"),
    ]
    """Words that are not content words."""


class AbforgeTask2(CallSettings):
    asks_model = True

    grader: Literal["abforge_task2"]
    """Write the ablation plan: the row's weighted `rubric`, less two penalties."""
    tag: Tag = "Proposed_Plan"
    """The tag around the plan. Without a complete pair the whole response is the plan."""
    partial_credit: bool = True
    """An item scores 0, 0.5 or 1. Without this, 0 or 1."""
    tag_penalty: NonNegativeFloat = 0.25
    """Charged if the pair of tags is incomplete."""
    headings: list[str] = ["Objective:", "Baseline Setup:", "Variants:", "Fixed Protocols & Metrics:"]
    """What a plan must contain, in any letter case."""
    heading_penalty: NonNegativeFloat = 0.25
    """Charged once if any of them is missing."""
    max_tokens: NonNegativeInt = 2400
    """The plan's estimated tokens that are free."""
    length_penalty: NonNegativeFloat = 0.03
    """Charged pro rata for each `length_unit` beyond them."""
    length_unit: PositiveInt = 100
    """In tokens."""
