"""A network namespace of the tests' own. Daemons in it reach nothing outside, and nothing reaches them."""

import ctypes
import os
import secrets
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".venv-deploy/bin"


def run(*command, check=True, **options):
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert result.returncode == 0 or not check, f"{command}\n{result.stdout[-4000:]}\n{result.stderr[-4000:]}"
    return result


class Namespace(ExitStack):
    def __enter__(self):
        assert os.geteuid() == 0 and TOOLS.exists(), "Run tests/deploy/install.sh first, and both as root."
        self.name = f"judgeloop-{secrets.token_hex(4)}"
        self.path = f"/run/netns/{self.name}"
        self.prefix = ["nsenter", f"--net={self.path}"]
        run("ip", "netns", "add", self.name)
        self.callback(self._remove)
        self.run("ip", "link", "set", "lo", "up")
        return self

    def run(self, *command, **options):
        return run(*self.prefix, *command, **options)

    def start(self, log, *command):
        """A daemon, until the namespace closes."""
        output = self.enter_context(log.open("w"))
        process = subprocess.Popen([*self.prefix, *map(str, command)], stdout=output, stderr=output)
        self.callback(_stop, process)
        return process

    @contextmanager
    def entered(self):
        """Sockets, threads and processes that this thread makes in the block are in the namespace."""
        with Path("/proc/thread-self/ns/net").open() as outside, Path(self.path).open() as inside:
            _join(inside)
            try:
                yield
            finally:
                _join(outside)

    def _remove(self):
        for pid in map(int, run("ip", "netns", "pids", self.name).stdout.split()):
            if pid != os.getpid():  # the others were started here, since nobody else knows the name
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        run("ip", "netns", "delete", self.name)


def _stop(process):
    process.terminate()
    try:
        process.wait(30)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _join(namespace):
    assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0  # os.setns needs Python 3.12
