"""An engine generates tokens from a model. This module says what the rollout service asks of one."""

from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Protocol


@dataclass(frozen=True)
class GroupRequest:
    """A request for several samples of one prompt, one for each seed."""

    prompt_ids: list[int]
    seeds: list[int]
    max_new_tokens: int
    """The limit is already cut to what the context has room for."""
    temperature: float
    top_p: float
    stop_token_ids: frozenset[int]
    images: Sequence[bytes] = ()
    """The image files, in the prompt's order. The prompt already holds all of each image's tokens."""
    urgent: bool = False
    """Whether it goes ahead of the samples that wait inside the engine, as a probe does."""
    stop: Sequence[str] = ()
    """A sample also ends with the token that completes one of these texts."""
    decode: Callable[[list[int]], str] | None = None
    """An engine that looks for `stop` through `has_ended` sets this."""

    def has_ended(self, token_ids: list[int]) -> bool:
        """Return whether a sample with these tokens has met a stop token, a stop text or the length limit."""
        if self.stop and self.decode:
            # No token is shorter than a byte. One more is decoded, since a first one may lose its space.
            ending = self.decode(token_ids[-1 - max(len(text.encode()) for text in self.stop) :])
            if any(text in ending for text in self.stop):
                return True
        return token_ids[-1] in self.stop_token_ids or len(token_ids) == self.max_new_tokens


@dataclass(frozen=True)
class Sample:
    """One generated sample, with the logprob of each token under the distribution that it was drawn from."""

    index: int
    """The index of its seed in the request."""
    token_ids: list[int]
    logprobs: list[float]


@dataclass(frozen=True)
class ResponseHead:
    """The status and content type of an HTTP reply, which come before its body."""

    status: int
    content_type: str


class Engine(Protocol):
    """The interface that the embedded engine and vLLM both implement.

    Methods raise `InputError` for a wrong request or adapter, and `UnavailableError` when the engine is down.
    """

    context_length: int
    float32: bool
    """Whether the engine is known to compute in float32."""

    def generate(self, request: GroupRequest, adapter: str | None) -> AsyncGenerator[Sample]:
        """Yield each sample as it ends. Closing the generator aborts the rest."""

    async def load(self, adapter: str, folder: Path) -> None:
        """Make the PEFT adapter in `folder` usable. Neither the name nor the folder is ever used twice."""

    async def unload(self, adapter: str) -> None:
        """Forget an adapter that no request uses."""

    async def reload(self, folder: Path) -> None:
        """Take all weights from the Hugging Face model in `folder`, which may be deleted afterwards.

        Requests in flight pause, and go on under the new weights. After an error they may be any mix.
        """

    def openai(
        self, route: str, body: dict[str, Any], adapter: str | None
    ) -> AsyncGenerator[ResponseHead | bytes]:
        """Yield the reply to POST /v1/ROUTE: its head, and then its body in chunks."""

    async def progress(self) -> object:
        """Return a value that changes while the engine works. Raise if the engine does not answer."""

    async def died(self) -> NoReturn:
        """Wait for the engine to end, and then raise the cause."""
