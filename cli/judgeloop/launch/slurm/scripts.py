"""The text of a launch's scripts: one for each job, and the one through which they all run Python."""

import os
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub.constants import HF_TOKEN_PATH

from judgeloop.launch.slurm.jobs import TRAINER, Job
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.base import ANY_PORT_VARIABLE
from judgeloop_common.recipe.clusters import duration_seconds
from judgeloop_common.recipe.secrets import secret_variables
from judgeloop_store.run import layout

# Each of these would otherwise be in the home folder.
_CACHES = {
    "XDG_CACHE_HOME": "xdg",
    "VLLM_CONFIG_ROOT": "vllm-config",
    "WANDB_DATA_DIR": "wandb-data",
    "WANDB_CONFIG_DIR": "wandb-config",
}
# These are on the node's own disk. On a shared one, processes that compile at once meet stale files.
_COMPILE_CACHES = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "VLLM_CACHE_ROOT": "vllm",
    "CUDA_CACHE_PATH": "cuda",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
}
_PATH_KEYS = (
    *("run_dir", "mirror", "run", "path", "name", "tokenizer", "adapter", "model", "teacher"),
    *("cache", "cert", "key", "allow_adapters_from", "adapter_dir", "cwd"),
)
_SUPERVISOR = "lib/judgeloop/launch/slurm/supervise.sh"


@dataclass(frozen=True)
class Scripts:
    """Writes the scripts of one launch, whose jobs run from `folder` and begin their names with `name`."""

    recipe: Recipe
    """The recipe, with the `run_dir` that the jobs use."""
    name: str
    folder: Path
    jobs: list[Job]

    def log(self, job: Job) -> Path:
        """Return a job's log file. A whole run writes run.log, since it keeps a trainer.log of its own."""
        return self.recipe.run_dir / layout.service_log("run" if job.command[0] == "run" else job.role)

    @property
    def events(self) -> Path:
        return self.recipe.run_dir / layout.service_log("slurm")

    def options(self, job: Job) -> dict[str, str]:
        """Return the job's sbatch options, by name."""
        asked, slurm = job.resources, self.recipe.slurm
        options = {
            "job-name": f"{self.name}-{job.role}",
            # Spelt out, because the variable is dropped as soon as any job has a value of its own.
            "partition": asked.partition or os.environ.get("SBATCH_PARTITION"),
            **{key: os.environ.get(f"SBATCH_{key.upper()}") for key in ("account", "qos", "constraint")},
            "time": asked.time and duration_seconds(asked.time) // 60,
            "nodes": job.nodes,
            "ntasks-per-node": 1,
            "cpus-per-task": asked.cpus,
            "mem": asked.memory,
            "gres": asked.gpus and f"gpu:{asked.gpus}",
            "signal": f"B:USR1@{slurm.checkpoint_margin_seconds}" if job.role == TRAINER else None,
            "chdir": self.folder,
            "output": str(self.log(job)).replace("%", "%%"),
            "open-mode": "append",
            "export": "ALL",
        }
        own = dict(option.removeprefix("--").partition("=")[::2] for option in asked.options)
        requeue = {} if "no-requeue" in own else {"requeue": ""}
        return {key: str(value) for key, value in options.items() if value} | requeue | own

    def sbatch(self, job: Job) -> str:
        slurm = self.recipe.slurm
        settings = {
            "folder": self.folder,
            "log": self.log(job),
            "events": self.events,
            "name": self.name,
            "role": job.role,
            "max_restarts": slurm.max_restarts,
            "poll_seconds": slurm.poll_seconds,
        }
        return _lines(
            "#!/bin/bash",
            *(_directive(key, value) for key, value in self.options(job).items()),
            *(f"{key}={_quote(value)}" for key, value in settings.items()),
            f"services=({' '.join(other.role for other in self.jobs if other.role != TRAINER)})",
            f"variables=({' '.join(self._variables(job))})",
            f'source "$folder/{_SUPERVISOR}"',
            shlex.join(["train" if job.role == TRAINER else "serve", *job.command]),
        )

    def _variables(self, job: Job) -> Iterator[str]:
        """These are set for the job's process only, so that a job which it submits does not inherit them."""
        yield f"{ANY_PORT_VARIABLE}=1"
        if not (self.recipe.mirror or "").startswith("hf://"):
            yield "HF_HUB_OFFLINE=1"
        if not self.recipe.slurm.one_allocation:  # where `run` shares the cores out
            yield f'"OMP_NUM_THREADS=${{OMP_NUM_THREADS:-{job.threads}}}"'

    def python(self, scratch: Path, recipe_folder: Path) -> str:
        """Return the text of python.sh, which sets the jobs' environment up and runs their Python."""
        slurm = self.recipe.slurm
        lines = [
            "#!/bin/bash",
            "# The jobs' Python, with this launch's copy of judgeloop.",
            'arguments=("$@") && set --  # a script that is sourced would take them for its own',
            f"export HF_TOKEN_PATH={_quote(HF_TOKEN_PATH)}",  # a login stays where it is
            f"cache={_quote(scratch / 'cache')}",
            'export HF_HOME="${HF_HOME:-$cache/huggingface}"',
            *(f'export {name}="$cache/{place}"' for name, place in _CACHES.items()),
            'kernels="${SLURM_TMPDIR:-${TMPDIR:-/tmp}}/judgeloop-kernels-$UID"',
            'mkdir -m 700 "$kernels" 2>/dev/null',
            "# What is in that folder will be run, so it must be nobody else's.",
            "[[ -d $kernels && -O $kernels && ! -L $kernels ]] || kernels=$(mktemp -d || mktemp -d -p /tmp)",
            *(f'export {name}="$kernels/{place}"' for name, place in _COMPILE_CACHES.items()),
        ]
        # Jobs inherit the launch's environment, which has the variables that stand for secrets.
        setup = self.recipe.model_dump(mode="json", include={"slurm"})["slurm"]["setup"]
        lines += [f': "${{{name}:?is needed by slurm.setup}}"' for name in secret_variables(setup)]
        if setup:
            lines.append(f"cd {_quote(recipe_folder)} || exit")
        for number, line in enumerate(setup, 1):
            lines.append(
                f"{{ {line}\n}} || {{ echo 'error: Line {number} of slurm.setup failed.' >&2; exit 2; }}"
            )
        lines.append(f"cd {_quote(self.folder)} || exit")
        if slurm.image:
            return _lines(*lines, *self._apptainer_lines(slurm.image, scratch))
        python = "python3" if slurm.setup else _quote(sys.executable)
        return _lines(
            *lines,
            'export PYTHONPATH="$PWD/lib${PYTHONPATH:+:$PYTHONPATH}"',
            f'exec {python} -P "${{arguments[@]}}"',
        )

    def _apptainer_lines(self, image: Path, scratch: Path) -> list[str]:
        folders = {_nearest_folder(path) for path in (scratch, *_paths(self.recipe.model_dump(mode="json")))}
        outermost = sorted(folder for folder in folders if folders.isdisjoint(folder.parents))
        return [
            'mkdir -p "$HF_HOME"',
            'exec apptainer exec ${CUDA_VISIBLE_DEVICES:+--nv} --pwd "$PWD" --bind "$HF_HOME" \\',
            '    --bind "$kernels" \\',
            *(f"    --bind {_quote(folder)} \\" for folder in outermost),
            f'    {_quote(image)} env PYTHONNOUSERSITE=1 PYTHONPATH="$PWD/lib" \\',
            # An image's own variables would win over those that it inherits.
            *(f'    {name}="${name}" \\' for name in ("HF_HOME", *_CACHES, *_COMPILE_CACHES)),
            '    python3 -P "${arguments[@]}"',
        ]


def _paths(settings: object, key: str = "") -> Iterator[Path]:
    """Yield the paths that the jobs read or write outside the launch's folder."""
    if isinstance(settings, dict):
        for name, value in settings.items():
            yield from _paths(value, name)
    elif isinstance(settings, list):
        for value in settings:
            yield from _paths(value, key)
    elif isinstance(settings, str) and key in _PATH_KEYS and settings.startswith(("/", "file://")):
        yield Path(settings.removeprefix("file://"))


def _nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


def _directive(key: str, value: str) -> str:
    quoted = value if shlex.quote(value) == value else f'"{value}"'
    return f"#SBATCH --{key}={quoted}" if value else f"#SBATCH --{key}"


def _quote(value: object) -> str:
    return shlex.quote(str(value))


def _lines(*lines: str) -> str:
    return "\n".join(lines) + "\n"
