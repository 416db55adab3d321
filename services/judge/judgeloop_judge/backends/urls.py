"""Turns a URL as somebody pasted it, or the environment's variables, into the route that is called."""

import os
import re
from dataclasses import dataclass
from typing import Literal
from urllib.parse import unquote, urlsplit

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.backends import Endpoint, OpenAIBackend

Api = Literal["chat", "responses"]

NO_MODEL = (
    "No judge model is configured. Set judge.backend in a recipe, or set AZURE_OPENAI_ENDPOINT, "
    "AZURE_OPENAI_MODEL and AZURE_OPENAI_API_KEY, or JUDGE_API_BASE and JUDGE_MODEL."
)
_AZURE_HOST = re.compile(
    r"\.((openai|services\.ai|cognitiveservices)\.azure|api\.cognitive\.(microsoft|azure))\.(com|us|cn)$"
)
"""Anybody can have another name under azure.com, such as a virtual machine's."""
_PATHS: dict[Api, str] = {"chat": "/chat/completions", "responses": "/responses"}


@dataclass(frozen=True)
class Route:
    """The full URL that is called, with the API that it speaks and the model that it serves."""

    url: str
    api: Api
    model: str
    key_variable: str
    """This variable holds its key by default. One provider's key must never be sent to another."""
    dated: bool = False
    """Azure's routes with an api-version are dated, and take a key only in the `api-key` header."""
    is_azure: bool = False

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def is_openai(self) -> bool:
        return _is_openai(self.host)

    @property
    def is_openai_or_azure(self) -> bool:
        return self.is_openai or self.is_azure

    @property
    def name(self) -> str:
        """The host and the model, for messages and metrics. A query or a password could be a secret."""
        return f"{urlsplit(self.url).netloc.rpartition('@')[2]}/{self.model}"


def variable(name: str) -> str | None:
    """Return an environment variable's value, or None if it is unset or blank."""
    return os.environ.get(name, "").strip() or None


def endpoints(config: OpenAIBackend) -> list[Endpoint]:
    """Return the backend's own endpoint and its replicas, each with the settings that it inherits."""
    first = Endpoint(**{key: getattr(config, key) for key in Endpoint.model_fields})
    replicas = [first.model_copy(update=replica.model_dump(exclude_none=True)) for replica in config.replicas]
    return [first, *replicas]


def endpoint_url(endpoint: Endpoint) -> str | None:
    """Return the endpoint's URL from the recipe or else from the environment, or None if neither has one."""
    on_openai = variable("OPENAI_API_KEY") and (endpoint.model or variable("JUDGE_MODEL"))
    named = endpoint.url or variable("AZURE_OPENAI_ENDPOINT") or variable("JUDGE_API_BASE")
    return named or ("https://api.openai.com/v1" if on_openai else None)


def find_route(endpoint: Endpoint, api: Api | None) -> Route:
    """Work out which URL, API, model and key an endpoint means. Raises `InputError` if one is missing."""
    if (pasted := endpoint_url(endpoint)) is None:
        raise InputError(NO_MODEL)
    origin, path, query = _split(pasted)
    host = urlsplit(origin).hostname or ""
    for named, suffix in _PATHS.items():
        if path.endswith(suffix):
            path, api = path.removesuffix(suffix), named
    deployment = re.search(r"/openai/deployments/([^/]+)$", path)
    dated = "api-version=" in query and bool(deployment or path.endswith("/openai"))
    azure = dated or deployment or _AZURE_HOST.search(host) or pasted == variable("AZURE_OPENAI_ENDPOINT")

    # The family is how the names of the provider's environment variables begin.
    if pasted == variable("JUDGE_API_BASE") and variable("JUDGE_API_KEY"):
        family = "JUDGE"
    elif azure:
        family = "AZURE_OPENAI"
    else:
        family = "OPENAI" if _is_openai(host) else "JUDGE"
    api = api or ("chat" if deployment or family == "JUDGE" else "responses")
    model_variable = "AZURE_OPENAI_MODEL" if family == "AZURE_OPENAI" else "JUDGE_MODEL"
    model = unquote(deployment[1]) if deployment else endpoint.model or variable(model_variable)
    if not model:
        raise InputError(f"Name the judge's model at {host}: set judge.backend.model or {model_variable}.")
    if azure:
        path, query = _on_azure(path, query, dated, model if api == "chat" else None)
    url = f"{origin}{path or '/v1'}{_PATHS[api]}{query}"
    return Route(url, api, model, f"{family}_API_KEY", dated, bool(azure))


def _is_openai(host: str) -> bool:
    return f".{host}".endswith(".api.openai.com")


def _on_azure(path: str, query: str, dated: bool, deployment: str | None) -> tuple[str, str]:
    """Return the base path and query on Azure.

    What comes before Azure's own part is a gateway's, and stays.
    """
    prefix = re.sub(r"(/openai(/v1|/deployments/[^/]+)?|/api/projects/[^/]+|/v1|/models)$", "", path)
    if dated:
        deployment_path = f"/deployments/{deployment}" if deployment else ""
        return f"{prefix}/openai{deployment_path}", query
    undated_query = re.sub(r"api-version=\d[^&]*&?", "", query).rstrip("?&")  # v1 takes no date
    return f"{prefix}/openai/v1", undated_query


def _split(pasted: str) -> tuple[str, str, str]:
    """Return the origin, the path and the query of a pasted URL, which may lack its scheme."""
    text = pasted.strip()
    if "://" not in text:  # people give a port for their own servers, which rarely have TLS
        text = f"http://{text}" if re.match(r"[^/]*:\d+(/|$)", text) else f"https://{text}"
    try:
        url = urlsplit(text)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"[\s<>\"]", text):
        raise InputError(
            "The URL of the judge's model is not valid. It should look like "
            "https://NAME.openai.azure.com or http://HOST:8000/v1."
        )
    return f"{url.scheme}://{url.netloc}", url.path.rstrip("/"), f"?{url.query}" if url.query else ""
