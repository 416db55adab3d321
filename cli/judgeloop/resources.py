"""Shares one machine's cores and GPUs out among the services that `run` starts."""

import os
from dataclasses import dataclass, field

from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.vllm import VllmLaunch

_USABLE_GPU_SHARE = 0.9  # the rest is for each process's CUDA context


@dataclass
class Allotment:
    env: dict[str, str] = field(default_factory=dict)
    overrides: list[str] = field(default_factory=list)
    shares_gpu: bool = False


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share_out(recipe: Recipe, services: list[str], cores: int, gpus: list[str]) -> dict[str, Allotment]:
    """What each of `services` gets. A value that the user has set is left alone."""
    allotments = {name: Allotment() for name in services}
    computes = {
        "trainer": True,
        "rollout": not recipe.rollout.vllm.url,
        "judge": bool(recipe.judge.local_models),
    }
    workers = [name for name in computes if name in services and computes[name]]

    # Threads beyond the cores would spin against each other in every matrix product.
    each, spare = divmod(cores, len(workers))
    for name in workers if "OMP_NUM_THREADS" not in os.environ else ():
        threads = max(each + spare if each and name == "trainer" else each, 1)
        allotments[name].env["OMP_NUM_THREADS"] = str(threads)

    if gpus:
        if recipe.model.device == "cpu":
            on_cpu = ("trainer", "rollout") if recipe.rollout.engine == "embedded" else ("trainer",)
            workers = [name for name in workers if name not in on_cpu]
        _share_gpus(recipe, {name: allotments[name] for name in workers}, gpus)
    return allotments


def _share_gpus(recipe: Recipe, workers: dict[str, Allotment], gpus: list[str]) -> None:
    """The learner, the engine and a judge get one each while they last, and then share the last."""
    placed = {name: gpus[min(place, len(gpus) - 1)] for place, name in enumerate(workers)}
    spare = gpus[len(workers) :]  # for a vLLM whose recipe asks for tensor parallelism
    large = "judge" if "vllm" in recipe.judge.local_models and "judge" in workers else "rollout"
    for name, allotment in workers.items():
        allotment.env["CUDA_VISIBLE_DEVICES"] = ",".join([placed[name], *(spare if name == large else ())])
    tenants = {name: allotment for name, allotment in workers.items() if placed[name] == gpus[-1]}
    if len(tenants) > 1:
        _split_memory(recipe, tenants)


def _split_memory(recipe: Recipe, tenants: dict[str, Allotment]) -> None:
    """What the recipe has not given away is split evenly. A resolved recipe spells out the defaults too."""
    launches: dict[str, list[VllmLaunch]] = {
        "rollout": [recipe.rollout.vllm],
        "judge": [backend.vllm for backend in recipe.judge.backends if backend.kind == "vllm"],
    }
    default = VllmLaunch().gpu_memory_share
    asked = {
        name: [own.gpu_memory_share for own in launches[name] if own.gpu_memory_share != default]
        for name in launches
    }
    asked["trainer"] = [recipe.train.gpu_memory_share] if recipe.train.gpu_memory_share < 1 else []
    chosen = {name: sum(asked[name]) for name in tenants if asked[name]}
    if sum(chosen.values()) > 1:
        raise InputError(
            f"The {' and '.join(chosen)} services share a GPU, but their gpu_memory_share adds up to over 1."
        )
    for allotment in tenants.values():
        allotment.shares_gpu = True
    for name in tenants.keys() - chosen.keys():
        share = round((_USABLE_GPU_SHARE - sum(chosen.values())) / (len(tenants) - len(chosen)), 2)
        if share <= 0:
            raise InputError(f"The {name} service shares a GPU, but gpu_memory_share leaves it no memory.")
        if name == "judge":
            tenants[name].env["JUDGELOOP_GPU_SHARE"] = str(share)
        else:
            section = "rollout.vllm" if name == "rollout" else "train"
            tenants[name].overrides.append(f"{section}.gpu_memory_share={share}")
