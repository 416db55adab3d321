"""What the rollout service asks of an engine."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Protocol


@dataclass(frozen=True)
class GroupRequest:
    prompt_ids: list[int]
    seeds: list[int]
    max_new_tokens: int
    """Already cut to what the context has room for."""
    temperature: float
    top_p: float
    stop_token_ids: frozenset[int]
    images: Sequence[bytes] = ()
    """In the order of their places in the prompt, which holds all of each one's tokens."""

    def has_ended(self, token_ids: list[int]) -> bool:
        return token_ids[-1] in self.stop_token_ids or len(token_ids) == self.max_new_tokens


@dataclass(frozen=True)
class Sample:
    index: int
    token_ids: list[int]
    logprobs: list[float]


@dataclass(frozen=True)
class Head:
    status: int
    content_type: str


class Engine(Protocol):
    """Raises `InputError` for a request or adapter that is wrong, and `UnavailableError` when it is down."""

    context_length: int
    float32: bool
    """It is known to compute in float32."""

    def generate(self, request: GroupRequest, adapter: str | None) -> AsyncGenerator[Sample]:
        """Each sample as it ends. Closing the generator aborts the rest."""

    async def load(self, adapter: str, folder: Path) -> None:
        """Make the PEFT adapter in `folder` usable. Neither the name nor the folder is ever used twice."""

    async def unload(self, adapter: str) -> None:
        """Forget an adapter that no request uses."""

    async def reload(self, folder: Path) -> None:
        """Take all weights from the Hugging Face model in `folder`, which may be deleted afterwards.

        Requests in flight pause, and go on under the new weights. After an error they may be any mix.
        """

    def openai(self, route: str, body: dict[str, Any], adapter: str | None) -> AsyncGenerator[Head | bytes]:
        """The reply to POST /v1/ROUTE: its head, and then its body in pieces."""

    async def progress(self) -> object:
        """Something that changes while the engine works. Raises if the engine does not answer."""

    async def died(self) -> NoReturn:
        """Raises if the engine ends."""
