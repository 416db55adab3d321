"""Finds an endpoint's key or token, and keeps it out of what the provider says."""

import re
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

from judgeloop_common.errors import InputError, require_extra, summarize
from judgeloop_common.recipe.backends import Endpoint, OpenAIBackend
from judgeloop_judge.backends.faults import Fault, FaultKind
from judgeloop_judge.backends.urls import Route, variable

_SHORTEST_REAL_KEY = 12


@dataclass(frozen=True)
class Credential:
    """A function that returns the current key or token, and the header in which to send it."""

    secret: Callable[[], Awaitable[str]] = field(repr=False)
    header: str = "Authorization"

    @classmethod
    def fixed(cls, secret: str, header: str = "Authorization") -> "Credential":
        async def give() -> str:
            return secret

        return cls(give, header)


async def find_credential(
    config: OpenAIBackend, endpoint: Endpoint, route: Route, stack: AsyncExitStack
) -> Credential:
    """Return the endpoint's key from the environment, or a source of Entra ID tokens that `stack` closes."""
    if config.auth == "entra":
        return await _entra(config.entra_scope, stack)
    name = endpoint.api_key_env or route.key_variable
    header = endpoint.api_key_header or ("api-key" if route.dated else "Authorization")
    if name == "AZURE_OPENAI_API_KEY" and not variable(name) and variable("AZURE_OPENAI_AD_TOKEN"):
        name, header = "AZURE_OPENAI_AD_TOKEN", "Authorization"
    key = variable(name)
    if key is None and name != "JUDGE_API_KEY":
        # Somebody who put the key itself in `api_key_env` must not find it in the log.
        shown = name if re.fullmatch(r"[A-Z][A-Z_\d]*", name) else "the variable that api_key_env names"
        raise InputError(f"The judge's model at {route.name} needs a key. Set {shown}, or use --env-file.")
    if key and not re.fullmatch(r"[!-~]+", key):
        raise InputError(f"{name} holds a space or a character that no key has. Copy the key again.")
    return Credential.fixed(key or "", header)


async def _entra(scope: str, stack: AsyncExitStack) -> Credential:
    for module in ("azure", "azure.identity"):
        require_extra("azure", module, "Entra ID")
    from azure.core.exceptions import AzureError, ClientAuthenticationError
    from azure.identity.aio import DefaultAzureCredential, get_bearer_token_provider

    provider = get_bearer_token_provider(await stack.enter_async_context(DefaultAzureCredential()), scope)
    signed_in = False

    async def token() -> str:
        nonlocal signed_in
        try:
            fresh: str = await provider()
        except AzureError as error:
            # The library reports an unreachable Entra as a failed sign-in too.
            denied = isinstance(error, ClientAuthenticationError) and not signed_in
            kind = FaultKind.DENIED if denied else FaultKind.OUTAGE
            raise Fault(kind, f"needs an Entra ID token: {summarize(error)}") from None
        signed_in = True
        return fresh

    return Credential(token)


def without_secret(message: str, secret: str) -> str:
    """Mask the key in a provider's message, which may quote it whole or show only its ends."""
    if len(secret) < _SHORTEST_REAL_KEY:
        return message.replace(secret, "[key]") if secret else message
    start, end = re.escape(secret[:6]), re.escape(secret[-4:])
    return re.sub(
        rf"{start}[\w*.-]*|[\w-]{{0,20}}[*.]{{3,200}}{end}", "[key]", message.replace(secret, "[key]")
    )
