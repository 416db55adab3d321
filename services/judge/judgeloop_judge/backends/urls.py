"""From a URL as somebody pasted it, or from the environment, to the route that is called."""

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
_AZURE_HOSTS = (".azure.com", ".azure.us", ".azure.cn")
_PATHS: dict[Api, str] = {"chat": "/chat/completions", "responses": "/responses"}


@dataclass(frozen=True)
class Route:
    url: str
    api: Api
    model: str
    provider: Literal["azure", "openai", "other"]
    dated: bool = False
    """One of Azure's routes with an api-version, which take a key only in the `api-key` header."""

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def name(self) -> str:
        """For messages and metrics. A query or a password could be a secret."""
        return f"{urlsplit(self.url).netloc.rpartition('@')[2]}/{self.model}"


def variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def default_url() -> str | None:
    openai = "https://api.openai.com/v1" if variable("OPENAI_API_KEY") and variable("JUDGE_MODEL") else None
    return variable("AZURE_OPENAI_ENDPOINT") or variable("JUDGE_API_BASE") or openai


def endpoints(config: OpenAIBackend) -> list[Endpoint]:
    """The backend's own endpoint and its replicas, each complete."""
    first = Endpoint(**{key: getattr(config, key) for key in Endpoint.model_fields})
    return [first, *(first.model_copy(update=e.model_dump(exclude_none=True)) for e in config.replicas)]


def find_route(endpoint: Endpoint, api: Api | None) -> Route:
    pasted = endpoint.url or default_url()
    if pasted is None and endpoint.model and variable("OPENAI_API_KEY"):
        pasted = "https://api.openai.com/v1"
    if pasted is None:
        raise InputError(NO_MODEL)
    origin, path, query = _split(pasted)
    host = urlsplit(origin).hostname or ""
    for named, suffix in _PATHS.items():
        if path.endswith(suffix):
            path, api = path.removesuffix(suffix), named
    deployment = re.search(r"/openai/deployments/([^/]+)$", path)
    dated = "api-version=" in query and bool(deployment or path.endswith("/openai"))
    azure = dated or deployment or host.endswith(_AZURE_HOSTS) or pasted == variable("AZURE_OPENAI_ENDPOINT")

    model = unquote(deployment[1]) if deployment else endpoint.model
    model = model or variable("AZURE_OPENAI_MODEL" if azure else "JUDGE_MODEL")
    if not model:
        raise InputError(
            f"The judge's model at {host} has no name. Set judge.backend.model, "
            f"or {'AZURE_OPENAI_MODEL' if azure else 'JUDGE_MODEL'}."
        )
    if not azure:
        provider: Literal["openai", "other"] = "openai" if host.endswith("api.openai.com") else "other"
        api = api or ("responses" if provider == "openai" else "chat")
        return Route(f"{origin}{path or '/v1'}{_PATHS[api]}{query}", api, model, provider)

    api = api or ("chat" if deployment else "responses")
    prefix = re.sub(r"(/openai(/v1|/deployments/[^/]+)?|/api/projects/[^/]+|/v1|/models)$", "", path)
    if not dated:
        kept = re.sub(r"api-version=\d[^&]*&?", "", query).rstrip("?&")  # v1 refuses a dated version
        return Route(f"{origin}{prefix}/openai/v1{_PATHS[api]}{kept}", api, model, "azure")
    middle = f"/deployments/{model}" if api == "chat" else ""
    return Route(f"{origin}{prefix}/openai{middle}{_PATHS[api]}{query}", api, model, "azure", dated=True)


def _split(pasted: str) -> tuple[str, str, str]:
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
