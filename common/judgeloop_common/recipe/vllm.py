"""Settings of a vLLM server that a service starts."""

from pydantic import Field, PositiveFloat, PositiveInt

from judgeloop_common.recipe.base import Section, Share


class VllmLaunch(Section):
    command: list[str] = Field(["vllm", "serve"], min_length=1)
    """What starts the server, which may live in another environment. The model and flags are added."""
    args: list[str] = []
    """More flags for the server, such as [--enforce-eager]."""
    env: dict[str, str] = {}
    """More environment variables for the server. Secrets do not belong here."""
    max_model_len: PositiveInt | None = None
    """The context length to serve. For rollout the default is the longest prompt plus the longest answer."""
    tensor_parallel: PositiveInt = 1
    """How many GPUs of one machine the model is split over."""
    gpu_memory_share: Share = 0.9
    """How much of each GPU vLLM takes. `run` lowers the default when the GPU is shared."""
    start_timeout_seconds: PositiveFloat = 1800
    """How long the server may take to download, load and answer."""
