"""Decides which pods a recipe needs, and the image and GPUs of each."""

import re
from dataclasses import dataclass, replace

from judgeloop.needs import Need, judge_need, rollout_need, trainer_need
from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.judge import JudgeConfig
from judgeloop_judge.api import narrowed, served_tasks

_TORCH_WITH_CUDA = "trainer-cuda"  # it can run any service


@dataclass(frozen=True)
class ServicePods:
    """The identical pods of one Deployment or Job, which run one service."""

    service: str
    image: str
    need: Need
    """What each pod computes with."""
    pods: int = 1
    tasks: tuple[str, ...] = ()
    """The tasks of a judge that serves only some of the recipe's."""
    suffix: str = ""
    """The suffix that sets a judge's name apart from those of the other judges."""


def workloads(recipe: Recipe) -> list[ServicePods]:
    """List the pods of each service that the run starts, the trainer's first."""
    need = trainer_need(recipe)
    found = [ServicePods("trainer", _TORCH_WITH_CUDA if need.gpus else "trainer", need)]
    if recipe.train.nodes > 1:
        found.append(replace(found[0], service="learner", pods=recipe.train.nodes - 1))
    if recipe.starts_rollout:
        need = rollout_need(recipe)
        embedded = _TORCH_WITH_CUDA if need.gpus else "rollout"
        image = "rollout-vllm" if recipe.rollout.engine == "vllm" else embedded
        found.append(ServicePods("rollout", image, need, recipe.rollout.replicas))
    return found + _judges(recipe) if recipe.starts_judge else found


def _judges(recipe: Recipe) -> list[ServicePods]:
    apart = list(dict.fromkeys(recipe.kubernetes.judges))
    if not apart:
        return [_judge(recipe.judge)]
    judges = []
    for number, task in enumerate(apart, 1):
        words = re.sub(r"[^a-z0-9]+", "-", task.lower())[:14]  # a task's name may be anything
        judges.append(_judge(narrowed(recipe.judge, [task]), (task,), f"-{number}-{words}".rstrip("-")))
    rest = tuple(task for task in served_tasks(recipe.judge) if task not in apart)
    return [*judges, _judge(narrowed(recipe.judge, rest), rest)] if rest else judges


def _judge(config: JudgeConfig, tasks: tuple[str, ...] = (), suffix: str = "") -> ServicePods:
    kinds, need = set(config.local_models), judge_need(config)
    if len(kinds) > 1:
        raise InputError(
            "A judge's image has either vLLM or the embedded judge. "
            "Keep their tasks apart, by listing those of one kind in kubernetes.judges."
        )
    image = f"judge-{kinds.pop()}" if kinds else "judge"
    on_cuda = image == "judge-embedded" and need.gpus
    return ServicePods("judge", _TORCH_WITH_CUDA if on_cuda else image, need, tasks=tasks, suffix=suffix)
