"""A judge's tasks. A task is a grader with its settings, and `weighted` makes one grader of several."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, Self

import regex
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from judgeloop_common.recipe.abforge import AbforgeTask, AbforgeTask1, AbforgeTask2
from judgeloop_common.recipe.backends import BackendConfig, EmbeddedBackend
from judgeloop_common.recipe.base import DType, ModelName, RecipePath, Section
from judgeloop_common.recipe.graders import (
    CallSettings,
    GraderConfig,
    ModelGraderConfig,
    PromptSettings,
    Read,
    Weight,
    require_variables,
)

MAX_CRITERIA = 96
"""Each criterion is a property of the verdict's schema, and Azure allows a schema 100 properties."""
_HELPFUL = "The response does what the prompt asks, correctly and helpfully."


def _compiles(pattern: str) -> str:
    try:
        regex.compile(pattern)
    except regex.error as error:
        raise ValueError(f"this is not a regular expression ({error}).") from None
    return pattern


def _shows_the_response(template: str) -> str:
    return require_variables(template, {"response"})


def _none_by_name(field: Any) -> Any:
    """YAML has several ways to say none."""
    return "none" if field is None or field is False or str(field).lower() == "none" else field


class Criterion(Section):
    """One line of a rubric."""

    text: str = Field(min_length=1)
    """A statement about the response, or a yes-or-no question."""
    weight: Weight = 1
    """The criterion's points. They are negative for a fault."""
    name: str | None = None
    """The criterion's name among the verdict's components. By default criterion_1, criterion_2 and so on."""
    required: bool = False
    """Unless it holds, the response earns no points at all. For a fault: if it holds."""
    group: Annotated[str, Field(min_length=1)] | None = None
    """The criteria of one group earn their points only if all of them hold, and none of its faults does."""
    tags: list[str] = []
    """Each tag is a component of the verdict: the score on the criteria that have it."""

    @model_validator(mode="wrap")
    @classmethod
    def _text_alone(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        return validate({"text": data} if isinstance(data, str) else data)


class RubricTask(ModelGraderConfig):
    lists_criteria = True

    grader: Literal["rubric"]
    """The points of the criteria that are met, over the sum of the positive points."""
    criteria: list[Criterion] = Field([], max_length=MAX_CRITERIA)
    """The rubric for rows without one of their own, or with `rubric_field: none` for all rows."""
    rubric_field: Annotated[str, Field(min_length=1), BeforeValidator(_none_by_name)] = "auto"
    """The field that holds a row's own rubric, or `none`. `auto` is `rubric` or another of its usual names.
    A part of a `weighted` grader that has `criteria` must set this if rows have rubrics."""
    extra_criteria: list[Criterion] = Field([], max_length=MAX_CRITERIA)
    """Added to every row's rubric, be it the row's own or `criteria`."""
    required_tags: list[str] = []
    """A criterion with one of these tags is `required`. This reaches the criteria of a row's own rubric."""
    group_by: Annotated[str, Field(min_length=1)] | None = None
    """Criteria that share a tag with this prefix form a `group`: `axis` groups by `axis:accuracy` and its
    like."""
    dropout: float = Field(0, ge=0, lt=1)
    """In training, each criterion is left out with this probability, the same ones for a whole group.
    Required and extra criteria always count."""
    expected_rating: bool = False
    """Give each criterion its probability of holding, from the provider's logprobs."""
    partial_credit: bool = False
    """Let the judge give half a criterion's points."""
    reasons: bool = True
    """Have the judge give its reason before it scores each criterion. This costs output tokens."""
    context: list[str] = []
    """Fields of the row that the judge is shown too. `reference` is its reference answer."""

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.rubric_field == "none" and not self.criteria:
            raise ValueError("with `rubric_field: none` it needs `criteria`.")
        both = [*self.criteria, *self.extra_criteria]
        if self.criteria and max(criterion.weight for criterion in both) <= 0:
            raise ValueError("at least one criterion needs a positive weight.")
        names = [criterion.name for criterion in both if criterion.name]
        if len(set(names)) < len(names):
            raise ValueError("two criteria have the same `name`.")
        return self


class EquivalenceTask(ModelGraderConfig):
    grader: Literal["equivalence"]
    """1 if the judge finds that the answer says the same as the row's reference, and else 0."""
    expected_rating: bool = False
    """Score by the probability that it does, from the provider's logprobs."""


class CoverageTask(ModelGraderConfig):
    needs_writer = True
    lists_criteria = True

    grader: Literal["coverage"]
    """How well the response's list covers the row's weighted `references`. An item counts for only one."""
    context: list[str] = []
    """Fields of the row that the judge is shown too."""


class ScaleTask(PromptSettings):
    needs_writer = True

    grader: Literal["scale"]
    """A rating from 1 to `levels` under your own prompt, mapped to a score from 0 to 1."""
    template: Annotated[str, AfterValidator(_shows_the_response)]
    """Jinja, rendered in its sandbox with prompt, response, reference and extra. Put the response last."""
    levels: int = Field(5, ge=2, le=100)
    """The highest rating."""
    expected_rating: bool = False
    """Score by the mean rating under the provider's logprobs, which breaks ties. It takes up to 9 levels."""
    read: Read = "answer"
    """What is graded: the `answer` that follows any thinking, `all`, or a tag such as `<Result>`."""

    @model_validator(mode="after")
    def _each_rating_is_one_token(self) -> Self:
        if self.expected_rating and self.levels > 9:
            raise ValueError("`expected_rating` takes at most 9 `levels`, since 1 and 10 can begin alike.")
        return self


class ListwiseTask(ModelGraderConfig):
    needs_writer = True
    needs_group = True

    grader: Literal["listwise"]
    """One call sees a whole group in shuffled order, and scores each response from 0 to 1."""
    goal: str = _HELPFUL
    """What makes a response good."""
    context: list[str] = []
    """Fields of the row that the judge is shown too. `reference` is its reference answer."""


class PairwiseTask(ModelGraderConfig):
    grader: Literal["pairwise"]
    """A response's win rate, over the others of its group or over a baseline. Each pair is judged in both
    orders."""
    goal: str = _HELPFUL
    """What makes a response good."""
    baseline: Annotated[str, Field(min_length=1)] | None = None
    """The row's field that holds the answer to beat, such as `reference`. Without it, a group's n responses
    are compared with each other in about 2n pairs."""
    expected_rating: bool = False
    """Score each comparison by its probabilities, from the provider's logprobs."""
    context: list[str] = []
    """Fields of the row that the judge is shown too. `reference` is its reference answer."""

    @property
    def needs_group(self) -> bool:  # type: ignore[override]
        return self.baseline is None


class RewardModelTask(GraderConfig):
    asks_model = True

    grader: Literal["reward_model"]
    """The output of a Hugging Face sequence classifier, which runs inside the judge service."""
    model: ModelName
    """A Hugging Face Hub id or a folder."""
    label: str | None = None
    """Score by this label's probability. Without it the model must have one output, whose logit is the
    score."""
    read: Read = "answer"
    """What is graded: the `answer` that follows any thinking, `all`, or a tag such as `<Result>`."""
    show_prompt: bool = True
    """Give the model the prompt too, as a reward model expects. A classifier of single texts needs none."""
    show_images: Literal[False] | None = None
    """The model reads only text. Set this to false to grade samples that have images without them."""
    device: str = "auto"
    """The torch device: `auto` is CUDA if there is one, else cpu."""
    dtype: DType = "auto"
    """`auto` is bfloat16 on CUDA and float32 elsewhere."""
    batch_tokens: PositiveInt | None = None
    """Tokens in one forward pass: by default 512 on a CPU and 16,384 on a GPU."""

    @property
    def backend(self) -> EmbeddedBackend:
        """The model as a backend, which is how the judge finds hardware for it and knows its weights."""
        settings = self.model_dump(include={"model", "device", "dtype", "batch_tokens"})
        return EmbeddedBackend.model_construct(kind="embedded", **settings)


class AbforgeBenchmarkTask(AbforgeTask):
    needs_writer = True

    grader: Literal["abforge_task1_benchmark"]
    """ABForge's published score for task 1, from -35 to 115: 100 x (recall + 0.5 x (specificity - 0.7))."""


class PythonTask(GraderConfig):
    grader: Literal["python"]
    """Your own function, in processes of its own. It returns a number, or a dict with `score`."""
    file: RecipePath
    """The Python file."""
    function: str = "score"
    """The function, or a list of functions whose scores are added. One that names `completions` is called as
    by TRL, and one that names `solution_str` or `solution_strs` as by verl. Any other gets those of prompt,
    response, reference, extra, tokens, truncated, images and response_images that it names."""
    weights: list[Weight] = []
    """For a list of functions: what each one's score is multiplied by. By default 1."""
    options: dict[str, JsonValue] = {}
    """Further keyword arguments for the function, like verl's `reward_kwargs`."""
    timeout_seconds: PositiveFloat = 30
    """A call that takes longer than this for each of its responses is killed, and fails."""
    workers: PositiveInt = 4
    """Calls that run at once."""


class MathTask(GraderConfig):
    grader: Literal["math"]
    """1 if the last final answer equals the row's reference, whole, and else 0."""
    read: Read = "answer"
    """What is graded: the `answer` that follows any thinking, `all`, or a tag such as `<Result>`."""
    timeout_seconds: PositiveFloat = 10
    """An answer that takes longer to evaluate is rejected."""


class RuleConfig(GraderConfig):
    """The settings of a grader that applies a rule to the text, and asks no model."""

    read: Read = "all"
    """What is graded: `all` of the response, the `answer` that follows any thinking, or the text in a
    tag such as `<Result>`."""


class RegexTask(RuleConfig):
    grader: Literal["regex"]
    """1 if the pattern occurs often enough, and else 0."""
    pattern: Annotated[str, AfterValidator(_compiles)]
    """A Python regular expression, searched for anywhere in the text."""
    min_matches: PositiveInt = 1
    """How often the pattern must occur."""


class LengthTask(RuleConfig):
    grader: Literal["length"]
    """0 up to `max_tokens`, rising to 1 beyond. Give it a negative weight."""
    max_tokens: NonNegativeInt
    """The length that is free: in the policy's tokens where the caller counted them, or else estimated by
    script."""
    ramp_tokens: PositiveInt = 1
    """The score reaches 1 this many tokens later."""


class RepetitionTask(RuleConfig):
    grader: Literal["repetition"]
    """The share of word n-grams that repeat an earlier one, in any script. Give it a negative weight."""
    ngram: int = Field(3, ge=1, le=16)
    """Words in an n-gram."""


class WeightedTask(CallSettings):
    grader: Literal["weighted"]
    """The sum of each part's weight times its score. If a part fails, the whole fails."""
    parts: dict[str, "TaskConfig"] = Field(min_length=1)
    """Graders by name. Each one's score is a component of the verdict."""
    min_score: float | None = None
    """Raise a lower sum to this. When the rules alone hold a score here, no model is asked."""
    max_score: float | None = None
    """Lower a higher sum to this."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.min_score is not None and self.max_score is not None and self.min_score >= self.max_score:
            raise ValueError("`min_score` must be below `max_score`.")
        for name, part in self.parts.items():
            if part.rejected_score is not None or part.mask_rejected:
                raise ValueError(f"move `rejected_score` and `mask_rejected` from `{name}` up to the task.")
        return self


TaskConfig = Annotated[
    RubricTask
    | EquivalenceTask
    | CoverageTask
    | ScaleTask
    | ListwiseTask
    | PairwiseTask
    | RewardModelTask
    | PythonTask
    | MathTask
    | RegexTask
    | LengthTask
    | RepetitionTask
    | WeightedTask
    | AbforgeTask1
    | AbforgeBenchmarkTask
    | AbforgeTask2,
    Field(discriminator="grader"),
]


def leaves(
    task: GraderConfig, backend: BackendConfig | None = None
) -> Iterator[tuple[GraderConfig, BackendConfig | None]]:
    """Yield each grader of a task that is not made of others, with the backend that applies to it."""
    if isinstance(task, CallSettings | RewardModelTask):
        backend = task.backend or backend
    if isinstance(task, WeightedTask):
        for part in task.parts.values():
            yield from leaves(part, backend)
    else:
        yield task, backend
