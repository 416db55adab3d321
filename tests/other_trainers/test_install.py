"""judgeloop-client in other trainers' environments, on Python 3.10, and beside judgeloop itself."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.other_trainers.environments import ROOT, Environment
from tests.support.families import family_tokenizer

COMPILED = (
    *("deepspeed", "flash-attn", "nccl-extensions", "sgl-deep-ep", "sgl-deep-gemm", "sgl-deepseek-recipe"),
    *("sgl-fa3", "sgl-flash-mla", "sglang-kernel", "tml-renderers"),
)
"""OpenRLHF and SGLang need these, which take CUDA to resolve or are not in every package index."""
USES_THE_CLIENT = """
import pickle, socket, sys
import judgeloop_client
from judgeloop_client import JudgeClient, UnavailableError, trl_reward, verl_reward

assert JudgeClient().score("GOOD").score == 1
assert verl_reward("support", "GOOD") == {"score": 1, "rejected": 0}
assert pickle.loads(pickle.dumps(trl_reward()))(["x", "x"], ["GOOD", "BROKEN"]) == [1, None]
judgeloop_client.judge._CALL_SECONDS = 0.1
with socket.create_server(("127.0.0.1", 0)) as silent:
    try:
        JudgeClient(f"http://127.0.0.1:{silent.getsockname()[1]}").score("GOOD")
    except UnavailableError as error:
        print(error)
"""
READS_TOKEN_IDS = """
import sys
from transformers import AutoTokenizer
from judgeloop_client import trl_reward

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
ids = tokenizer.encode("[THINK]BROKEN[/THINK]GOOD</s>")
print(trl_reward(tokenizer=tokenizer)(["x"], ["BROKENGOOD"], completion_ids=[ids]))
"""


def test_the_client_imports_only_what_it_ships_and_the_standard_library(tmp_path):
    settings = tomllib.loads((ROOT / "clients/pyproject.toml").read_text())
    for source, target in settings["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"].items():
        (tmp_path / target).parent.mkdir(parents=True, exist_ok=True)
        copy = shutil.copytree if (ROOT / "clients" / source).is_dir() else shutil.copy
        copy(ROOT / "clients" / source, tmp_path / target)
    shutil.copy(ROOT / "clients/judgeloop_client.pth", tmp_path)
    code = f"import site; site.addsitedir({str(tmp_path)!r}); from judgeloop_client import TrainerClient"
    run = subprocess.run([sys.executable, "-I", "-S", "-c", code], capture_output=True, text=True)
    assert "ImportError: TrainerClient is not part of judgeloop-client" in run.stderr


def python_310():
    for python in [*Path.home().glob(".pyenv/versions/3.10.*/bin/python"), shutil.which("python3.10")]:
        if python:
            return python
    pytest.skip("there is no python3.10")


@pytest.mark.slow
def test_on_python_310_with_the_oldest_aiohttp(judge, tmp_path):
    environment = Environment(tmp_path / "env", python_310())
    environment.install("aiohttp==3.8.0", f"git+file://localhost{ROOT}#subdirectory=clients")
    assert "gave no answer in 0.1 s" in environment.python("-c", USES_THE_CLIENT, REWARD_URL=judge.url)
    environment.install("transformers", "jinja2")
    family_tokenizer("mistral").save_pretrained(tmp_path / "tokenizer")
    assert (
        environment.python("-c", READS_TOKEN_IDS, tmp_path / "tokenizer", REWARD_URL=judge.url) == "[1.0]\n"
    )


@pytest.mark.slow
@pytest.mark.parametrize("how", [[], ["--editable"]], ids=["copied", "editable"])
def test_beside_judgeloop_whose_modules_win_and_either_can_be_removed(how, client_wheel, judge, tmp_path):
    environment = Environment(tmp_path / "env")
    find_whole_package = "import judgeloop_client.budget, judgeloop_common.recipe"

    def has_all_of_judgeloop():
        code = f"try: {find_whole_package}\nexcept ImportError as error: print(error)"
        environment.python("-c", USES_THE_CLIENT, REWARD_URL=judge.url)
        return not environment.python("-c", code)

    environment.install(*how, ROOT, "--constraint", ROOT / "constraints.txt")
    environment.install(client_wheel)
    assert has_all_of_judgeloop()
    environment.python("-m", "pip", "uninstall", "--yes", "judgeloop-client")
    assert has_all_of_judgeloop()
    environment.install(client_wheel)
    environment.python("-m", "pip", "uninstall", "--yes", "judgeloop")
    assert not has_all_of_judgeloop()


@pytest.mark.slow
def test_it_moves_none_of_verls_versions_and_verls_reward_managers_score_through_it(
    judge, provider, tiny_model, tmp_path
):
    environment = Environment(tmp_path / "env")
    environment.install("verl==0.9.1", "transformers==5.9.0", "torch==2.13.0")
    before = environment.versions()
    environment.install(ROOT / "clients")
    after = environment.versions()
    assert after.pop("judgeloop-client") and after == before

    overrides = re.findall(r"\+?reward\.custom\S+=\S+", (ROOT / "docs/other-trainers.md").read_text())
    script = Path(__file__).with_name("verl_manager.py")
    printed = environment.python(script, tiny_model, *overrides, REWARD_URL=judge.url)
    assert json.loads(printed.splitlines()[-1]) == {
        "naive": [1, 1 / 3, "UnavailableError"],
        "dapo": [1, 1 / 3, "UnavailableError"],
        "rate_limited": [1, 1 / 3, 0],  # which is why the docs warn of it
    }
    assert "Where is my kettle?" in provider.requests[0].text


@pytest.fixture(scope="module")
def resolver(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("uv"))
    environment.install("uv")
    return environment


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "python"),
    [
        ("verl==0.9.1", "3.10"),
        ("verl[vllm]==0.9.1", "3.12"),
        ("sglang==1.0.1", "3.12"),
        ("openrlhf==0.11.2", "3.11"),
        ("trl==1.20.0", "3.11"),
    ],
)
def test_it_changes_no_version_that_a_trainer_resolves_to(trainer, python, resolver, client_wheel, tmp_path):
    (tmp_path / "excluded.txt").write_text("\n".join(COMPILED))

    def resolve(*requirements):
        (tmp_path / "wanted.txt").write_text("\n".join(map(str, requirements)))
        command = ["-m", "uv", "pip", "compile", tmp_path / "wanted.txt", "--no-header", "--no-annotate"]
        command += ["--python-version", python, "--python-platform", "x86_64-manylinux_2_39"]
        command += ["--excludes", tmp_path / "excluded.txt", "--no-python-downloads", "--system-certs"]
        return set(resolver.python(*command).splitlines())

    assert resolve(trainer) < resolve(trainer, client_wheel)
