"""What the pods are given: the recipe and its files in /project, and environment variables."""

import os
import secrets

from judgeloop.launch.bundle import LaunchBundle
from judgeloop.launch.variables import named_variables, needed_variables, recipe_variables
from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe
from judgeloop_common.service.auth import TOKEN_VARIABLE, environment_token
from judgeloop_common.service.serving import DEFAULT_HTTP_PORTS, GRPC_PORT_OFFSET

_CONFIG_MAP_BYTES = 2**20
_OF_THE_TRAINER_ALONE = ("AWS_", "FSSPEC_", "WANDB_")


def project_files(recipe: Recipe, hosts: dict[str, str]) -> dict[str, bytes]:
    """Return the files by their paths in /project. `hosts` names the Service of each service."""
    bundle = LaunchBundle(recipe, inputs=True, keep=list(recipe.kubernetes.claims.values()))
    settings = bundle.settings
    settings |= {"run_dir": "/runs/run", "discovery": None}
    for service, host in hosts.items():
        if settings[service]["tls"]:
            raise InputError(
                f"{service}.tls cannot be used on Kubernetes. Leave it to a mesh or the network."
            )
        port = DEFAULT_HTTP_PORTS[service]
        settings[service] |= {"host": "0.0.0.0", "http_port": port, "grpc_port": port + GRPC_PORT_OFFSET}
        if service != "trainer":
            settings[service]["url"] = f"{host}:{port + GRPC_PORT_OFFSET}"
    if recipe.judge.cache:
        settings["judge"]["cache"] = "/cache/verdicts.sqlite"

    text = bundle.recipe_text().encode()
    sizes = {file: file.stat().st_size for file in bundle.files.values()}
    if (total := len(text) + sum(sizes.values())) > _CONFIG_MAP_BYTES:
        largest = max(sizes, key=sizes.__getitem__, default="the recipe")
        raise InputError(
            f"The recipe and its files have {total / 2**20:.1f} MiB, and a ConfigMap holds 1. The largest is "
            f"{largest}. Put data and models on the Hub, or on a volume that kubernetes.claims names."
            + (" A fork's parent goes on such a volume too." if recipe.fork else "")
        )
    return {"recipe.yaml": text} | {name: file.read_bytes() for name, file in bundle.files.items()}


def trainers_claims(recipe: Recipe) -> set[str]:
    """Return the claims that hold a fork's parent and no other path of the recipe.

    Only the trainer mounts these, since a run's own claim is often for one node at a time.
    """
    others = recipe.model_dump_json(exclude={"fork", "kubernetes", "run_dir"})
    return {
        claim
        for claim, folder in recipe.kubernetes.claims.items()
        if recipe.fork and recipe.fork.run.is_relative_to(folder) and f'"{folder}' not in others
    }


def variables(recipe: Recipe) -> dict[str, dict[str, str]]:
    """Return each service's variables. A provider's key goes only to the service that calls it."""
    common = {TOKEN_VARIABLE: environment_token() or secrets.token_hex(32)}
    common |= {name: os.environ[name] for name in ("HF_TOKEN", "HF_ENDPOINT") if os.environ.get(name)}
    common |= named_variables("kubernetes.secret_variables", recipe.kubernetes.secret_variables)
    common |= recipe_variables(recipe)
    given = {service: dict(common) for service in (*DEFAULT_HTTP_PORTS, "learner")}
    judge_elsewhere = recipe.model_copy(
        update={"judge": recipe.judge.model_copy(update={"url": "elsewhere"})}
    )
    not_for_the_judge_alone = needed_variables(judge_elsewhere)
    for name, value in needed_variables(recipe).items():
        owners = list(given) if name in not_for_the_judge_alone else ["judge"]
        for service in ["trainer"] if name.startswith(_OF_THE_TRAINER_ALONE) else owners:
            given[service][name] = value
    return given
