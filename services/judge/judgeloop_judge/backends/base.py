"""Defines a backend: a model that writes JSON under a schema, gives the probability of "yes", or
classifies.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge.cost_tracker import CostTracker
from judgeloop_judge.grading import add_usage
from judgeloop_judge.schemas import Schema, describe


@dataclass(frozen=True)
class JudgePrompt:
    """What a grader sends a model that writes, and the schema that the output must fit.

    The texts are sent in this order. The more calls share one, the earlier it comes, so that prefix caches
    hit. The names of the fields are part of the verdict cache's keys, so they must not change.
    """

    instructions: str
    """These are the same for every call of the grader."""
    shared: str
    """This text is the same for every response of a group, such as the criteria and the row's prompt."""
    judged: str
    """This text holds the response."""
    schema: Schema
    shared_images: Mapping[str, bytes] = field(default_factory=dict)
    """Images are keyed by their captions. These follow `shared`, as `judged_images` follow `judged`."""
    judged_images: Mapping[str, bytes] = field(default_factory=dict)

    @cached_property
    def system_message(self) -> str:
        """The instructions, followed by the format that the schema asks for."""
        return f"{self.instructions}\n\n{describe(self.schema)}"

    @cached_property
    def prefix_key(self) -> str:
        """A name for all that precedes the response. Calls with the same one can share a prompt cache."""
        digest = hashlib.sha256(f"{self.system_message}\0{self.shared}".encode(errors="replace"))
        for image in self.shared_images.values():
            digest.update(image)
        return digest.hexdigest()[:32]


@dataclass(frozen=True)
class CallContext:
    """The limits and the accounting that apply to one prompt, over all its attempts."""

    task: str
    timeout_seconds: float
    deadline: float
    """The call is given up when `clock.now()` reaches this."""
    max_retries: int
    max_output_tokens: int
    costs: CostTracker
    """Each attempt at an API reserves its cost here."""
    usage: pb.Usage
    """What all attempts have used so far."""
    needed_at: float | None = None
    """Up to this time the caller loses nothing by waiting. None if it did not say."""
    request_defaults: Mapping[str, Any] = field(default_factory=dict)
    """The grader wants these fields in the request, where the backend's settings do not give them."""
    logprobs: bool = False
    """If set, each choice in the output must come with the probabilities of its alternatives."""
    note_reply: Callable[[str], None] = lambda _: None
    """The backend calls this with the model's raw text, each time that it gets one."""

    def charge(self, usage: pb.Usage, tier: str | None = None, *, given_up: bool = False) -> None:
        """Count an attempt, however it ended, at the prices of its service tier."""
        self.costs.charge(usage, tier, given_up=given_up)
        add_usage(self.usage, usage)


class Backend(Protocol):
    """A model that graders can ask. Building one costs nothing and cannot fail.

    It answers inside `async with backend.running()`, and its methods raise `Rejected` or `Failed`.
    """

    @property
    def identity(self) -> dict[str, Any]:
        """The model's name and every setting that can change an output, wherever the model is served."""

    @property
    def address(self) -> str | None:
        """The URL at which somebody else serves it. Two servers can have different models under one name."""

    @property
    def content(self) -> str | None:
        """What a model that the judge loads itself consists of. The cache uses this in place of its name.

        It is known only inside `running()`, and is None for somebody else's server.
        """

    def running(self) -> AbstractAsyncContextManager[None]: ...


@runtime_checkable
class Writer(Backend, Protocol):
    """A backend that generates text."""

    async def write(self, prompt: JudgePrompt, call: CallContext) -> Any:
        """Return the model's output as parsed JSON that conforms to the prompt's schema."""


@runtime_checkable
class Estimator(Backend, Protocol):
    """A backend that generates nothing, and answers with the probabilities of its next token."""

    async def estimate(self, questions: Sequence[str], call: CallContext) -> list[float]:
        """Return the probability of "yes" against "no" for each question."""


@runtime_checkable
class Classifier(Backend, Protocol):
    """A backend that is a sequence classifier, such as a reward model."""

    async def classify(self, prompt: str, response: str, call: CallContext) -> dict[str, list[float]]:
        """Return the logit and the probability of each of the model's labels. The prompt may be empty."""
