"""The recipe's `slurm` and `hf_jobs` sections, which only `judgeloop launch` reads."""

import re
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from judgeloop_common.recipe.base import RecipePath, Section

_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60}
_OWN_OPTIONS = (
    *("--array", "--chdir", "--clusters", "--dependency", "--error", "--export", "--hold", "--job-name"),
    *("--nodes", "--ntasks", "--ntasks-per-node", "--output", "--signal", "--wait", "--wrap"),
)


def duration_seconds(duration: str) -> int:
    return sum(int(count) * _UNIT_SECONDS[unit] for count, unit in re.findall(r"(\d+)([dhm])", duration))


def _with_units(value: Any) -> Any:
    # Slurm's own forms mislead: its 12:00 is twelve minutes.
    if not (re.fullmatch(r"(\d+d)?(\d+h)?(\d+m)?", str(value)) and duration_seconds(str(value))):
        raise ValueError("write a time with its units, such as 45m, 12h or 1d12h.")
    return value


def _sbatch_option(option: str) -> str:
    if not re.fullmatch(r"--[a-z-]+(=[^\n\"\\]+)?", option):
        raise ValueError("write one long option, without quotes, such as --qos=high or --exclusive.")
    if (name := option.partition("=")[0]) in _OWN_OPTIONS:
        raise ValueError(f"the launcher decides {name} itself.")
    return option


Duration = Annotated[str, BeforeValidator(_with_units)]
Word = Annotated[str, Field(pattern=r"^[\w.,:@/+-]+$")]


class SlurmResources(Section):
    """What one Slurm job asks for."""

    partition: Word | None = None
    """The partition. By default the cluster's own."""
    time: Duration | None = None
    """The time limit, such as 45m, 12h or 1d12h. By default the partition's."""
    gpus: Annotated[str, Field(pattern=r"^(([\w.-]+:)?\d+|[A-Za-z][\w.-]*)$")] | None = None
    """The GPUs on each node: a number, a type such as a100, or both, as in a100:2. The number is by default
    one for each of the learner's ranks or of vLLM's workers, and none where the model's `device` is cpu."""
    cpus: PositiveInt | None = None
    """Cores on each node. By default 4 for each process that runs a model, and 2 in a job without one."""
    memory: Annotated[str, Field(pattern=r"^\d+[MGT]$")] | None = None
    """The memory on each node, such as 64G. By default a fifth more than `check` estimates, or in a job
    without a model the cluster's own."""
    options: list[Annotated[str, AfterValidator(_sbatch_option)]] = []
    """More options for sbatch, such as [--account=lab, --qos=high]. A job's own follow those of `slurm`."""


class SlurmConfig(SlurmResources):
    """The settings of `launch slurm`. Its own resources are the defaults of every job."""

    scratch: RecipePath | None = None
    """A folder that every node sees, for runs, caches and snapshots. By default $SCRATCH/judgeloop."""
    setup: list[str] = []
    """Bash lines that make `python3` one with judgeloop's libraries, such as `module load cuda`."""
    image: RecipePath | None = None
    """An Apptainer image with judgeloop's libraries. It is entered after the `setup` lines."""
    one_allocation: bool = False
    """Run all services in one job, on one node. Otherwise each has a job of its own."""
    trainer: SlurmResources = SlurmResources()
    """The trainer's job, which has `train.nodes` nodes. Here and in the next three, a key that is left out
    is taken from `slurm`."""
    rollout: SlurmResources = SlurmResources()
    """The job of each rollout replica."""
    judge: SlurmResources = SlurmResources()
    """The judge's job."""
    judges: dict[str, SlurmResources] = {}
    """Tasks that get a judge job to themselves. A key that is left out is first taken from `judge`."""
    max_restarts: NonNegativeInt = 10
    """How often each job is submitted again, after its time limit or a failure."""
    checkpoint_margin_seconds: int = Field(300, ge=10, le=65535)
    """How long before its time limit the trainer is told to save."""
    poll_seconds: PositiveInt = 60
    """How often each job asks Slurm about the others."""

    @model_validator(mode="after")
    def _resources_have_a_job(self) -> Self:
        for key in ("trainer", "rollout", "judge", "judges") if self.one_allocation else ():
            if getattr(self, key) not in (SlurmResources(), {}):
                raise ValueError(f"with `one_allocation` there is one job. Move the keys of `{key}` up.")
        return self


class HfJobsConfig(Section):
    """The settings of `launch hf-jobs`."""

    flavor: str | None = None
    """The hardware, such as l40sx1 or a100-large. It has no default, since it is paid for."""
    timeout: Duration = "4h"
    """How long the job may run, such as 45m or 1d12h."""
    scheduling_timeout: Duration = "30m"
    """How long the job may wait for its hardware, up to a day."""
    checkpoint_margin_seconds: PositiveInt = 300
    """How long before `timeout` the run is told to save and upload."""
    image: Annotated[str, Field(min_length=1)] = "python:3.12"
    """A public image with `python3` (3.11.4 or later) and pip."""
    requirements: RecipePath | None = None
    """A pip requirements file, for what your Python files import."""
    secret_variables: list[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]] = []
    """Names of more environment variables to pass. Those of the judge, tracker and mirror go anyway."""
    namespace: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    """The organisation that pays, and owns the private dataset judgeloop-jobs. By default you."""

    @model_validator(mode="after")
    def _times_make_sense(self) -> Self:
        if duration_seconds(self.timeout) <= self.checkpoint_margin_seconds:
            raise ValueError("`timeout` must be longer than `checkpoint_margin_seconds`.")
        if duration_seconds(self.scheduling_timeout) > _UNIT_SECONDS["d"]:
            raise ValueError("`scheduling_timeout` can be 1d at most.")
        return self
