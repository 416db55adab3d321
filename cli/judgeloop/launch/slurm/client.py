"""Calls Slurm's commands: sbatch, squeue, scontrol and scancel."""

import os
import subprocess
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from judgeloop_common.errors import InputError, JudgeloopError, UnavailableError

# sbatch lets a variable win over a script's own option. Most are named SBATCH_ and the option.
_OVERRIDING = {"time": "SBATCH_TIMELIMIT", "mem": "SBATCH_MEM_PER_NODE"}
_TRANSIENT = ("Unable to contact", "timed out", "temporarily unable")


class SlurmClient:
    """Submits and lists one launch's jobs, in an environment that cannot override their options."""

    def __init__(self, options: Collection[str], secrets: dict[str, str]) -> None:
        """Jobs inherit this environment, less what would override their `options`."""
        unwanted = {_OVERRIDING.get(key, f"SBATCH_{key.upper().replace('-', '_')}") for key in options}
        # A preference of the user's could hide a job, and an allocation's variables would mislead the next.
        prefixes = ("SQUEUE_", "SCANCEL_", *(["SLURM_"] if "SLURM_JOB_ID" in os.environ else []))
        unwanted |= {name for name in os.environ if name.startswith(prefixes) and "SLURM_CONF" not in name}
        self._env = {name: value for name, value in os.environ.items() if name not in unwanted} | secrets

    def queued(self, prefix: str) -> list[str]:
        """Return the ids of this user's jobs whose names begin with `prefix`."""
        queue = self._run("squeue", "--all", "--noheader", "--user", str(os.getuid()), "--format", "%i %j")
        return [line.split()[0] for line in queue.splitlines() if line.partition(" ")[2].startswith(prefix)]

    def require_acceptable(self, script: Path) -> None:
        try:
            self._run("sbatch", "--test-only", str(script))
        except InputError as error:
            raise InputError(f"Slurm would refuse the {script.stem} job. {error}\nChange `slurm`.") from None

    def require_memory_allowed(self, partitions: str | None, gibibytes: int) -> None:
        """Raise if no partition allows that much. `--test-only` accepts such a job, which never starts."""
        limits = []
        for line in self._run("scontrol", "--all", "--oneliner", "show", "partition").splitlines():
            fields = dict(word.partition("=")[::2] for word in line.split())
            is_named = fields.get("PartitionName") in (partitions or "").split(",")
            if is_named or (not partitions and fields.get("Default") == "YES"):
                limits.append(fields.get("MaxMemPerNode", "UNLIMITED"))
        if limits and all(limit.isdecimal() and 0 < int(limit) < gibibytes * 1024 for limit in limits):
            raise InputError(f"The partition allows a job {limits[0]} MiB on a node.")

    def submit(self, services: list[Path], trainer: Path) -> list[str]:
        """Submit all the jobs or none, and return their ids.

        Services are held until their trainer is queued, because they end without one.
        """
        ids: list[str] = []
        try:
            for script in services:
                ids.append(self._sbatch(script, "--hold"))
            ids.append(
                self._sbatch(trainer, ",".join(["--dependency=singleton", *(f"after:{n}" for n in ids)]))
            )
            if services:
                self._run("scontrol", "release", ",".join(ids[:-1]))
        except BaseException:
            if ids:
                with suppress(JudgeloopError):
                    self._run("scancel", *ids)
            raise
        return ids

    def _sbatch(self, script: Path, option: str) -> str:
        return self._run("sbatch", "--parsable", option, str(script)).split()[-1].partition(";")[0]

    def _run(self, *command: str) -> str:
        try:
            result = subprocess.run(command, env=self._env, capture_output=True, text=True)
        except FileNotFoundError:
            raise InputError(
                f"There is no `{command[0]}` here. Launch from the cluster's login node."
            ) from None
        if result.returncode:
            said = result.stderr.strip() or f"{command[0]} exited with code {result.returncode}."
            raise (UnavailableError if any(sign in said for sign in _TRANSIENT) else InputError)(said)
        return result.stdout
