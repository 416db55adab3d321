"""The judge's bill for a run of ABForge's shape, against a provider that bills as documented.

    python -m benchmarks.judge_bill [--steps 30] [--step-seconds 5] [--task 1|2|both]

The trainer, the rollout service and the judge service are real, around a fake engine and learner. Time is
scaled: a step stands for about 100 s on four H100s, and a standard call for 15 s. The earlier release's judge
is taken from git, and serves the same trainer.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import transformers

from benchmarks.coordinator import GROUP, SleepingLearner
from judgeloop_common.recipe import Recipe, load_recipe
from judgeloop_common.service.announcement import Announcement
from judgeloop_judge.judge import Judge
from judgeloop_rollout import service as rollout_service
from judgeloop_rollout.engines import Sample
from judgeloop_trainer import service as trainer_service
from judgeloop_trainer.collect.scoring import group_request
from tests.support.billing import PRICES, Bill
from tests.support.fakes import FakeEngine
from tests.support.models import save_tiny_model
from tests.support.provider import Provider
from tests.support.runs import read_lines, step_logs, write_recipe
from tests.support.services import serving

RELEASE = "177173f"
PACKAGES = ("cli", "clients", "common", "services/judge", "services/rollout", "services/trainer")
CALL_SHARE_OF_STEP = 0.15
SAMPLE_SHARE_OF_STEP = 0.4
"""The engine holds half a step's samples, so it generates a step's in 0.8 of the learner's time."""
VERDICT_TOKENS = 800
"""Reasons and reasoning, beyond the provider's own short verdict."""
WORDS = ["gate", "loss", "seed", "data", "head", "norm", "mask", "depth", "width", "prior", "noise", "token"]
PIECES = {
    "plan": "<Proposed_Plan>Objective: Baseline Setup: Variants: Fixed Protocols & Metrics: ",
    "paragraph": "We remove the gate, keep all else as it is, and compare accuracy over five seeds. " * 5,
    "result": "</Proposed_Plan><Result>",
    "target": "\n- Target Module: part ",
    "question": "\n  - Research Question: " + "Does the gain remain when this part is taken away? " * 4,
    "end": "</Result>",
}
"""Each of these is one token of the fake policy, so that an answer of 2,000 real tokens costs little here."""


class PacedEngine(FakeEngine):
    """Writes an answer that suits both tasks, and takes longer for a longer one."""

    def __init__(self, ids: dict[str, int], step_seconds: float) -> None:
        super().__init__()
        self._ids, self._step_seconds = ids, step_seconds

    async def generate(self, request, adapter):
        if request.temperature == 0:
            yield Sample(0, [5], [self.probe_logprob])
            return
        for finished in asyncio.as_completed([self._answer(*pair) for pair in enumerate(request.seeds)]):
            yield await finished

    async def _answer(self, index: int, seed: int) -> Sample:
        rng, ids = random.Random(seed), self._ids
        length = rng.lognormvariate(0, 0.25)

        def letters() -> list[int]:
            return [rng.randrange(67, 93) for _ in range(6)]

        tokens = [ids["plan"], *letters(), *[ids["paragraph"]] * round(16 * length), ids["result"]]
        for _ in range(rng.randint(3, 6)):
            tokens += [ids["target"], *letters(), ids["question"]]
        await asyncio.sleep(SAMPLE_SHARE_OF_STEP * self._step_seconds * length)
        self.generated["samples"] += 1
        return Sample(index, [*tokens, ids["end"]], [-1.0] * (len(tokens) + 1))


@dataclass
class Outcome:
    bill: Bill
    metrics: list[dict]
    folder: Path


def row(number: int, task: str) -> dict:
    """A paper of 3,500 tokens, with ten criteria and four reference objectives."""
    rng = random.Random(number)
    levels = ["3"] * 3 + ["2"] * 4 + ["1"] * 3
    rubric = "".join(
        f'<item num="{i}" weight="{weight}">The plan controls for point {i} of paper {number}.</item>'
        for i, weight in enumerate(levels, 1)
    )
    focus = "<Candidate><Investigation_Focus>Part {} of paper {}</Investigation_Focus></Candidate>"
    return {
        "prompt": f"Paper {number}",
        "task": f"abforge_task{1 + number % 2 if task == 'both' else task}",
        "paper_context": " ".join(rng.choices(WORDS, k=2650)),
        "goal": "Test the gate.",
        "rubric": f"<Rubric>{rubric}</Rubric>",
        "candidates": "".join(focus.format(part, number) for part in range(4)),
    }


def write_project(folder: Path, options: argparse.Namespace) -> tuple[Path, dict[str, int]]:
    model = save_tiny_model(folder / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(list(PIECES.values()))
    tokenizer.save_pretrained(model)
    config = transformers.AutoConfig.from_pretrained(model)
    config.vocab_size = len(tokenizer)
    config.save_pretrained(model)
    recipe = write_recipe(
        folder,
        model,
        val_rows=0,
        judge={"tasks": {}},
        rollout={"max_new_tokens": 256, "max_batch": options.prompts * GROUP // 2, "http_port": 0},
        train={"prompts_per_step": options.prompts, "group_size": GROUP, "micro_batch_tokens": 1024},
    )
    rows = (row(number, options.task) for number in range(options.steps * options.prompts))
    (folder / "train.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    return recipe, {name: tokenizer.convert_tokens_to_ids(text) for name, text in PIECES.items()}


@contextmanager
def released_code(folder: Path) -> Iterator[None]:
    """Services that start within the block run the earlier release."""
    archive = subprocess.run(["git", "archive", RELEASE, *PACKAGES], capture_output=True, check=True).stdout
    (folder / RELEASE).mkdir()
    subprocess.run(["tar", "-x", "-C", folder / RELEASE], input=archive, check=True)
    paths = os.pathsep.join(str(folder / RELEASE / package) for package in PACKAGES)
    with mock.patch.dict(os.environ, PYTHONPATH=paths):
        yield


async def train(path: Path, engine: PacedEngine, learner: SleepingLearner, overrides: list[str]) -> None:
    announce = path.with_name("rollout.json")
    announce.unlink(missing_ok=True)
    rollout = asyncio.create_task(rollout_service.serve(load_recipe(Recipe, path, []), announce, engine.open))
    while not (where := Announcement.read(announce)):
        await asyncio.sleep(0.05)
    addresses = [f"rollout.url={where.grpc_address}", "trainer.http_port=0"]
    await trainer_service.serve(load_recipe(Recipe, path, [*addresses, *overrides]), learner.open)
    rollout.cancel()
    await asyncio.wait([rollout])


def run(recipe: Path, ids: dict[str, int], options: argparse.Namespace, name: str, **settings) -> Outcome:
    with Provider(record=False) as provider:
        bill = Bill(provider, CALL_SHARE_OF_STEP * options.step_seconds, reasoning_tokens=VERDICT_TOKENS)
        backend = json.dumps({"url": provider.url, "model": "judge", "prices": PRICES, **settings})
        folder = recipe.with_name(name)
        (home := recipe.with_name(f"{name}-judge")).mkdir()
        with serving("judge", home, f"judge.backend={backend}") as judge:
            learner = SleepingLearner(options.step_seconds / (options.prompts * GROUP))
            overrides = [f"judge.url={judge.grpc_address}", f"run_dir={folder}"]
            asyncio.run(train(recipe, PacedEngine(ids, options.step_seconds), learner, overrides))
    return Outcome(bill, read_lines(folder / "metrics.jsonl"), folder)


async def plain_client(recipe: Path, run_folder: Path, steps: int) -> Bill:
    """Send all samples of a group together, as a trainer that scores a whole batch does."""
    with Provider(record=False) as provider:
        bill = Bill(provider, 1.0, reasoning_tokens=VERDICT_TOKENS)
        backend = json.dumps({"url": provider.url, "model": "judge"})
        judge = Judge(load_recipe(Recipe, recipe, [f"judge.backend={backend}", "judge.hedge=false"]).judge)
        async with judge.running():
            for log in step_logs(run_folder)[:steps]:
                requests = [
                    group_request(group.task, group, group.in_order()) for group in log.groups.values()
                ]
                await asyncio.gather(*map(judge.score, requests))
    return bill


def describe(name: str, outcome: Outcome) -> str:
    bill, lines = outcome.bill, outcome.metrics
    seconds = sum(line["step_seconds"] - line["idle_seconds"]["startup"] for line in lines)
    waited = sum(line["idle_seconds"]["judge"] for line in lines) / seconds
    recorded = sum(line["cost"] for line in lines) / bill.total
    return (
        f"{name}: bill {bill.total:.2f}, recorded {recorded:.2%} of it; the learner waited {waited:.1%} of "
        f"{seconds:.0f} s for the judge; calls {dict(bill.calls)}; "
        f"{bill.tokens['cached'] / bill.tokens['input']:.0%} of input cached"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--step-seconds", type=float, default=5)
    parser.add_argument("--task", choices=["1", "2", "both"], default="both")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        recipe, ids = write_project(Path(name), options)
        ours = run(recipe, ids, options, "ours", service_tier="flex")
        print(describe("with flex", ours), flush=True)
        with released_code(Path(name)):
            released = run(recipe, ids, options, "released")
        print(describe(RELEASE, released), flush=True)
        steps = min(options.steps, 3)  # every step costs it about the same
        plain = asyncio.run(plain_client(recipe, ours.folder, steps)).total * options.steps / steps
    print(
        f"The bill is {ours.bill.total / released.bill.total:.3f} of {RELEASE}'s, "
        f"and {ours.bill.total / plain:.3f} of a plain client's."
    )


if __name__ == "__main__":
    main()
