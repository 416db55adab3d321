"""Checks a recipe, and puts its jobs in Slurm's queue."""

import json
import os
import re
import secrets
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

from judgeloop.launch.remote import run_name
from judgeloop.launch.slurm.client import SlurmClient
from judgeloop.launch.slurm.jobs import TRAINER, plan_jobs, with_memory
from judgeloop.launch.slurm.scripts import Scripts
from judgeloop.launch.slurm.snapshot import MEMORY_FILE, new_folder, write_snapshot
from judgeloop_common.errors import InputError, UnavailableError, cause_of
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.loading import default_run_dir
from judgeloop_common.service.auth import TOKEN_VARIABLE, environment_token


def launch(path: Path, recipe: Recipe, *, dry_run: bool) -> None:
    scratch, name, jobs = scratch_folder(recipe), run_name(recipe), plan_jobs(recipe)
    if recipe.run_dir == default_run_dir(path):
        recipe = recipe.model_copy(update={"run_dir": scratch / "runs" / name})
    if recipe.slurm.image and not recipe.slurm.image.exists():
        raise InputError(f"slurm.image: there is no {recipe.slurm.image}. Make it with `apptainer pull`.")
    for place in (scratch, recipe.run_dir):
        if re.search(r'["\\\n]', str(place)):
            raise InputError(f"sbatch cannot take the quote, backslash or line break in {place}.")
    try:
        folder = new_folder(scratch / "launches" / name)
    except OSError as error:
        raise InputError(f"Cannot write to {scratch}: {cause_of(error)}. Set slurm.scratch.") from None
    scripts, submitted = Scripts(recipe, name, folder, jobs), False
    try:
        write_snapshot(scripts, scripts.python(scratch, path.resolve().parent))
        token = environment_token() or secrets.token_urlsafe(32)
        client = SlurmClient({key for job in jobs for key in scripts.options(job)}, {TOKEN_VARIABLE: token})
        can_ask = bool(shutil.which("sbatch")) or not dry_run
        if can_ask:
            _ask_slurm(client, scripts)
        _run_preflight(folder, token, download=not dry_run)
        scripts = _request_memory(scripts, client if can_ask else None)
        if dry_run:
            _show(scripts)
        else:
            _submit(client, scripts, token)
            submitted = True
    except OSError as error:
        raise InputError(f"Cannot prepare the launch: {error.filename}: {cause_of(error)}.") from None
    finally:
        if not submitted:
            shutil.rmtree(folder, ignore_errors=True)


def scratch_folder(recipe: Recipe) -> Path:
    if recipe.slurm.scratch:
        return recipe.slurm.scratch
    if not os.environ.get("SCRATCH"):
        raise InputError("Set slurm.scratch to a folder that every node can write to. There is no $SCRATCH.")
    return Path(os.environ["SCRATCH"]).resolve() / "judgeloop"


def _ask_slurm(client: SlurmClient, scripts: Scripts) -> None:
    if ids := client.queued(f"{scripts.name}-"):
        raise InputError(
            f"The run in {scripts.recipe.run_dir} has jobs in the queue. "
            f"Wait for them, or end them: scancel {' '.join(ids)}"
        )
    for job in scripts.jobs:
        client.require_acceptable(scripts.folder / f"{job.role}.sbatch")


def _run_preflight(folder: Path, token: str, *, download: bool) -> None:
    command = ["bash", str(folder / "python.sh"), "-m", "judgeloop.launch.slurm.preflight", "recipe.yaml"]
    env = os.environ | {TOKEN_VARIABLE: token, "CUDA_VISIBLE_DEVICES": ""}
    code = subprocess.run([*command, *(["download"] if download else [])], env=env).returncode
    if code == UnavailableError.exit_code:
        raise UnavailableError("Nothing was submitted. Try again when that is back.")
    if code == InputError.exit_code:
        raise InputError("Nothing was submitted.")
    if code:
        raise InputError(
            "Nothing was submitted, because the check cannot run in the jobs' environment. See that "
            "slurm.setup or slurm.image gives a python3 with the libraries of judgeloop's `train` extra."
        )


def _request_memory(scripts: Scripts, client: SlurmClient | None) -> Scripts:
    """Write the jobs' scripts again, with the main memory that the check has estimated.

    A job for which Slurm refuses that keeps the cluster's default, since some clusters take no such request.
    """
    gibibytes, jobs = json.loads((scripts.folder / MEMORY_FILE).read_text()), []
    for job in scripts.jobs:
        sized, script = with_memory(job, scripts.recipe, gibibytes), scripts.folder / f"{job.role}.sbatch"
        script.write_text(scripts.sbatch(sized), encoding="utf-8")
        try:
            if client and sized.resources.memory and sized != job:
                client.require_acceptable(script)
                asked = int(sized.resources.memory.removesuffix("G"))
                client.require_memory_allowed(scripts.options(job).get("partition"), asked)
        except InputError:
            print(
                f"{'Warning':<12}The {job.role} job needs about {sized.resources.memory} of main memory, "
                "which Slurm refuses. It gets the cluster's default, and is killed if it needs more. "
                "See slurm.memory."
            )
            sized = job
            script.write_text(scripts.sbatch(job), encoding="utf-8")
        jobs.append(sized)
    return replace(scripts, jobs=jobs)


def _show(scripts: Scripts) -> None:
    for name in ("recipe.yaml", "python.sh", *(f"{job.role}.sbatch" for job in scripts.jobs)):
        print(
            f"\n==> {scripts.folder / name} <==\n{(scripts.folder / name).read_text(encoding='utf-8')}",
            end="",
        )
    print("\nNothing was submitted. A launch submits these scripts, the trainer's to start after the others.")


def _submit(client: SlurmClient, scripts: Scripts, token: str) -> None:
    token_file = scripts.folder.parent / "token.env"
    token_file.unlink(missing_ok=True)
    token_file.touch(0o600)
    token_file.write_text(f"{TOKEN_VARIABLE}={shlex.quote(token)}\n")
    scripts.events.parent.mkdir(parents=True, exist_ok=True)
    *services, trainer = (scripts.folder / f"{job.role}.sbatch" for job in scripts.jobs)
    ids = client.submit(services, trainer)
    status = ["judgeloop", "status", str(scripts.recipe.run_dir), "--env-file", str(token_file), "--watch"]
    lines = {
        "Submitted": ", ".join(f"{job.role} as job {n}" for job, n in zip(scripts.jobs, ids, strict=True)),
        "Snapshot": scripts.folder,
        "Logs": scripts.events.parent,
        "To follow": shlex.join(status),
        "To cancel": f"scancel --name {scripts.name}-{TRAINER}",
    }
    print(*(f"{label:<12}{text}" for label, text in lines.items()), sep="\n")
