"""A job's command: `python3 -c THIS URL SHA256 REQUIREMENT SECONDS [KEY=VALUE]...`.

With only the standard library, it fetches the launch's archive, installs it, and runs the recipe,
which is told to save after SECONDS.
"""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import urllib.request
from collections.abc import Sequence
from pathlib import Path


def fetch(url: str, sha256: str) -> None:
    request = urllib.request.Request(url)
    request.add_unredirected_header("Authorization", f"Bearer {os.environ['HF_TOKEN']}")
    for pause in (2, 10, 30, None):
        with tempfile.TemporaryFile() as file:
            try:
                with urllib.request.urlopen(request, timeout=120) as reply:
                    shutil.copyfileobj(reply, file)
                file.seek(0)
                if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
                    raise OSError("it is not the file that was uploaded")
            except OSError as error:
                if pause is None:
                    sys.exit(f"error: Cannot download {url}: {error}. Launch again.")
                time.sleep(pause)
                continue
            file.seek(0)
            with tarfile.open(fileobj=file) as archive:
                archive.extractall(filter="data")
            return


def install(requirement: str) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--progress-bar=off"]
    env = os.environ | {"PIP_BREAK_SYSTEM_PACKAGES": "1", "PIP_ROOT_USER_ACTION": "ignore"}
    # The second call replaces a judgeloop of the same version that the image may have.
    for arguments in (["--requirement=requirements.txt"], ["--force-reinstall", "--no-deps"]):
        if subprocess.run([*pip, *arguments, requirement], env=env).returncode:
            sys.exit("error: pip failed. Change hf_jobs.requirements or hf_jobs.image.")


def run(deadline: float, overrides: Sequence[str]) -> int:
    """Nothing promises a grace at the job's timeout, so the run is stopped ahead of it."""
    training = subprocess.Popen([sys.executable, "-P", "-m", "judgeloop", "run", "recipe.yaml", *overrides])
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: training.send_signal(received))
    try:
        return training.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        print("The job's timeout is near (hf_jobs.timeout).", flush=True)
        training.send_signal(signal.SIGUSR1)
        return training.wait()


def main(url: str, sha256: str, requirement: str, seconds: str, *overrides: str) -> int:
    deadline = time.monotonic() + float(seconds)
    Path("judgeloop-job").mkdir(exist_ok=True)
    os.chdir("judgeloop-job")
    fetch(url, sha256)
    install(requirement)
    code = run(deadline, overrides)
    # The mirror gets no logs from a run that fails while it starts, and this disk is about to go.
    for log in sorted(Path().glob("runs/*/services/*.log")) if code else ():
        print(f"\n==> {log.name} <==", *log.read_text(errors="replace").splitlines()[-60:], sep="\n")
    return code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
