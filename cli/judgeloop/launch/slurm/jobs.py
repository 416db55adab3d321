"""Decides which jobs a recipe needs, and what each asks Slurm for."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from judgeloop.check.hardware import on_one_machine
from judgeloop.launch.remote import cuda_overrides
from judgeloop.needs import (
    Need,
    judge_need,
    local_needs,
    replica_names,
    require_gpus,
    rollout_need,
    trainer_need,
)
from judgeloop.supervisor import free_ports
from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.clusters import SlurmResources, duration_seconds
from judgeloop_judge.api import narrowed, served_tasks

TRAINER = "trainer"
_SIGNAL_SLACK_SECONDS = 60  # Slurm may send a signal this much early
_MEMORY_OPTIONS = ("--mem", "--mem-per-cpu", "--mem-per-gpu")


@dataclass(frozen=True)
class Job:
    """One Slurm job: a service, or with `slurm.one_allocation` the whole run."""

    role: str
    """The name of the job's script and log, which also ends its name in the queue."""
    command: list[str]
    """judgeloop's arguments, run in the launch's folder."""
    resources: SlurmResources
    """What the job asks for on each node."""
    need: Need
    nodes: int = 1

    @property
    def gpus(self) -> int:
        return int((self.resources.gpus or "0").rpartition(":")[2])

    @property
    def threads(self) -> int:
        """The threads of each process that runs a model."""
        return max((self.resources.cpus or 1) // max(self.need.processes, 1), 1)


def plan_jobs(recipe: Recipe) -> list[Job]:
    """List the services' jobs, and last the trainer's."""
    slurm = recipe.slurm
    jobs = [_whole_run(recipe)] if slurm.one_allocation else _services(recipe)
    limit = jobs[-1].resources.time
    if limit and duration_seconds(limit) <= slurm.checkpoint_margin_seconds + _SIGNAL_SLACK_SECONDS:
        raise InputError(
            f"With a time of {limit} the trainer would be told to save as soon as it starts. "
            "Raise slurm.time, or lower slurm.checkpoint_margin_seconds."
        )
    on_cuda = cuda_overrides(recipe)
    return [replace(job, command=[*job.command, *on_cuda]) if job.gpus else job for job in jobs]


def with_memory(job: Job, recipe: Recipe, gibibytes: dict[str, int]) -> Job:
    """Give a job that runs a model its service's estimate, unless the user has asked for memory."""
    asked = job.resources
    has_option = any(option.partition("=")[0] in _MEMORY_OPTIONS for option in asked.options)
    if asked.memory or has_option or any(name.startswith("SBATCH_MEM_PER_") for name in os.environ):
        return job
    verb, service, *_ = job.command
    count = on_one_machine(recipe, gibibytes) if verb == "run" else gibibytes.get(service)
    if not (count and job.need.processes):
        return job
    return replace(job, resources=asked.model_copy(update={"memory": f"{count}G"}))


def _whole_run(recipe: Recipe) -> Job:
    if recipe.train.nodes > 1:
        raise InputError("slurm.one_allocation is one node. Remove it, or set train.nodes to 1.")
    needs = local_needs(recipe).values()
    together = Need(sum(need.processes for need in needs), sum(need.gpus for need in needs))
    own = SlurmResources(gpus=recipe.slurm.gpus, cpus=recipe.slurm.cpus or sum(map(_cpus, needs)))
    job = Job(TRAINER, ["run", "recipe.yaml"], _resources([recipe.slurm, own], together), together)
    if job.gpus:
        require_gpus(recipe, job.gpus, "slurm.gpus")
    return job


def _services(recipe: Recipe) -> list[Job]:
    slurm = recipe.slurm
    jobs = _judges(recipe) if recipe.starts_judge else []
    if recipe.starts_rollout:
        roles = replica_names("rollout", recipe.rollout.replicas)
        ports = free_ports("rollout") if len(roles) > 1 else []  # two of them may land on one node
        jobs += [
            _job(role, ["rollout", *ports], [slurm, slurm.rollout], rollout_need(recipe)) for role in roles
        ]
    trainer = _job(TRAINER, ["trainer"], [slurm, slurm.trainer], trainer_need(recipe))
    return [*jobs, replace(trainer, nodes=recipe.train.nodes)]


def _judges(recipe: Recipe) -> list[Job]:
    slurm = recipe.slurm
    if not slurm.judges:
        return [_job("judge", ["judge"], [slurm, slurm.judge], judge_need(recipe.judge))]
    groups = {
        "judge": ([task for task in served_tasks(recipe.judge) if task not in slurm.judges], slurm.judge)
    }
    for task, own in slurm.judges.items():
        role = "judge-" + re.sub(r"[^A-Za-z0-9_]+", "-", task)
        groups[f"{role}-{len(groups)}" if role in groups else role] = ([task], own)
    return [
        _job(
            role,
            ["judge", *free_ports("judge"), *(f"--task={task}" for task in tasks)],
            [slurm, slurm.judge, own],
            judge_need(narrowed(recipe.judge, tasks)),
        )
        for role, (tasks, own) in groups.items()
        if tasks
    ]


def _job(role: str, serving: list[str], layers: Sequence[SlurmResources], need: Need) -> Job:
    service, *arguments = serving
    job = Job(role, ["serve", service, "recipe.yaml", *arguments], _resources(layers, need), need)
    if 0 < job.gpus < need.gpus:
        raise InputError(
            f"The {role} job needs {need.gpus} GPUs on a node, and `slurm` gives it {job.resources.gpus}. "
            "Leave the number out of `gpus`, and it follows the recipe."
        )
    return job


def _resources(layers: Sequence[SlurmResources], need: Need) -> SlurmResources:
    """Merge layers of settings, of which later ones win.

    The first is for all jobs, so its GPUs are only for a job that needs any.
    """
    merged: dict[str, Any] = {"cpus": _cpus(need)}
    for depth, layer in enumerate(layers):
        keys = set(SlurmResources.model_fields) - (set() if depth or need.gpus else {"gpus"})
        merged |= layer.model_dump(include=keys, exclude_none=True)
    options = list(dict.fromkeys(option for layer in layers for option in layer.options))
    gpus = merged.get("gpus", str(need.gpus))
    if not gpus.rpartition(":")[2].isdecimal():  # only a type
        gpus += f":{need.gpus or 1}"
    return SlurmResources.model_validate(merged | {"options": options, "gpus": None if gpus == "0" else gpus})


def _cpus(need: Need) -> int:
    return 4 * need.processes or 2
