"""Which jobs a recipe needs, and what each asks Slurm for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from judgeloop.launch.bundle import cuda_overrides
from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.backends import EmbeddedBackend, VllmBackend
from judgeloop_common.recipe.clusters import SlurmResources, duration_seconds
from judgeloop_common.recipe.judge import JudgeConfig
from judgeloop_judge.catalog import narrowed, served_tasks

TRAINER = "trainer"
_SIGNAL_SLACK_SECONDS = 60  # Slurm may send a signal this much early


@dataclass(frozen=True)
class Job:
    role: str
    """Names its script and log, and ends its name in the queue."""
    command: list[str]
    """judgeloop's arguments, run in the launch's folder."""
    resources: SlurmResources


def plan_jobs(recipe: Recipe) -> list[Job]:
    """The services, and last the trainer."""
    slurm, on_gpu = recipe.slurm, recipe.model.device != "cpu"
    services = [] if recipe.judge_addresses else _judges(recipe)
    if not recipe.rollout_addresses:
        engine = [] if recipe.rollout.vllm.url else [on_gpu or recipe.rollout.engine == "vllm"]
        resources = _resources([slurm, slurm.rollout], engine)
        services.append(Job("rollout", ["serve", "rollout", "recipe.yaml"], resources))
    trainer = Job(TRAINER, ["serve", "trainer", "recipe.yaml"], _resources([slurm, slurm.trainer], [on_gpu]))
    limit = trainer.resources.time
    if limit and duration_seconds(limit) <= slurm.checkpoint_seconds + _SIGNAL_SLACK_SECONDS:
        raise InputError(
            f"With a time of {limit} the trainer would be told to save as soon as it starts. "
            "Raise slurm.time, or lower slurm.checkpoint_seconds."
        )
    if not slurm.one_allocation:
        return [_on_its_gpu(job, recipe) for job in (*services, trainer)]
    parts = [job.resources for job in (*services, trainer)]
    gpus = next(
        (gpus for gpus in (slurm.gpus, *(part.gpus for part in parts)) if gpus not in (None, "0")), None
    )
    together = {"gpus": gpus, "cpus": slurm.cpus or sum(part.cpus or 0 for part in parts)}
    whole = Job(TRAINER, ["run", "recipe.yaml"], trainer.resources.model_copy(update=together))
    return [_on_its_gpu(whole, recipe)]


def _on_its_gpu(job: Job, recipe: Recipe) -> Job:
    overrides = cuda_overrides(recipe) if job.resources.gpus else ()
    return replace(job, command=[*job.command, *overrides])


def _judges(recipe: Recipe) -> list[Job]:
    slurm, command = recipe.slurm, ["serve", "judge", "recipe.yaml"]
    if not slurm.judges:
        return [Job("judge", command, _resources([slurm, slurm.judge], _models(recipe.judge)))]
    groups = {
        "judge": ([task for task in served_tasks(recipe.judge) if task not in slurm.judges], slurm.judge)
    }
    for task, own in slurm.judges.items():
        role = "judge-" + re.sub(r"[^A-Za-z0-9_]+", "-", task)
        groups[f"{role}-{len(groups)}" if role in groups else role] = ([task], own)
    command += ["judge.http_port=0", "judge.grpc_port=0"]  # two of them may land on one node
    return [
        Job(
            role,
            [*command, *(f"--task={task}" for task in tasks)],
            _resources([slurm, slurm.judge, own], _models(narrowed(recipe.judge, tasks))),
        )
        for role, (tasks, own) in groups.items()
        if tasks
    ]


def _models(judge: JudgeConfig) -> list[bool]:
    local = [backend for backend in judge.backends if isinstance(backend, EmbeddedBackend | VllmBackend)]
    return [isinstance(backend, VllmBackend) or backend.device != "cpu" for backend in local]


def _resources(layers: Sequence[SlurmResources], models: list[bool]) -> SlurmResources:
    """Later layers win. `models` says, for each that the job runs, whether it wants a GPU."""
    merged = {"gpus": "1" if any(models) else None, "cpus": 4 if models else 2}
    for depth, layer in enumerate(layers):
        keys = set(SlurmResources.model_fields) - (set() if depth or any(models) else {"gpus"})
        merged |= layer.model_dump(include=keys, exclude_none=True)
    options = list(dict.fromkeys(option for layer in layers for option in layer.options))
    gpus = None if merged["gpus"] == "0" else merged["gpus"]
    return SlurmResources.model_validate(merged | {"options": options, "gpus": gpus})
