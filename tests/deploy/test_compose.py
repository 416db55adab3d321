"""compose.yaml and its override files, on a real Docker engine."""

import json
from pathlib import Path

import pytest
import yaml
from huggingface_hub import snapshot_download

from tests.deploy.namespace import ROOT
from tests.support.provider import Provider
from tests.support.runs import read_json, read_lines, write_recipe
from tests.support.services import VLLM_CPU

pytestmark = pytest.mark.deploy

KIND = "Sorry about that. You will get a full refund."


def fill_model_cache(compose):
    """Containers here reach no hub, so the demo's models are put where a download would leave them."""
    recipe = yaml.safe_load((ROOT / "cli/judgeloop/demo/recipe.yaml").read_text())
    labels = ["--label=com.docker.compose.project=judgeloop", "--label=com.docker.compose.volume=cache"]
    compose.engine.docker("volume", "create", *labels, "judgeloop_cache")
    for name in (recipe["model"]["name"], recipe["judge"]["backend"]["model"]):
        snapshot = snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.model", "*.txt"])
        stored = Path(snapshot).parents[1]
        to = f"/cache/huggingface/hub/{stored.name}"
        script = f"mkdir -p {to} && cp -RL refs snapshots {to} && chown -R 10001:10001 /cache"
        mounts = [f"--volume={stored.parent}:/hub:ro", "--volume=judgeloop_cache:/cache"]
        where = f"--workdir=/hub/{stored.name}"
        compose.engine.docker("run", "--rm", *mounts, where, "debootstrap", "sh", "-c", script)


def test_plain_up_trains_the_demo_and_resumes_after_down(compose, tmp_path):
    for image in compose("config", "--images").stdout.split():  # so that `up` must build them
        compose.engine.docker("rmi", "--no-prune", image, check=False)
    fill_model_cache(compose)
    compose("up", "--detach", "--wait")

    containers = compose.containers()
    assert containers.keys() == {"judge", "rollout", "trainer"}
    for service, container in containers.items():
        assert container["State"]["Health"]["Status"] == "healthy"
        assert compose("exec", "-T", service, "id", "-u").stdout.strip() == "10001"
        published = [each for port in container["NetworkSettings"]["Ports"].values() for each in port]
        assert {each["HostIp"] for each in published} == {"127.0.0.1"}
    for port in (6010, 6020, 6030):
        assert json.loads(compose.curl(port, "/health")[1])["status"] == "ok"
    assert compose.curl(6030, "/")[0] == 200
    assert compose.curl(6010, "/v1/reward", "--data", "{}")[0] == 401
    kind, curt = (compose.reward(prompt="It broke.", response=text)["score"] for text in (KIND, "No."))
    assert kind > curt + 0.3

    compose.wait_for_step(2)
    assert "of 24" in compose("exec", "-T", "trainer", "judgeloop", "status", "127.0.0.1:7030").stdout
    before, token = (
        read_lines(compose.copy_run("demo", tmp_path / "before") / "metrics.jsonl"),
        compose.token(),
    )
    compose("down")
    compose("up", "--detach", "--wait")
    compose.wait_for_step(len(before) + 2)

    run = compose.copy_run("demo", tmp_path / "after")
    after = read_lines(run / "metrics.jsonl")
    assert after[: len(before)] == before
    assert [line["step"] for line in after] == list(range(1, len(after) + 1))
    first, second = (start["from_step"] for start in read_json(run / "manifest.json")["starts"])
    assert first == 0 and second >= len(before), "`down` leaves a checkpoint"
    assert compose.token() == token and token not in compose("logs").stdout


def test_an_env_file_switches_to_azure_and_the_small_image(compose, engine):
    with engine.network.entered(), Provider(key="the-azure-key") as azure:
        compose.configure(
            JUDGELOOP_JUDGE_IMAGE="judge",
            JUDGELOOP_OVERRIDES="judge.backend.kind=openai",
            AZURE_OPENAI_ENDPOINT=engine.expose(azure.root),
            AZURE_OPENAI_MODEL="my-deployment",
            AZURE_OPENAI_API_KEY="the-azure-key",
        )
        compose.up("judge")
        verdict = compose.reward(prompt="It broke.", response=KIND)

    assert verdict["status"] == "scored" and verdict["usage"]["calls"] >= 1
    assert {(call.path, call.body["model"]) for call in azure.requests} == {
        ("/openai/v1/responses", "my-deployment")
    }
    image = compose.containers()["judge"]["Image"]
    assert (
        "No module named"
        in compose("exec", "-T", "judge", "python", "-c", "import torch", check=False).stderr
    )
    assert "the-azure-key" not in engine.docker("image", "inspect", image).stdout + compose("logs").stdout


def test_the_gpu_files_reserve_devices_and_no_file_publishes_beyond_loopback(compose):
    compose.configure(JUDGELOOP_TASK_1="a", JUDGELOOP_TASK_2="b", COMPOSE_PROFILES="monitoring")
    files = [f"--file={file}" for file in ["compose.yaml", *sorted(compose.checkout.glob("docker/*.yaml"))]]
    services = json.loads(compose(*files, "config", "--format=json").stdout)["services"]
    assert {port["host_ip"] for each in services.values() for port in each["ports"]} == {"127.0.0.1"}
    for name, gpu in (("trainer", "0"), ("rollout", "1"), ("judge", "2")):
        assert services[name]["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
        assert services[name]["environment"]["CUDA_VISIBLE_DEVICES"] == gpu
    assert all(Path(each["source"]).is_file() for each in services["grafana"]["volumes"][:3])


def test_the_gpu_files_swap_adapters_and_judge_on_vllm(compose, folder, tmp_path):
    """With vLLM's CPU build in place of its image, and without the lines that ask for GPUs."""
    [packages] = Path(VLLM_CPU["command"][0]).parents[1].glob("lib/python3.11/site-packages")
    no_gpu = "deploy: !reset null, ulimits: !reset null"
    no_compiler = "environment: {TORCHDYNAMO_DISABLE: '1'}"  # the stand-in image has none
    vllm = f"{{{no_gpu}, {no_compiler}, volumes: ['{packages.resolve()}:/vllm:ro']}}"
    (compose.checkout / "cpu.yaml").write_text(
        f"services: {{judge: {vllm}, rollout: {vllm}, trainer: {{{no_gpu}}}}}"
    )
    settings = {key: value for key, value in VLLM_CPU.items() if key != "command"}
    backend = {"kind": "vllm", "model": "replaced", "vllm": settings}
    tasks = {
        "task": {"grader": "regex", "pattern": "[aeiou]{2}|w1"},
        "asked": {"grader": "rubric", "reasons": False, "criteria": [{"text": "It apologises."}]},
    }
    write_recipe(
        folder,
        "./model",
        val_rows=0,
        data={"train": {"path": "train.jsonl", "task": "task"}},
        rollout={"vllm": settings},
        judge={"backend": backend, "tasks": tasks, "max_output_tokens": 200},
        train={"steps": 10_000, "max_staleness": 0},
    )
    compose.configure(
        COMPOSE_FILE="compose.yaml:docker/compose.gpu.yaml:docker/compose.qwen.yaml:cpu.yaml",
        JUDGELOOP_FOLDER=folder,
        JUDGELOOP_RECIPE="recipe.yaml",
        JUDGELOOP_QWEN="./model",
        JUDGELOOP_TORCH_BACKEND="cpu",
    )
    compose.up()
    compose.wait_for_step(4)

    assert "Starting vLLM server" in compose("logs", "rollout").stdout
    assert compose.metric(6020, "judgeloop_rollout_policy_version") >= 3
    steps = read_lines(compose.copy_run("demo", tmp_path / "run") / "metrics.jsonl")
    gaps = [line["logprob_gap"] for line in steps if line["updates"]]
    assert len(gaps) >= 2 and max(gaps) < 1e-3, "vLLM samples from the adapter that the learner holds"
    assert compose.reward(task="asked", prompt="It broke.", response=KIND)["status"] == "scored"
