"""The service's own folder for adapters, and the removal of those that killed services left behind."""

import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from judgeloop_common.errors import InputError, cause_of


@contextmanager
def adapter_folder(parent: Path | None) -> Iterator[Path]:
    # A lock may not be seen from another machine, so only this one's folders are ever removed.
    prefix = f"judgeloop-adapters-{socket.gethostname()}+"
    with ExitStack() as stack:
        try:
            if parent is not None:
                parent.mkdir(parents=True, exist_ok=True)
            own = tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True)
        except OSError as error:
            raise InputError(f"rollout.adapter_dir: cannot write to {parent}: {cause_of(error)}.") from None
        folder = Path(stack.enter_context(own))
        if parent is not None:
            folder.chmod(0o755)  # an attached server may run as another user
        with suppress(OSError):
            stack.enter_context(_locked(folder))
        for other in folder.parent.glob(f"{prefix}*"):
            with suppress(OSError):
                if any(other.iterdir()):  # an empty one may be about to be locked
                    with _locked(other):
                        shutil.rmtree(other)
        yield folder


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
