"""What each service of a recipe computes with. `run` and the launchers give out cores and GPUs by it."""

from dataclasses import dataclass

from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.backends import EmbeddedBackend, VllmBackend
from judgeloop_common.recipe.judge import JudgeConfig
from judgeloop_common.recipe.vllm import VllmLaunch

_SET_BY = {
    "trainer": "train.ranks_per_node",
    "rollout": "rollout.replicas and rollout.vllm.tensor_parallel",
    "judge": "its backend's vllm.tensor_parallel",
}


@dataclass(frozen=True)
class Need:
    """The processes and GPUs that one replica of a service, or one node of the learner, computes with."""

    processes: int = 0
    """How many processes run a model."""
    gpus: int = 0


def trainer_need(recipe: Recipe) -> Need:
    return _on_torch(recipe.train.ranks_per_node, recipe.model.device)


def rollout_need(recipe: Recipe) -> Need:
    if recipe.rollout.engine == "embedded":
        return _on_torch(1, recipe.model.device)
    return Need() if recipe.rollout.vllm.url else _on_vllm(recipe.rollout.vllm)


def judge_need(judge: JudgeConfig) -> Need:
    """Return the need of the judge's largest model, since its models share its GPUs."""
    models = [_on_vllm(each.vllm) for each in judge.backends if isinstance(each, VllmBackend)]
    models += [_on_torch(1, each.device) for each in judge.backends if isinstance(each, EmbeddedBackend)]
    return Need(
        max((model.processes for model in models), default=0),
        max((model.gpus for model in models), default=0),
    )


def local_needs(recipe: Recipe) -> dict[str, Need]:
    """Return the need of each service that `run` starts, summed over its replicas."""
    needs = {"trainer": trainer_need(recipe)}
    if recipe.starts_rollout:
        one, replicas = rollout_need(recipe), recipe.rollout.replicas
        needs["rollout"] = Need(one.processes * replicas, one.gpus * replicas)
    if recipe.starts_judge:
        needs["judge"] = judge_need(recipe.judge)
    return needs


def require_gpus(recipe: Recipe, count: int, machine: str) -> None:
    """Services can share the GPUs of one machine, but the processes of one service cannot."""
    for service, need in local_needs(recipe).items():
        if need.gpus > count:
            raise InputError(
                f"The {service} service needs {need.gpus} GPUs, and {machine} has {count}. "
                f"Lower {_SET_BY[service]}, or use more GPUs."
            )


def replica_names(service: str, replicas: int) -> list[str]:
    """Name a service's replicas in logs and jobs: rollout, rollout-2 and so on."""
    return [service, *(f"{service}-{number}" for number in range(2, replicas + 1))]


def _on_torch(processes: int, device: str) -> Need:
    if device.startswith("cuda:") and device != "cuda:0":
        raise InputError(
            f"The device `{device}` holds only under `serve`: here each service is given its own GPUs. "
            "Write `cuda`, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    return Need(processes, 0 if device == "cpu" else processes)


def _on_vllm(launch: VllmLaunch) -> Need:
    return Need(launch.workers, launch.workers)
