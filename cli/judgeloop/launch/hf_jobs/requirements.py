"""Decides what a job installs, and finds a missing import or a conflict before any hardware is paid for."""

import importlib.metadata
import re
from collections.abc import Collection, Iterable, Iterator

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from judgeloop.check.machine import vllm_launches
from judgeloop.launch.bundle import find_user_code
from judgeloop_common.errors import InputError
from judgeloop_common.files import read_text
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.backends import OpenAIBackend


def extras(recipe: Recipe) -> list[str]:
    """List the extras of judgeloop that the recipe needs."""
    backends = recipe.judge.backends if recipe.starts_judge else []
    wanted = {
        "train": True,
        "vllm": any(launch.command[0] == "vllm" for launch in vllm_launches(recipe).values()),
        "quantize": recipe.model.quantization or recipe.train.optimizer == "adamw8bit",
        "azure": any(isinstance(b, OpenAIBackend) and b.auth == "entra" for b in backends),
        "agents": "mcp" in {str(environment.kind) for environment in recipe.environments.values()},
        "tracking": recipe.tracking.tensorboard or recipe.tracking.wandb,
    }
    return [extra for extra, needed in wanted.items() if needed]


def user_requirements(recipe: Recipe) -> list[Requirement]:
    """Read the recipe's requirements. Raises if they conflict or the job would lack a program or import."""
    for key, launch in vllm_launches(recipe).items():
        if launch.command[0] != "vllm" and "image" not in recipe.hf_jobs.model_fields_set:
            raise InputError(
                f"The job will have no `{launch.command[0]}`. Set {key} to [vllm, serve], "
                "or hf_jobs.image to an image that has it."
            )
    wanted = list(_read(recipe))
    if (recipe.mirror or "").startswith("s3"):
        wanted.append(Requirement("s3fs"))
    _refuse_conflicts(wanted, list(_dependencies("judgeloop", extras(recipe))))
    installed = _with_dependencies([Requirement(f"judgeloop[{','.join(extras(recipe))}]"), *wanted])
    providers = importlib.metadata.packages_distributions()
    for module, file in find_user_code(recipe).libraries.items():
        # One that is not installed here is optional, or else the check fails on it.
        if (names := providers.get(module)) and installed.isdisjoint(map(canonicalize_name, names)):
            raise InputError(
                f"{file} imports {module}, which the job would lack. Put "
                f"{names[0]}=={importlib.metadata.version(names[0])} in the file at hf_jobs.requirements."
            )
    return wanted


def _read(recipe: Recipe) -> Iterator[Requirement]:
    path = recipe.hf_jobs.requirements
    for number, line in enumerate(read_text(path, "requirements file").splitlines() if path else (), 1):
        if text := re.sub(r"(^|\s)#.*", "", line).strip():
            try:
                requirement = Requirement(text)
                if (requirement.url or "").startswith("file:"):
                    raise InvalidRequirement
            except InvalidRequirement:
                raise InputError(
                    f"{path}, line {number}: write one package, such as nltk==3.9.1 or NAME @ URL. "
                    "Local paths and pip's options do not reach the job."
                ) from None
            yield requirement


def _refuse_conflicts(wanted: list[Requirement], own: list[Requirement]) -> None:
    for requirement in wanted:
        pins = [
            rule.version
            for rule in requirement.specifier
            if rule.operator == "==" and "*" not in rule.version
        ]
        for other in own:
            same = canonicalize_name(other.name) == canonicalize_name(requirement.name)
            if same and not all(other.specifier.contains(pin, prereleases=True) for pin in pins):
                raise InputError(
                    f"hf_jobs.requirements has {requirement}, but judgeloop needs {other.specifier}."
                )


def _dependencies(distribution: str, extras: Collection[str]) -> Iterator[Requirement]:
    try:
        lines = importlib.metadata.requires(distribution) or ()
    except importlib.metadata.PackageNotFoundError:
        return
    for requirement in map(Requirement, lines):
        marker = requirement.marker
        if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield requirement


def _with_dependencies(requirements: Iterable[Requirement]) -> set[str]:
    """Name these distributions and all that they depend on, as far as this machine's installation knows.

    pip's resolver is not asked. It needs an index, and would build vLLM on a laptop that has no wheel of it.
    """
    waiting, seen = list(requirements), set()
    while waiting:
        requirement = waiting.pop()
        if (key := (canonicalize_name(requirement.name), frozenset(requirement.extras))) not in seen:
            seen.add(key)
            waiting += _dependencies(*key)
    return {name for name, _ in seen}
