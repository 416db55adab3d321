"""What the rollout service asks of an engine."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Protocol

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"


@dataclass(frozen=True)
class GroupRequest:
    prompt_ids: list[int]
    seeds: list[int]
    max_new_tokens: int
    """Already cut to what the context has room for."""
    temperature: float
    top_p: float
    stop_token_ids: frozenset[int]


@dataclass(frozen=True)
class Sample:
    index: int
    token_ids: list[int]
    logprobs: list[float]


class Engine(Protocol):
    """Raises `InputError` for a request or adapter that is wrong, and `UnavailableError` when it is down."""

    context_length: int

    def generate(self, request: GroupRequest, adapter: str | None) -> AsyncGenerator[Sample]:
        """Each sample as it ends. Closing the generator aborts the rest."""

    async def load(self, adapter: str, folder: Path) -> None:
        """Make the PEFT adapter in `folder` usable. Neither the name nor the folder is ever used twice."""

    async def unload(self, adapter: str) -> None:
        """Forget an adapter that no request uses."""

    async def died(self) -> NoReturn:
        """Raises if the engine ends for good."""
