"""Sandboxes without an image: this machine's programs, read-only, and a few folders that last an episode.

Each command has namespaces of its own, so no process outlives it.
"""

import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path, PurePosixPath

from judgeloop_common.errors import InputError, UnavailableError
from judgeloop_trainer.environments.harbor.programs import Keeper, last_words, run_program
from judgeloop_trainer.environments.harbor.sandbox import Sandbox, Spec

_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin", "HOME": "/root", "LANG": "C.UTF-8"}
_SYSTEM = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "share", "include")
_READ_ONLY = [
    # Not all of /usr and /etc, where projects and their keys may live.
    *(f"{top}/{name}" for top in ("", "/usr", "/usr/local") for name in _SYSTEM),
    *(f"/etc/{name}" for name in ("alternatives", "ld.so.cache", "ssl/certs")),
]
_WRITABLE = {"app", "logs", "root", "tests", "tmp"}
_RESERVED = {"", "..", "dev", "etc", "proc", "usr", *_SYSTEM}
_MAX_FILE_BYTES = 2**30

_KEEPER = """
trap '' HUP INT PIPE TERM
folder=$(mktemp -d "$0/judgeloop-sandbox-XXXXXXXX") && cd "$folder" && mkdir -- etc "$@" || exit
echo root:x:0:0::/root:/bin/bash >etc/passwd; echo root:x:0: >etc/group; echo 127.0.0.1 localhost >etc/hosts
while read -r _; do echo "$folder"; done
remove() { chmod -R u+rwX "$folder"; rm -rf "$folder"; } 2>/dev/null
remove || { sleep 1; remove; }
"""


class Bubblewrap:
    def check(self, spec: Spec) -> None:
        if spec.image or spec.users:
            needs = "an image" if spec.image else "users of its own"
            raise InputError(f"the task needs {needs}, which bubblewrap cannot give. Set `sandbox: docker`.")
        if _top(spec.workdir) in _RESERVED:
            raise InputError(f"bubblewrap cannot write to the workdir {spec.workdir}. Set `sandbox: docker`.")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        if not shutil.which("bwrap"):
            raise InputError(
                "Harbor tasks need a sandbox, and there is no `bwrap` command. "
                "Install bubblewrap 0.8 or later, or set `sandbox: docker`."
            )
        trial = self.new()
        try:
            await trial.start(Spec(None, None, 0, "/app", frozenset(), False, 1, 256, 16))
            code, output = await trial.run(["bash", "-c", "tar --version"], b"", None, 60)
            if code != 0:
                raise UnavailableError(last_words(output))
        except UnavailableError as error:
            raise InputError(
                f"bubblewrap does not work here ({error}). It needs version 0.8 and user namespaces, "
                "which most containers forbid. Set `sandbox: docker`, if need be with DOCKER_HOST."
            ) from None
        finally:
            await trial.close()
        yield

    def new(self) -> Sandbox:
        return _Bubble()


class _Bubble:
    def __init__(self) -> None:
        self._keeper = Keeper()
        self._prefix: list[str] = []

    async def start(self, spec: Spec) -> None:
        # Root's sandboxes would own root's files, and be exempt from the limit on processes.
        nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] if os.geteuid() == 0 else []
        writable = sorted({*_WRITABLE, _top(spec.workdir)})
        await self._keeper.start(
            [*nobody, "sh", "-c", _KEEPER, tempfile.gettempdir(), *writable], _ENVIRONMENT
        )
        try:
            folder = await self._keeper.ask()
        except EOFError as error:
            raise UnavailableError(f"Cannot make a sandbox's folder in TMPDIR: {error}") from None
        bwrap = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--unshare-user", "--disable-userns"]
        bwrap += ["--uid", "0", "--gid", "0", "--cap-drop", "ALL", "--hostname", "sandbox"]
        bwrap += ["--die-with-parent", *(["--share-net"] if spec.network else [])]
        limits = [f"--as={spec.memory_mb << 20}", f"--nproc={spec.max_processes}", "--core=0"]
        limits.append(f"--fsize={_MAX_FILE_BYTES}")
        # Set inside, the limit on processes counts only this sandbox's.
        self._prefix = [*nobody, *bwrap, *_mounts(folder, writable, spec.network), "--", "prlimit", *limits]

    async def run(
        self, argv: Sequence[str], stdin: bytes, user: str | None, seconds: float
    ) -> tuple[int | None, bytes]:
        # Even under --clearenv, a command could read bwrap's own environment in /proc.
        done = await run_program([*self._prefix, "--", *argv], seconds, stdin, _ENVIRONMENT)
        if done.code and done.errors.startswith(b"bwrap: "):
            raise UnavailableError(done.complaint)
        return done.code, done.output + done.errors

    async def stop_processes(self) -> None:
        pass

    async def close(self) -> None:
        await self._keeper.close()


def _mounts(folder: str, writable: Sequence[str], network: bool) -> list[str]:
    """No mount point is in a writable folder, where a command could swap it for a link."""
    mounts = ["--proc", "/proc", "--dev", "/dev", "--bind", f"{folder}/tmp", "/dev/shm"]
    for path in filter(os.path.exists, [*_READ_ONLY, *(["/etc/resolv.conf"] if network else [])]):
        is_alias = Path(path).is_symlink() and str(Path(path).resolve()) in _READ_ONLY
        mounts += ["--symlink", str(Path(path).resolve()), path] if is_alias else ["--ro-bind", path, path]
    for name in ("etc/passwd", "etc/group", "etc/hosts"):
        mounts += ["--ro-bind", f"{folder}/{name}", f"/{name}"]
    for name in writable:
        mounts += ["--bind", f"{folder}/{name}", f"/{name}"]
    return [*mounts, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/"]


def _top(workdir: str | None) -> str:
    return "".join(PurePosixPath(workdir or "/app").parts[1:2])
