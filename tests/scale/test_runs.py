"""Whole runs of the real command: on several ranks and nodes, with full weights, experts and 4 bits."""

import asyncio
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from statistics import fmean

import pytest
import torch
import yaml
from peft import PeftModel
from safetensors.torch import load_file

from judgeloop_client.rollout_rpc import RolloutRpc
from judgeloop_common.model.pretrained import load_causal_lm
from judgeloop_common.v1 import rollout_pb2 as pb
from tests.support.fakes import FakeJudge
from tests.support.models import save_tiny_model
from tests.support.provider import Provider
from tests.support.reference import load_reference, reference_logprobs, relative_error
from tests.support.runs import assert_on_policy, read_json, read_lines, run, write_recipe
from tests.support.services import COMMAND, VLLM_CPU, VLLM_CPU_EXPERTS, judgeloop, serving, wait_for

pytestmark = pytest.mark.scale

ON_POLICY = {"max_staleness": 0, "steps": 3}
LETTER = {"tasks": {"task": {"grader": "regex", "pattern": "e"}}}


@pytest.mark.story  # so that CI makes one run on several ranks
async def test_full_weights_on_two_ranks_outlast_an_outage_resume_on_one_and_merge(tiny_model, tmp_path):
    train = ON_POLICY | {"ranks_per_node": 2, "collective_seconds": 15, "learning_rate": 1e-3}
    train |= {"prompts_per_step": 1, "group_size": 5}  # which two ranks cannot share evenly
    recipe = write_recipe(tmp_path, tiny_model, model={"tuning": "full"}, train=train)
    folder, judge = tmp_path / "run", FakeJudge()

    async with judge.listening() as address:
        running = asyncio.create_task(asyncio.to_thread(run, recipe, f"judge.url={address}"))
        second_step = asyncio.Event()

        async def hold(*_):
            if read_lines(folder / "metrics.jsonl"):
                second_step.set()
                await asyncio.Future()

        judge.before["verdict"] = hold
        waiting = asyncio.create_task(second_step.wait())
        await asyncio.wait([running, waiting], return_when=asyncio.FIRST_COMPLETED)
    await asyncio.sleep(20)
    judge.before.clear()
    async with judge.listening(int(address.rpartition(":")[2])):
        steps = await running
        assert steps[1]["idle_seconds"]["judge"] > 15
        assert sum(step["idle_seconds"]["imbalance"] for step in steps) > 0
        assert len(list(folder.glob("checkpoints/global_step_3/weights/*.safetensors"))) == 2
        after_three = load_file(folder / "model/model.safetensors")
        steps = await asyncio.to_thread(
            run, recipe, f"judge.url={address}", "train.ranks_per_node=1", "train.steps=5"
        )
    assert [(step["step"], step["samples_failed"]) for step in steps] == [(n, 0) for n in range(1, 6)]
    assert_on_policy(steps)
    assert not (folder / "published").exists()

    assert judgeloop("merge", folder, "--checkpoint", 3, "--out", tmp_path / "merged").returncode == 0
    merged = load_file(tmp_path / "merged/model.safetensors")
    assert relative_error(merged, after_three) == 0
    assert relative_error(merged, load_file(tiny_model / "model.safetensors")) > 1e-3
    answers = judgeloop(
        "infer", recipe, "--model", folder, "--checkpoint", 3, "--out", tmp_path / "out.jsonl"
    )
    assert answers.returncode == 0, answers.stderr
    assert relative_error(load_file(folder / "merged/global_step_3/model.safetensors"), after_three) == 0


async def test_vllm_samples_from_the_learners_new_weights_and_not_its_old_ones(tmp_path):
    model = save_tiny_model(tmp_path / "model", "qwen3", tie_word_embeddings=True)
    recipe = write_recipe(
        tmp_path,
        model,
        model={"tuning": "full", "dtype": "float32"},
        rollout={"engine": "vllm", "vllm": VLLM_CPU},
        judge=LETTER,
        train=ON_POLICY | {"group_size": 32},
    )
    prompt = list(range(5, 305))  # more than a block of the prefix cache

    async def gaps(address, *folders):
        rollout = RolloutRpc(address)
        request = pb.GenerateRequest(prompt_ids=prompt, seeds=[1], max_new_tokens=16, temperature=1)
        (sample,) = [sample async for sample in rollout.generate(request)]
        await rollout.close()
        with torch.no_grad():
            wanted = [
                reference_logprobs(load_reference(f), prompt, [list(sample.token_ids)]) for f in folders
            ]
        return [(own - torch.tensor(sample.logprobs)).abs().mean().item() for (own,) in wanted]

    with serving("rollout", tmp_path, recipe, timeout=600) as rollout:
        assert (await gaps(rollout.grpc_address, model))[0] < 1e-4
        assert_on_policy(run(recipe, f"rollout.url={rollout.grpc_address}"))
        new, old = await gaps(rollout.grpc_address, tmp_path / "run/model", model)
    print(f"gap to the new weights {new:.2g}, to the old ones {old:.2g}")
    assert new < 1e-4 and old > 0.05


def test_vllm_serves_each_adapter_on_a_mixture_of_experts(tmp_path):
    model = save_tiny_model(tmp_path / "model", "qwen3_moe")
    rollout, train = {"engine": "vllm", "vllm": VLLM_CPU_EXPERTS}, ON_POLICY | {"group_size": 8}
    assert_on_policy(
        run(write_recipe(tmp_path, model, val_rows=0, rollout=rollout, judge=LETTER, train=train))
    )


@pytest.mark.parametrize(
    ("architecture", "settings", "optimizer"),
    [("qwen3_moe", {}, "adamw"), ("llama", {"quantization": "nf4"}, "adamw8bit")],
)
def test_a_mixture_of_experts_and_a_4_bit_model_learn(architecture, settings, optimizer, tmp_path):
    model = save_tiny_model(tmp_path / "model", architecture)
    train = ON_POLICY | {"steps": 25, "group_size": 32, "optimizer": optimizer}
    lora = {"lora": {"rank": 64, "alpha": 64}}  # large enough for 8-bit moments
    steps = run(write_recipe(tmp_path, model, model=settings | lora, judge=LETTER, train=train))
    assert_on_policy(steps)
    before, after = (fmean(step["reward_mean"] for step in part) for part in (steps[:3], steps[-3:]))
    print(f"reward {before:.2f} to {after:.2f}")
    assert after > before + 0.3

    done = judgeloop("merge", tmp_path / "run", "--out", tmp_path / "merged")
    assert done.returncode == 0, done.stderr
    assert "quantization_config" not in read_json(tmp_path / "merged/config.json")
    base = load_causal_lm(str(model), dtype="float32", device="cpu", trust_remote_code=False, **settings)
    trained, tokens = PeftModel.from_pretrained(base, tmp_path / "run/adapter"), torch.arange(5, 25)[None]
    with torch.no_grad():
        merged = load_reference(tmp_path / "merged")(input_ids=tokens).logits
        torch.testing.assert_close(merged, trained(input_ids=tokens).logits, atol=1e-3, rtol=0)


def test_abforges_own_recipe_trains_a_tiny_qwen3(tmp_path):
    row = {
        "Content": "A gate on attention.",
        "Goal": "Test it.",
        "Rubric": "<item>It removes the gate.</item>",
    }
    row["Candidates"] = "<Candidate><Investigation_Focus>The gate</Investigation_Focus></Candidate>"
    (tmp_path / "raw.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    files = [f"abforge_task{number}.parquet" for number in (1, 2)]
    for file in files:
        assert (
            judgeloop("prepare", file.partition(".")[0], "raw.jsonl", "--out", file, cwd=tmp_path).returncode
            == 0
        )
    model = save_tiny_model(tmp_path / "model", "qwen3", max_position_embeddings=4096)
    with Provider() as provider:
        small = {
            "extends": str(Path(__file__).parents[2] / "recipes/abforge/full.yaml"),
            "run_dir": "run",
            "model": {"name": str(model)},
            "data": {"train": files, "val": None},
            "rollout": {"max_new_tokens": 8, "replicas": 1, "vllm": VLLM_CPU | {"max_model_len": 4096}},
            "judge": {"backend": {"url": provider.url, "model": "judge"}},
            "train": {"prompts_per_step": 2, "ranks_per_node": 2},
        }
        (tmp_path / "small.yaml").write_text(yaml.safe_dump(small))
        steps = run(tmp_path / "small.yaml")
    assert [(step["samples"], step["samples_failed"], step["updates"]) for step in steps] == [(16, 0, 1)] * 2
    assert (tmp_path / "run/model/model.safetensors").exists()


@pytest.fixture
def isolated():
    """Starts commands in one network namespace, because between nodes torchrun listens on every interface."""
    script = "ip link set lo up && echo up && exec sleep infinity"
    started = [subprocess.Popen(["unshare", "-rn", "sh", "-c", script], stdout=subprocess.PIPE)]
    assert started[0].stdout.readline(), "this test needs unshare, ip and user namespaces"
    enter = ["nsenter", "--user", "--net", "--preserve-credentials", f"--target={started[0].pid}"]
    env = os.environ | {"JUDGELOOP_TOKEN": "a-token", "GLOO_SOCKET_IFNAME": "lo"}

    def start(*arguments):
        errors = subprocess.PIPE if arguments[0] == "run" else None
        started.append(subprocess.Popen([*enter, *COMMAND, *arguments], env=env, stderr=errors, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_two_nodes_end_when_one_dies_and_save_when_both_are_told_to_stop(tiny_model, tmp_path, isolated):
    train = {"nodes": 2, "group_size": 16, "steps": 10_000}
    recipe, metrics = (
        write_recipe(tmp_path, tiny_model, judge=LETTER, train=train),
        tmp_path / "run/metrics.jsonl",
    )

    def two_steps_on():
        wanted = len(read_lines(metrics)) + 2
        node, trainer = isolated("serve", "learner", recipe), isolated("run", recipe)
        wait_for(lambda: trainer.poll() is not None or len(read_lines(metrics)) >= wanted, 400)
        assert trainer.poll() is None, trainer.stderr.read()
        return node, trainer

    node, trainer = two_steps_on()
    node.kill()
    assert trainer.wait(120) == 75
    assert re.search("A rank of the learner has died|lost each other", trainer.stderr.read())

    node, trainer = two_steps_on()
    for process in (node, trainer):  # as a scheduler does at the time limit
        process.terminate()
    assert (trainer.wait(120), node.wait(120)) == (75, 0)
    steps = read_lines(metrics)
    assert [step["step"] for step in steps] == list(range(1, len(steps) + 1))
    assert len(list(tmp_path.glob(f"run/checkpoints/global_step_{len(steps)}/optimizer/*"))) == 2


@pytest.mark.parametrize(("tuning", "ranks"), [("lora", 1), ("full", 2)])
def test_a_fork_rebuilds_its_parents_weights_and_optimizer_bit_for_bit(tiny_model, tmp_path, tuning, ranks):
    train = ON_POLICY | {"steps": 4, "deterministic": True, "ranks_per_node": ranks, "schedule": "cosine"}
    train |= {"learning_rate": 1e-3, "save_every": 2, "keep_checkpoints": 4}
    algorithm = {"preset": "gspo", "kl_coef": 0.05}
    sections = {"model": {"tuning": tuning}, "judge": LETTER, "algorithm": algorithm, "train": train}
    recipe = write_recipe(tmp_path, tiny_model, val_rows=0, **sections)
    assert_on_policy(run(recipe))

    def tensors(run_dir, step):
        """Return each tensor's bytes by file. A file's own bytes have its metadata in a random order."""
        folder = tmp_path / run_dir / f"checkpoints/global_step_{step}"
        files = {path.relative_to(folder): load_file(path) for path in folder.rglob("*.safetensors")}
        return {path: {key: file[key].numpy().tobytes() for key in file} for path, file in files.items()}

    at_the_fork, at_the_end = tensors("run", 2), tensors("run", 4)
    assert len(at_the_end) == 2 * ranks and at_the_end != at_the_fork
    shutil.rmtree(tmp_path / "run/checkpoints")
    fork = [f"fork.run={tmp_path / 'run'}", "fork.step=2"]
    run(recipe, *fork, f"run_dir={tmp_path / 'same'}")
    assert tensors("same", 4) == at_the_end

    changes = ["algorithm={preset: cispo, kl_coef: 0.5}", "rollout.temperature=0.7", "train.weight_decay=0.1"]
    run(recipe, *fork, f"run_dir={tmp_path / 'changed'}", *changes)
    assert tensors("changed", 2) == at_the_fork
    own = read_lines(tmp_path / "changed/metrics.jsonl")[2:]
    assert_on_policy(own)
    assert own[0]["kl"] > 0  # against the parent's first weights, and not those at the fork
