"""A real llama.cpp server and a real Ollama, from conda-forge, as judges under default settings."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.judge.harness import RUBRIC, judging, result
from tests.support.services import http_status, wait_for

pytestmark = pytest.mark.slow

PROGRAMS = Path(os.environ.get("LOCAL_SERVERS", Path(__file__).parents[2] / ".venv-servers"))
TERSE = RUBRIC | {"reasons": False}
"""A model this small can ramble in a reason until its tokens are gone."""
LONG = "The ferry left at seven, so we waited by the harbour wall and talked about dinner. " * 130


def installed(package, program):
    """Each gets an environment of its own, since Ollama crashes on llama.cpp's copy of their library."""
    prefix = PROGRAMS / package
    if not (prefix / "bin" / program).exists():
        assert shutil.which("micromamba"), "Install micromamba, which fetches llama.cpp and Ollama."
        options = ["--yes", "--quiet", "--prefix", prefix, "--channel", "conda-forge"]
        subprocess.run(["micromamba", "create", *options, f"{package}=*=cpu*"], check=True)
    return prefix / "bin" / program


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from tests.support.gguf_file import save_gguf

    return save_gguf(tmp_path_factory.mktemp("gguf") / "model.gguf")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(command, ready_url, log, env=None):
    def is_ready():
        assert process.poll() is None, log.read_text()
        with suppress(OSError):
            return http_status(ready_url) == 200

    with log.open("w") as output, subprocess.Popen(command, env=env, stdout=output, stderr=output) as process:
        try:
            wait_for(is_ready)
            yield
        finally:
            process.terminate()


async def test_llama_cpp_judges_a_rubric(model, tmp_path, monkeypatch):
    port = free_port()
    command = [
        installed("llama.cpp", "llama-server"),
        "--model",
        model,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    command += ["--ctx-size", "2048", "--parallel", "1", "--threads", "1", "--api-key", "the-right-key"]
    backend = {"url": f"127.0.0.1:{port}", "model": "any"}
    with running(command, f"http://127.0.0.1:{port}/health", tmp_path / "server.log"):
        monkeypatch.setenv("JUDGE_API_KEY", "the-right-key")
        async with judging(task=TERSE, backend=backend, max_concurrency=1) as ask:
            first, second, too_long = [await ask(text) for text in ("Sorry, here is a refund.", "No.", LONG)]
        monkeypatch.setenv("JUDGE_API_KEY", "another-key")
        async with judging(task=TERSE, backend=backend) as ask:
            denied = await ask()
    assert list(map(result, (first, second, too_long, denied))) == [
        "scored",
        "scored",
        "too_long",
        "permanent",
    ]
    assert set(first.components) == {"criterion_1", "criterion_2"} and second.usage.cached_tokens > 100
    assert "context size" in too_long.rationale_json and "Invalid API Key" in denied.reason


async def test_ollama_judges_a_rubric_and_a_prompt_that_it_cuts_has_no_score(model, tmp_path):
    ollama, address = installed("ollama", "ollama"), f"127.0.0.1:{free_port()}"
    settings = {"HOME": str(tmp_path), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    env = os.environ | settings | {"OLLAMA_CONTEXT_LENGTH": "2048"}
    (tmp_path / "Modelfile").write_text(f"FROM {model}\nPARAMETER num_thread 1\n")
    with running([ollama, "serve"], f"http://{address}/api/version", tmp_path / "server.log", env):
        subprocess.run([ollama, "create", "judge"], cwd=tmp_path, env=env, check=True)
        async with judging(task=TERSE, backend={"url": address, "model": "judge"}) as ask:
            whole, cut = await ask("Sorry, here is a refund."), await ask(LONG)
    assert (result(whole), result(cut)) == ("scored", "no_verdict"), cut
    assert "OLLAMA_CONTEXT_LENGTH" in cut.reason
