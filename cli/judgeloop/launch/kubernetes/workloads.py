"""Which pods a recipe needs, and the image and GPUs of each."""

import math
import re
from dataclasses import dataclass

from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.backends import EmbeddedBackend, VllmBackend
from judgeloop_common.recipe.judge import JudgeConfig
from judgeloop_common.recipe.vllm import VllmLaunch
from judgeloop_judge.catalog import narrowed, served_tasks

_PARALLEL = re.compile(r"(?:^| )(?:--(?:tensor|pipeline|data)[-_]parallel[-_]size|-[tpd]p)[ =](\d+)")
_TORCH_WITH_CUDA = "trainer-cuda"  # it can run any service


@dataclass(frozen=True)
class Workload:
    service: str
    image: str
    gpus: int = 0
    tasks: tuple[str, ...] = ()
    """Of a judge that serves only some."""
    suffix: str = ""
    """Sets its name apart from those of the other judges."""


def workloads(recipe: Recipe) -> list[Workload]:
    found = [_on_torch("trainer", recipe.model.device)]
    if not recipe.rollout_addresses:
        if recipe.rollout.engine == "embedded":
            found.append(_on_torch("rollout", recipe.model.device))
        else:
            vllm = recipe.rollout.vllm
            found.append(Workload("rollout", "rollout-vllm", 0 if vllm.url else _vllm_gpus(vllm)))
    return found if recipe.judge_addresses else found + _judges(recipe)


def _judges(recipe: Recipe) -> list[Workload]:
    apart = list(dict.fromkeys(recipe.kubernetes.judges))
    if not apart:
        return [_judge(recipe.judge)]
    judges = []
    for number, task in enumerate(apart, 1):
        words = re.sub(r"[^a-z0-9]+", "-", task.lower())[:14]  # a task's name may be anything
        judges.append(_judge(narrowed(recipe.judge, [task]), (task,), f"-{number}-{words}".rstrip("-")))
    rest = tuple(task for task in served_tasks(recipe.judge) if task not in apart)
    return [*judges, _judge(narrowed(recipe.judge, rest), rest)] if rest else judges


def _judge(config: JudgeConfig, tasks: tuple[str, ...] = (), suffix: str = "") -> Workload:
    servers = [backend.vllm for backend in config.backends if isinstance(backend, VllmBackend)]
    devices = {backend.device for backend in config.backends if isinstance(backend, EmbeddedBackend)}
    if servers and devices:
        raise InputError(
            "No image has both vLLM and the embedded judge. "
            "Keep their tasks apart, by listing those of one kind in kubernetes.judges."
        )
    if servers:
        return Workload("judge", "judge-vllm", max(map(_vllm_gpus, servers)), tasks, suffix)
    if devices - {"cpu"}:
        return Workload("judge", _TORCH_WITH_CUDA, 1, tasks, suffix)
    return Workload("judge", "judge-embedded" if devices else "judge", 0, tasks, suffix)


def _on_torch(service: str, device: str) -> Workload:
    return Workload(service, service) if device == "cpu" else Workload(service, _TORCH_WITH_CUDA, 1)


def _vllm_gpus(launch: VllmLaunch) -> int:
    return math.prod(map(int, _PARALLEL.findall(" ".join(launch.args))))
