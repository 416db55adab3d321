"""A Slurm cluster of the tests' own: one node with two fake GPUs, in a network namespace."""

import os
import socket
import stat
import tempfile
from pathlib import Path

from tests.deploy.namespace import Namespace, run
from tests.support.services import COMMAND, wait_for

_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MinJobAge=3600
ReturnToService=2
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=32 RealMemory=64000 Gres=gpu:2
PartitionName=cpu Nodes=ALL Default=YES State=UP
PartitionName=gpu Nodes=ALL State=UP
"""


class Cluster(Namespace):
    def __enter__(self):
        scratch = tempfile.TemporaryDirectory(prefix="slurm-")  # a socket's path must be short
        folder = Path(self.enter_context(scratch))
        super().__enter__()
        folder.chmod(0o755)
        # Services announce the host's name. Slurm's own look-ups need an address besides 127.0.0.1.
        for address in {socket.gethostbyname(socket.gethostname()), "127.0.0.2"} - {"127.0.0.1"}:
            self.run("ip", "address", "add", address, "dev", "lo")
        for number in range(2):
            os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o666, Path(os.devnull).stat().st_rdev)
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(_CONFIG.format(host=host, folder=folder))
        own = ["env", f"SLURM_CONF={folder}/slurm.conf"]
        self.prefix += own
        run("mungekey", "--create", "--keyfile", folder / "munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self.start(folder / "munged.log", "munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists)
        for daemon in ("slurmctld", "slurmd"):
            self.start(folder / f"{daemon}.log", daemon, "-D")
        wait_for(lambda: self.run("sinfo", "-h", "-p", "cpu", "-o", "%T", check=False).stdout == "idle\n")
        return self

    def judgeloop(self, *arguments, **options):
        return self.run(*COMMAND, *arguments, **options)

    def jobs(self, *options):
        """The queue, oldest first, as (id, role, state)."""
        lines = self.run("squeue", "-h", "--sort=i", "-o", "%i %j %T", *options).stdout.splitlines()
        return [(id, name.split("-", 2)[2], state) for id, name, state in map(str.split, lines)]

    def job(self, role, state="RUNNING"):
        return next((job[0] for job in self.jobs() if job[1:] == (role, state)), None)

    def details(self, job):
        return self.run("scontrol", "show", "job", job).stdout

    def clear(self):
        self.run("scancel", "--user", "root")
        wait_for(lambda: not self.jobs())
