"""Shares one machine's cores and GPUs out among the services that `run` starts."""

import os
from dataclasses import dataclass, field

from judgeloop.needs import Need, local_needs, replica_names, require_gpus
from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.vllm import GPU_SHARE_VARIABLE, USABLE_GPU_SHARE


@dataclass
class Allotment:
    """One replica's share of the machine, as the variables and recipe overrides that it is started with."""

    service: str
    shares_gpu: bool
    gpus: list[str]
    gpu_share: float | None
    """Its part of each GPU's memory, if `run` had to choose one."""
    env: dict[str, str] = field(default_factory=dict)
    overrides: list[str] = field(default_factory=list)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share_out(recipe: Recipe, cores: int, gpus: list[str]) -> dict[str, Allotment]:
    """Return each replica's share, by its name. A value that the user has set is left alone."""
    needs = local_needs(recipe)
    if gpus:
        require_gpus(recipe, len(gpus), "this machine")
    threads = {} if "OMP_NUM_THREADS" in os.environ else _threads(needs, cores)
    placed = _place(needs, gpus)
    services_by_gpu = [[service for service in needs if gpu in placed[service]] for gpu in gpus]
    colocated = [services for services in services_by_gpu if len(services) > 1]
    splits = [_split_memory(recipe, services) for services in colocated]

    allotments = {}
    for service in needs:
        names = replica_names(service, recipe.rollout.replicas if service == "rollout" else 1)
        each = len(placed[service]) // len(names)
        # A service has one share for all its GPUs, so the most crowded decides.
        share = min((split[service] for split in splits if service in split), default=None)
        for number, name in enumerate(names):
            shares_gpu = any(service in services for services in colocated)
            own_gpus = placed[service][number * each :][:each]
            own = allotments[name] = Allotment(service, shares_gpu, own_gpus, share)
            if service in threads:
                own.env["OMP_NUM_THREADS"] = str(threads[service])
            if each:
                own.env["CUDA_VISIBLE_DEVICES"] = ",".join(own_gpus)
            if share and service == "judge":
                own.env[GPU_SHARE_VARIABLE] = str(share)
            elif share:
                section = "rollout.vllm" if service == "rollout" else "train"
                own.overrides.append(f"{section}.gpu_memory_share={share}")
    return allotments


def _threads(needs: dict[str, Need], cores: int) -> dict[str, int]:
    """Return the threads of each service's processes. More than the cores would spin in every matmul."""
    each, spare = divmod(cores, sum(need.processes for need in needs.values()))
    threads = {service: max(each, 1) for service, need in needs.items() if need.processes}
    if each:
        threads["trainer"] += spare // needs["trainer"].processes
    return threads


def _place(needs: dict[str, Need], gpus: list[str]) -> dict[str, list[str]]:
    """Each service takes the next GPUs. One for which too few are left takes the last ones, and shares."""
    placed, end = {}, 0
    for service, need in needs.items():
        end = min(end + need.gpus, len(gpus))
        placed[service] = gpus[end - need.gpus : end]
    return placed


def _split_memory(recipe: Recipe, services: list[str]) -> dict[str, float]:
    """Anything that the recipe has not given away is split evenly among the services that it leaves open."""
    asked = {
        "trainer": [recipe.train.gpu_memory_share],
        "rollout": [recipe.rollout.vllm.gpu_memory_share],
        "judge": [each.vllm.gpu_memory_share for each in recipe.judge.backends if each.kind == "vllm"],
    }
    given = sum(share or 0 for name in services for share in asked[name])
    if given > 1:
        raise InputError(
            f"The {' and '.join(services)} services share a GPU, "
            "but their gpu_memory_share adds up to over 1."
        )
    others = [name for name in services if None in asked[name] or not asked[name]]
    share = round((USABLE_GPU_SHARE - given) / max(len(others), 1), 2)
    if others and share <= 0:
        raise InputError(f"The {others[0]} service shares a GPU, but gpu_memory_share leaves it no memory.")
    return dict.fromkeys(others, share)
