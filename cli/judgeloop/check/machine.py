"""Checks that this machine can run the recipe at all."""

import glob
import importlib
import shutil
import sysconfig
import tempfile
from pathlib import Path

from judgeloop.check.report import Report, size
from judgeloop_common.errors import InputError, cause_of, require_extra, summarize
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.backends import VllmBackend
from judgeloop_common.recipe.data import HUB_PREFIX
from judgeloop_common.recipe.vllm import VllmLaunch
from judgeloop_common.service.auth import require_auth_off_loopback
from judgeloop_store.run import layout

TRAINING_LIBRARIES = ("torch", "transformers", "peft", "pyarrow", "numpy")


def require_write_access(run_dir: Path) -> None:
    """Try to write where the run will. This leaves nothing behind, not even the folder."""
    try:
        tempfile.TemporaryFile(dir=_nearest_existing(run_dir)).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to the run folder {run_dir}: {cause_of(error)}. Set run_dir."
        ) from None


def require_disk_space(run_dir: Path, checkpoint_bytes: float, log_bytes: float, report: Report) -> None:
    free = shutil.disk_usage(_nearest_existing(run_dir)).free
    saved = sum(file.stat().st_size for file in run_dir.glob(f"{layout.ANY_CHECKPOINT}/**/*"))
    if free + saved < checkpoint_bytes:
        raise InputError(
            f"Checkpoints need {size(checkpoint_bytes)}, and the disk of {run_dir} has {size(free)} free. "
            "Set run_dir to another disk, or lower train.keep_checkpoints."
        )
    needs = f"{size(checkpoint_bytes)} of checkpoints and up to {size(log_bytes)} of rollout log"
    report.add("Disk", f"{needs}; {size(free)} free for {run_dir}")
    if free + saved < checkpoint_bytes + log_bytes:
        report.warnings.append("The rollout log may fill the disk. Set run_dir to a larger one.")


def require_auth_on_listeners(recipe: Recipe) -> None:
    require_auth_off_loopback("trainer", recipe.trainer)
    if recipe.starts_judge:
        require_auth_off_loopback("judge", recipe.judge)
    if recipe.starts_rollout:
        require_auth_off_loopback("rollout", recipe.rollout)


def require_data_files(recipe: Recipe) -> None:
    """Find the commonest fault before the seconds that importing torch takes."""
    for key, sources in (("train", recipe.data.train), ("val", recipe.data.val or ())):
        for path in (source.path for source in sources):
            if not (path.startswith(HUB_PREFIX) or Path(path).exists() or glob.glob(path, recursive=True)):  # noqa: PTH207
                raise InputError(f"There is no data file or folder {path}. Put it there, or set data.{key}.")


def vllm_launches(recipe: Recipe) -> dict[str, VllmLaunch]:
    """List the vLLM servers that the run starts, each under the recipe key of its command."""
    rollout = recipe.rollout
    launches: dict[str, VllmLaunch] = {}
    if recipe.starts_rollout and rollout.engine == "vllm" and not rollout.vllm.url:
        launches["rollout.vllm.command"] = rollout.vllm
    for backend in recipe.judge.backends if recipe.starts_judge else ():
        if isinstance(backend, VllmBackend):
            launches[f"vllm.command of the judge's {backend.model}"] = backend.vllm
    return launches


def require_programs(recipe: Recipe) -> None:
    from judgeloop_trainer.api import require_trackers

    require_trackers(recipe.tracking)
    if recipe.model.quantization or recipe.train.optimizer == "adamw8bit":
        require_extra("quantize", "bitsandbytes", "Training in 4 or 8 bits")
    for key, launch in vllm_launches(recipe).items():
        program = launch.command[0]
        if not (shutil.which(program, path=sysconfig.get_path("scripts")) or shutil.which(program)):
            raise InputError(
                f"There is no program `{program}`. Install judgeloop's `vllm` extra, "
                f"or set {key} to a vLLM in another environment."
            )


def import_services(recipe: Recipe) -> None:
    """A library that is installed can still fail to import, as when it was built for another torch."""
    modules = [
        "judgeloop_trainer.service",
        "judgeloop_trainer.learner.learner",
        "judgeloop_store.data.dataset",
    ]
    modules += ["judgeloop_judge.service"] if recipe.starts_judge else []
    if recipe.starts_rollout:
        modules += ["judgeloop_rollout.service"]
        modules += (
            ["judgeloop_rollout.engines.embedded.engine"] if recipe.rollout.engine == "embedded" else []
        )
    modules += ["tensorboardX"] if recipe.tracking.tensorboard else []
    modules += ["wandb"] if recipe.tracking.wandb else []
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise InputError(
                f"The run cannot import {module}: {summarize(error)}. Mend the installation."
            ) from None


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())
