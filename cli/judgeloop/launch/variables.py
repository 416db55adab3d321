"""The environment variables that a recipe's services read. Any of them may hold a secret."""

import os

from judgeloop.launch.bundle import FOR_LAUNCHERS
from judgeloop_common.errors import InputError
from judgeloop_common.logs import LEVEL_VARIABLE
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.backends import OpenAIBackend
from judgeloop_common.recipe.secrets import secret_variables
from judgeloop_common.service.auth import TOKEN_VARIABLE
from judgeloop_judge.api import ABFORGE_PREFIXES, endpoint_url, endpoints, find_route

_MODEL_NAMES = ("AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_MODEL", "JUDGE_API_BASE", "JUDGE_MODEL")
_OPENAI_ACCOUNT = ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_CUSTOM_HEADERS")
_ENTRA = ("AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET", "AZURE_TENANT_ID")
_WANDB = ("WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_MODE")


def needed_variables(recipe: Recipe) -> dict[str, str]:
    """Return the variables that the services read and that are set here. An unused key stays behind."""
    names = {LEVEL_VARIABLE}
    if recipe.judge_addresses or recipe.rollout_addresses:
        names |= {TOKEN_VARIABLE, "REWARD_URL"}
    if recipe.starts_judge:
        for prefixes in ABFORGE_PREFIXES.values():
            names |= _starting_with(*prefixes)
        for backend in recipe.judge.backends:
            names |= _of_backend(backend) if isinstance(backend, OpenAIBackend) else set()
    if recipe.rollout.vllm.url:
        names.add(recipe.rollout.vllm.api_key_env)
    for environment in recipe.environments.values():
        names.update(getattr(environment, "variables", ()))
    if recipe.tracking.wandb:
        names.update(_WANDB)
    if (recipe.mirror or "").startswith("s3"):
        names |= _starting_with("AWS_", "FSSPEC_S3") - {"AWS_PROFILE"}
    return {name: os.environ[name] for name in sorted(names) if os.environ.get(name)}


def recipe_variables(recipe: Recipe) -> dict[str, str]:
    """Return the variables that stand for the secrets in a bundle's recipe. Every service needs them."""
    return secret_variables(recipe.model_dump(mode="json", exclude={*FOR_LAUNCHERS}))


def named_variables(key: str, names: list[str]) -> dict[str, str]:
    """Return the variables that the recipe lists under `key`, or raise if one is not set."""
    for number, name in enumerate(names, 1):
        if not os.environ.get(name):  # which is not shown, in case it is the secret itself
            raise InputError(f"Variable {number} of {key} is not set. Set it, or use --env-file.")
    return {name: os.environ[name] for name in names}


def _of_backend(backend: OpenAIBackend) -> set[str]:
    names = {*_MODEL_NAMES, *(_ENTRA if backend.auth == "entra" else ())}
    for endpoint in filter(endpoint_url, endpoints(backend)):  # a judge may need no model
        route = find_route(endpoint, backend.api)
        names.add(endpoint.api_key_env or route.key_variable)
        names.update(_OPENAI_ACCOUNT if route.is_openai else ())
    return names | ({"AZURE_OPENAI_AD_TOKEN"} if "AZURE_OPENAI_API_KEY" in names else set())


def _starting_with(*prefixes: str) -> set[str]:
    return {name for name in os.environ if name.startswith(prefixes)}
