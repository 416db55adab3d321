"""A Slurm cluster of the tests' own: two nodes with two fake GPUs each, in two network namespaces."""

import os
import stat
import tempfile
from pathlib import Path

from tests.deploy.namespace import Namespace, run
from tests.support.services import COMMAND, wait_for

_CONFIG = """
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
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
ReturnToService=1
GresTypes=gpu
NodeName=node[1-2] CPUs=32 RealMemory=64000 Gres=gpu:2
PartitionName=cpu Nodes=ALL Default=YES State=UP
PartitionName=gpu Nodes=ALL State=UP
"""
_ADDRESSES = {"node1": "10.201.0.1", "node2": "10.201.0.2"}
_AS_HOST = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'


class Cluster(Namespace):
    """Its own namespace is the first node, which also has the controller and the login."""

    def __enter__(self):
        scratch = tempfile.TemporaryDirectory(prefix="slurm-")  # a socket's path must be short
        folder = Path(self.enter_context(scratch))
        super().__enter__()
        folder.chmod(0o755)
        nodes = {"node1": self, "node2": self.enter_context(Namespace())}
        self.run("ip", "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", nodes["node2"].name)
        hosts = {"localhost": "127.0.0.1"} | _ADDRESSES
        (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in hosts.items()))
        for name, node in nodes.items():
            node.run("ip", "address", "add", f"{_ADDRESSES[name]}/24", "dev", "eth0")
            node.run("ip", "link", "set", "eth0", "up")
            node.prefix += ["unshare", "--uts", "--mount", "/bin/sh", "-c", _AS_HOST, name, folder / "hosts"]
            node.prefix += ["env", f"SLURM_CONF={folder}/slurm.conf"]
        for number in range(2):
            os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o666, Path(os.devnull).stat().st_rdev)
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder))
        run("mungekey", "--create", "--keyfile", folder / "munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self.start(folder / "munged.log", "munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists)
        self.start(folder / "slurmctld.log", "slurmctld", "-D")
        for name, node in nodes.items():
            node.start(folder / f"{name}.log", "slurmd", "-D")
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
