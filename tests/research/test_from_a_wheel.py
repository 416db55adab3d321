"""ABForge's whole pipeline as an outsider walks it: from a wheel, in an empty folder, by the README."""

import os
import shlex
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.models import save_tiny_model
from tests.support.provider import Provider
from tests.support.runs import read_json, read_lines

ROOT = Path(__file__).parents[2]


def install_wheel(folder, environment):
    """Build the wheel through the sdist, and install it where only the libraries are this interpreter's."""
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True, env=environment)
    venv.create(folder / "env")
    python = folder / "env/bin/python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps"]
    subprocess.run([*install, *folder.glob("*.whl")], check=True, env=environment)
    [site] = folder.glob("env/lib/*/site-packages")
    (site / "libraries.pth").write_text(
        "\n".join(each for each in sys.path if each.endswith("site-packages"))
    )
    where = [python, "-P", "-c", "import judgeloop_trainer as package; print(package.__file__)"]
    assert subprocess.check_output(where, env=environment, text=True).startswith(str(site))
    return folder / "env/bin/judgeloop"


@pytest.mark.slow
@pytest.mark.timeout(3000)
def test_init_prepare_supervised_rl_infer_eval_and_win_rate(tmp_path):
    tiny_model = save_tiny_model(tmp_path / "model", max_position_embeddings=2048)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command, folder = install_wheel(tmp_path / "dist", environment), tmp_path / "empty"
    folder.mkdir()

    def judgeloop(*arguments):
        done = subprocess.run(
            [command, *arguments], cwd=folder, env=environment, capture_output=True, text=True
        )
        print("$ judgeloop", *arguments, f"\n{done.stdout}")
        assert done.returncode == 0, done.stderr
        return done.stdout

    printed = [
        line for line in judgeloop("init", "abforge", ".").splitlines() if line.startswith("  judgeloop")
    ]
    smoke = folder / "smoke-sft.yaml"
    smoke.write_text(smoke.read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model)))
    with Provider() as provider:
        (folder / "judge.env").write_text(f'export JUDGE_API_BASE="{provider.url}"\nexport JUDGE_MODEL="m"\n')
        *_, scores, comparison, win_rate = said = [judgeloop(*shlex.split(line)[1:]) for line in printed]

    assert all("Left out 4" in text for text in said[:4])  # each stage takes only its own split
    supervised, reinforced = (
        read_json(folder / f"runs/{name}/summary.json") for name in ("smoke-sft", "smoke")
    )
    assert supervised["val_loss_after"] < supervised["val_loss_before"]
    assert reinforced["status"] == "finished" and not reinforced.get("no_update_reason")
    assert "runs/smoke-sft/adapter" in (folder / "runs/smoke/recipe.yaml").read_text()
    before, after = (read_lines(folder / f"{name}.jsonl") for name in ("before", "after"))
    assert before[0]["weights"] != after[0]["weights"] and len(before) == len(after) == 5
    assert scores.count("(4 scored)") == 2 and "recall" in scores and "rubric_score" in scores
    assert "abforge_task1" in comparison and "abforge_task2" in comparison
    shares = [line["score"] for line in read_lines(folder / "after.vs-before.scores.jsonl")[1:]]
    assert len(shares) == 4 and f"win rate {sum(shares) / 4:.1%}" in win_rate
