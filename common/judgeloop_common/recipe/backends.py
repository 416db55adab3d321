"""The models that a judge can ask."""

from typing import Annotated, Any, Literal
from urllib.parse import parse_qs, urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from judgeloop_common.recipe.base import DType, ModelName, Section
from judgeloop_common.recipe.vllm import VllmLaunch

_CACHE_WRITE_SHARE = 1.25


def _without_secrets(url: str) -> str:
    parts = urlsplit(url)
    if parts.username or parts.password or set(parse_qs(parts.query)) - {"api-version"}:
        raise ValueError(
            "a recipe's URL may hold no password, and no query but api-version. "
            "Put the key in an environment variable, and name that in `api_key_env`."
        )
    return url


class Prices(Section):
    """What a judge's model charges for tokens."""

    input: NonNegativeFloat
    """The price of a million input tokens."""
    output: NonNegativeFloat
    """The price of a million output tokens, reasoning included."""
    cached_input: NonNegativeFloat | None = None
    """The price of a million input tokens that hit the provider's cache. By default that of `input`."""

    cache_write: NonNegativeFloat | None = None
    """The price of a million input tokens that the provider reports as written to its cache. By default
    1.25 times `input`."""
    flex_share: NonNegativeFloat = 0.5
    """The share of these prices that a call costs when the flex tier serves it."""
    priority_share: NonNegativeFloat = 2
    """The same for the priority tier, which `extra_body` or the provider's project settings can ask for."""

    def cost(
        self, input_tokens: float, cached_tokens: float, output_tokens: float, cache_write_tokens: float = 0
    ) -> float:
        """Return the standard tier's price. `input_tokens` includes those read from and written to cache."""
        cached_price = self.input if self.cached_input is None else self.cached_input
        write_price = _CACHE_WRITE_SHARE * self.input if self.cache_write is None else self.cache_write
        plain_tokens = input_tokens - cached_tokens - cache_write_tokens
        reading = plain_tokens * self.input + cached_tokens * cached_price + cache_write_tokens * write_price
        return (reading + output_tokens * self.output) / 1e6

    def tier_share(self, tier: str | None) -> float:
        """Return the share of the standard price that a tier costs, given its name in a reply."""
        if tier == "flex":
            return self.flex_share
        return self.priority_share if tier in ("priority", "fast") else 1


class Endpoint(Section):
    """One deployment of a judge's model behind an OpenAI-compatible API, with its key and quotas."""

    url: Annotated[str, AfterValidator(_without_secrets)] | None = None
    """A base URL or a whole route, as the provider shows it. By default AZURE_OPENAI_ENDPOINT, or else
    JUDGE_API_BASE, or else OpenAI if OPENAI_API_KEY is set."""
    model: str | None = None
    """The model, or on Azure the deployment. By default AZURE_OPENAI_MODEL or JUDGE_MODEL."""
    api_key_env: Annotated[str, Field(min_length=1)] | None = None
    """The environment variable that holds the key. By default AZURE_OPENAI_API_KEY for Azure,
    OPENAI_API_KEY for OpenAI and JUDGE_API_KEY for any other server."""
    api_key_header: Annotated[str, Field(pattern=r"^[A-Za-z][\w-]*$")] | None = None
    """The header in which a gateway wants the key, such as x-api-key. By default a bearer token, or the
    header that Azure or its API Management asks for."""
    requests_per_minute: PositiveFloat | None = None
    """Space calls evenly to stay within this quota. Without it the judge learns the limit from 429s."""
    tokens_per_minute: PositiveFloat | None = None
    """Space calls evenly to stay within this quota of tokens. A call counts as its prompt plus
    `max_output_tokens`, as it does on Azure."""


class Decoding(Section):
    """How a model writes its verdicts."""

    temperature: NonNegativeFloat | None = None
    """The sampling temperature. It is left to the server by default, since reasoning models refuse it."""
    reasoning_effort: str | None = None
    """The reasoning effort, such as none, low or high, for models that take one."""
    thinking: bool | None = None
    """Turn a Qwen model's thinking on or off, on vLLM."""
    extra_body: dict[str, JsonValue] = {}
    """More fields for each request, such as {thinking_token_budget: 512}."""
    prices: Prices | None = None
    """What tokens cost, for the metrics and the spending caps."""


class OpenAIBackend(Decoding, Endpoint):
    """A judge's model behind an OpenAI-compatible API."""

    kind: Literal["openai"] = "openai"
    """Azure OpenAI, OpenAI, or any server that speaks their API."""
    api: Literal["chat", "responses"] | None = None
    """The API to use if the URL names no route. By default Responses on Azure and OpenAI, and Chat
    elsewhere."""
    auth: Literal["key", "entra"] = "key"
    """`entra` signs in to Azure with DefaultAzureCredential, and needs the `azure` extra."""
    entra_scope: str = "https://ai.azure.com/.default"
    """The audience of Entra ID tokens."""
    service_tier: Literal["default", "flex"] = "default"
    """With `flex`, calls go to the provider's half-price flex tier while the caller can wait, and to the
    standard tier when flex refuses or the verdict is about to be needed."""
    cache_breakpoint: bool | None = None
    """Mark where the text that a group shares ends. By default this begins once the provider reports writes
    to its prompt cache, which it charges for."""
    replicas: list[Endpoint] = []
    """More endpoints that serve the same model. They share the load, and stand in for one that fails.
    Each takes the keys that it leaves out from this backend."""


class VllmBackend(Decoding):
    """A judge's model on a vLLM server that the judge starts."""

    kind: Literal["vllm"]
    """A vLLM server that the judge starts for itself."""
    model: ModelName
    """A Hugging Face Hub id or a folder."""
    vllm: VllmLaunch = VllmLaunch()
    """How the server is started."""


class EmbeddedBackend(Section):
    """A judge's model that runs inside the judge service."""

    kind: Literal["embedded"]
    """A small model inside the service. It writes nothing, and scores by the probability of "yes"."""
    model: ModelName
    """A Hugging Face Hub id or a folder: a sequence-to-sequence model, or a causal chat model."""
    device: str = "auto"
    """The torch device: `auto` is CUDA if there is one, else cpu."""
    dtype: DType = "auto"
    """`auto` is bfloat16 on CUDA and float32 elsewhere."""
    batch_tokens: PositiveInt | None = None
    """Tokens in one forward pass: by default 512 on a CPU and 16,384 on a GPU."""


def _openai_by_default(value: Any) -> Any:
    return {"kind": "openai"} | value if isinstance(value, dict) else value


BackendConfig = Annotated[
    OpenAIBackend | VllmBackend | EmbeddedBackend,
    Field(discriminator="kind"),
    BeforeValidator(_openai_by_default),
]
