"""The recipe's `rollout` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from judgeloop_common.recipe.base import Addresses, Listener, RecipePath, Share
from judgeloop_common.recipe.vllm import VllmLaunch


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class VllmConfig(VllmLaunch):
    """The vLLM server of a rollout service, which it starts or attaches to."""

    url: str | None = None
    """Attach to this server instead of starting one. It must see adapters or weights at the same path."""
    api_key_env: str = "VLLM_API_KEY"
    """The environment variable that holds the attached server's key."""


class RolloutConfig(Listener):
    """The rollout service: its engine, and how it samples."""

    url: Addresses | None = None
    """Replicas that are already running: HTTP URLs, or HOST:PORT of their gRPC sides."""
    replicas: PositiveInt = 1
    """How many rollout services `run` and `launch` start, each with GPUs of its own."""
    engine: Literal["embedded", "vllm"] = "embedded"
    """`vllm` is for GPUs. `embedded` runs transformers inside the service, for laptops and tests."""
    max_new_tokens: PositiveInt = 256
    """The longest answer."""
    temperature: float = Field(1.0, ge=0.01)
    """The sampling temperature. The learner applies it too."""
    top_p: Share = 1.0
    """Sample from the likeliest tokens that hold this much probability. The learner applies it too."""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)] = Field(
        [], max_length=16
    )
    """Texts that end an answer, such as </answer>. The answer keeps the token that completes one."""
    max_batch: PositiveInt | None = None
    """Samples in the engine at once: by default 32 embedded and 256 on vLLM. Other groups wait their turn."""
    stall_seconds: PositiveFloat = 300
    """An engine that has work and makes no token for this long is frozen. vLLM is then restarted."""
    reload_seconds: PositiveFloat = 1800
    """Takes the place of `stall_seconds` while the engine reads full weights."""
    max_restarts: NonNegativeInt = 3
    """How often vLLM is restarted without a sample in between, before the service gives up."""
    allow_adapters_from: RecipePath | None = None
    """The folder from which /v1/load_lora_adapter may load. Without it that route is closed."""
    adapter_dir: RecipePath | None = None
    """Where adapters are written for the engine. By default a temporary folder."""
    vllm: VllmConfig = VllmConfig()
    """Settings of the vLLM engine."""

    @property
    def batch_size(self) -> int:
        """The most samples in the engine at once: `max_batch`, or the engine's default."""
        return self.max_batch or (256 if self.engine == "vllm" else 32)

    @model_validator(mode="after")
    def _attaching_is_possible(self) -> Self:
        if self.vllm.url and self.engine != "vllm":
            raise ValueError("`vllm.url` is set, so `engine` must be vllm.")
        if self.vllm.url and self.replicas > 1:
            raise ValueError("`vllm.url` is one server, which takes one service. Remove `replicas`.")
        return self
