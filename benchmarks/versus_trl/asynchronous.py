"""Seconds a group against TRL's AsyncGRPOTrainer, with both sides on one vLLM server, and the same judge.

    python -m benchmarks.versus_trl.asynchronous [instant] [slow] [--shape tiny|reference] [--periods 2]

TRL can be given its judge as a reward function, or within each rollout by a subclass of its loop. A slow
judge is tried both ways, and the faster one is the figure to quote.
"""

import argparse
import json
import os
import socket
import subprocess
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import transformers

from benchmarks.versus_trl.shapes import RANK, REFERENCE, SAMPLES, TINY, Shape, recipe_for, save_model
from benchmarks.versus_trl.sides import Observed, run_judgeloop, run_trl_script
from judgeloop_common.process import guard
from tests.support.services import VLLM_CPU, http_status, wait_for

SHAPES = {"tiny": TINY, "reference": REFERENCE}
_ENV = {
    "VLLM_SERVER_DEV_MODE": "1",  # TRL pauses the server for each adapter
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}


@contextmanager
def vllm_server(shape: Shape, model: Path) -> Iterator[str]:
    """Yield the URL of a server on loopback. It takes no key, since TRL sends none."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = {
        "--model": model,
        "--host": "127.0.0.1",
        "--port": port,
        "--max-model-len": VLLM_CPU["max_model_len"],
        "--max-num-seqs": 272,
        "--max-loras": shape.staleness + 2,
        "--max-lora-rank": RANK,
        "--logprobs-mode": "processed_logprobs",
        "--generation-config": "vllm",
    }
    command = [*VLLM_CPU["command"], *VLLM_CPU["args"], "--enable-lora", "--disable-uvicorn-access-log"]
    command += [f"{flag}={value}" for flag, value in flags.items()]
    url, log = f"http://127.0.0.1:{port}", model.parent / "vllm.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            guard.guarded(command, guard.SUPERVISED),
            env=os.environ | VLLM_CPU["env"] | _ENV,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def is_up() -> bool:
        assert server.poll() is None, log.read_text()[-4000:]
        with suppress(OSError):
            return http_status(f"{url}/health") == 200
        return False

    try:
        wait_for(is_up, timeout=900)
        yield url
    finally:
        server.terminate()
        server.wait()


def _unload_adapters(url: str) -> None:
    """TRL leaves its last adapters on the server, and its next run would use their names again."""
    with urllib.request.urlopen(f"{url}/v1/models") as reply:
        names = [card["id"] for card in json.load(reply)["data"] if card["parent"]]
    for name in names:
        body, headers = json.dumps({"lora_name": name}).encode(), {"Content-Type": "application/json"}
        urllib.request.urlopen(urllib.request.Request(f"{url}/v1/unload_lora_adapter", body, headers)).close()


def ours(shape: Shape, model: Path, url: str, steps: int) -> Observed:
    settings = [f"train.max_staleness={shape.staleness}", "rollout.engine=vllm", f"rollout.vllm.url={url}"]
    with recipe_for(shape, model) as (path, folder):
        return run_judgeloop(path, [*settings, f"rollout.adapter_dir={folder / 'adapters'}"], folder, steps)


def theirs(shape: Shape, model: Path, url: str, steps: int, judge_in_rollout: bool) -> Observed:
    config = {
        "max_steps": steps,
        "max_staleness": shape.staleness,
        "num_generations": SAMPLES,
        "max_completion_length": shape.answer,
        "learning_rate": 1e-5,
        "vllm_server_base_url": url,
        # Its step is a budget of tokens, in which a shared prompt counts once. This holds a step's groups.
        "token_budget": shape.groups * (shape.prompt + SAMPLES * shape.answer),
        # Its defaults for these cost time here.
        "score_centering": False,
        "gradient_checkpointing": False,
        "bf16": False,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
    }
    with recipe_for(shape, model) as (path, folder):
        script = "trl_async_trainer.py"
        seen = run_trl_script(script, path, [], folder, config, judge_in_rollout=judge_in_rollout)
    _unload_adapters(url)
    return seen


def seconds_a_group(label: str, seen: Observed, warm_up: int) -> float:
    steady, seconds = seen.steps[warm_up:], seen.ended_at[-1] - seen.ended_at[warm_up - 1]
    samples, tokens, computing = (
        sum(step[key] for step in steady) for key in ("samples", "tokens_generated", "compute_seconds")
    )
    print(
        f"{label}: {seconds / samples * SAMPLES:.3f} s a group over {len(steady)} steps of "
        f"{samples / len(steady):.1f} samples, {tokens / samples:.1f} tokens a sample, "
        f"learner busy {computing / seconds:.0%}",
        flush=True,
    )
    return seconds / samples * SAMPLES


def compare(case: str, shape: Shape, model: Path, url: str, periods: int) -> None:
    """Both sides start several steps' groups at once, so whole periods of that length are measured."""
    period = shape.staleness + 1
    steps = period * (1 + periods)
    own = seconds_a_group(f"{case}, judgeloop", ours(shape, model, url, steps), period)
    # Behind a slow reward function TRL never gets ahead, so its steps are alike from the second on.
    warm_up, length = (1, 1 + periods) if case == "slow" and shape.tiny else (period, steps)
    label = f"{case}, TRL with a reward function"
    peers = [seconds_a_group(label, theirs(shape, model, url, length, False), warm_up)]
    if case == "slow":
        label = f"{case}, TRL judging within each rollout"
        peers.append(seconds_a_group(label, theirs(shape, model, url, steps, True), period))
    print(
        f"{case}: {min(peers) / own:.2f}x as fast as TRL at its best ({peers[0] / own:.2f}x with a function)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["instant", "slow"])
    parser.add_argument("--shape", choices=SHAPES, default="tiny")
    parser.add_argument("--periods", type=int, default=2)
    arguments = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    os.environ["OMP_NUM_THREADS"] = "1"  # for each side's learner, since vLLM has the other core
    shapes = {"slow": SHAPES[arguments.shape], "instant": replace(SHAPES[arguments.shape], latencies=(0,))}
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(shapes["slow"], Path(folder, "model"))
        with vllm_server(shapes["slow"], model) as url:
            for case in arguments.cases:
                compare(case, shapes[case], model, url, arguments.periods)


if __name__ == "__main__":
    main()
