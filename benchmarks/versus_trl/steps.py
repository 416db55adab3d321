"""Seconds a step and peak memory, side by side.

    python -m benchmarks.versus_trl.steps [reference] [long_answers] [long_tail] [techniques] [trl_settings]

Both sides ask the same judge service, and it asks a provider on loopback whose verdicts vary with the text.
"""

import itertools
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.versus_trl.sides import Observed, run_judgeloop, run_trl
from tests.support.provider import Provider
from tests.support.runs import write_recipe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES = 8
TRL_SETTINGS = {"per_device_train_batch_size": 4}
"""The fastest that `trl_settings` found. A size of 1 takes the least memory, and is nearly as fast."""


@dataclass(frozen=True)
class Shape:
    prompt: int
    answer: int
    latencies: tuple[float, ...]
    """Of the provider's calls, in turn."""
    staleness: int


REFERENCE = Shape(512, 128, (15,), staleness=2)
SHAPES = {
    "reference": REFERENCE,
    "long_answers": Shape(48, 256, (15,), staleness=2),
    "long_tail": Shape(512, 128, (15,) * 15 + (60,), staleness=4),
}


@contextmanager
def recipe_for(shape: Shape) -> Iterator[tuple[Path, Path]]:
    """A recipe and its folder, while its provider runs."""
    latencies = itertools.cycle(shape.latencies)
    with Provider(lambda _: next(latencies)) as provider, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer = _save_endless_model(folder / "model")
        criteria = [{"text": f"Criterion {number} is met.", "weight": 2**number} for number in range(5)]
        path = write_recipe(
            folder,
            folder / "model",
            val_rows=0,
            model={"lora": {"rank": 16}},
            data={"max_prompt_tokens": shape.prompt},
            judge={
                "backend": {"kind": "openai", "url": provider.url, "model": "judge"},
                "tasks": {"task": {"grader": "rubric", "criteria": criteria}},
                "hedge": False,
            },
            rollout={"max_new_tokens": shape.answer},
            train={"steps": 40, "prompts_per_step": 1, "group_size": SAMPLES, "learning_rate": 1e-5},
        )
        rows = [json.dumps({"prompt": _prompt(tokenizer, row, shape.prompt)}) + "\n" for row in range(40)]
        (folder / "train.jsonl").write_text("".join(rows))
        yield path, folder


def _save_endless_model(folder: Path):
    """Its end token is one that it never writes, so that every answer has the full length on both sides."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL, eos_token="<jupyter_script>")
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def _prompt(tokenizer, row: int, length: int) -> str:
    text = f"Write story {row} about the"
    chat = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
    return text + " sea" * (length - len(chat["input_ids"]))


def ours(label: str, shape: Shape, *overrides: str) -> tuple[float, int]:
    """The first steps' groups all start together, and from then on a pattern can repeat at that period."""
    period = shape.staleness + 1
    with recipe_for(shape) as (path, folder):
        settings = [f"train.max_staleness={shape.staleness}", *overrides]
        seen = run_judgeloop(path, settings, folder, until=period * (3 if period <= 3 else 2))
    return _report(label, shape, seen, warm_up=period)


def theirs(label: str, shape: Shape, steps: int = 2, **settings) -> tuple[float, int]:
    settings["generation_kwargs"] = {"min_new_tokens": shape.answer}  # it also stops at the template's end
    with recipe_for(shape) as (path, folder):
        seen = run_trl(path, [f"train.steps={1 + steps}"], folder, **TRL_SETTINGS | settings)
    return _report(label, shape, seen, warm_up=1)


def _report(label: str, shape: Shape, seen: Observed, warm_up: int) -> tuple[float, int]:
    steady = seen.steps[warm_up:]
    assert not any(step["groups_flat"] for step in steady), steady
    tokens = fmean(step["tokens_generated"] for step in steady)
    if tokens < SAMPLES * shape.answer:  # TRL's continuous batching ignores `min_new_tokens`
        label += f" (NOT COMPARABLE: only {tokens:.0f} tokens a step)"
    seconds = fmean(step["step_seconds"] for step in steady)
    idle = sum((Counter(step["idle_seconds"]) for step in steady), Counter())
    shares = {cause: total / len(steady) / seconds for cause, total in idle.most_common()}
    print(
        f"{label}: {seconds:.1f} s a step over {len(steady)}, {tokens / seconds:.0f} answer tokens/s, "
        f"peak {seen.peak_bytes / 2**30:.2f} GiB, idle: "
        + ", ".join(f"{cause} {share:.0%}" for cause, share in shares.items() if share >= 0.005),
        flush=True,
    )
    return seconds, seen.peak_bytes


def compare(name: str) -> None:
    our_seconds, our_bytes = ours(f"{name}, judgeloop", SHAPES[name])
    their_seconds, their_bytes = theirs(f"{name}, TRL", SHAPES[name])
    print(
        f"{name}: {their_seconds / our_seconds:.2f}x as fast, in {our_bytes / their_bytes:.2f} of the memory"
    )


def techniques() -> None:
    """To be set against the reference shape's lines."""
    ours("judgeloop with activation checkpointing", REFERENCE, "train.activation_checkpointing=true")
    ours("judgeloop without running ahead", replace(REFERENCE, staleness=0))
    theirs("TRL with judgeloop's oneDNN layers", REFERENCE, steps=1, onednn=True)


def trl_settings() -> None:
    for settings in (
        *({"per_device_train_batch_size": size} for size in (1, 2, 4, 8)),
        {"cache_implementation": "static"},
        {"use_transformers_continuous_batching": True},
    ):
        theirs(f"TRL with {settings}", replace(REFERENCE, latencies=(0,)), steps=1, **settings)


if __name__ == "__main__":
    transformers.utils.logging.disable_progress_bar()
    for case in sys.argv[1:] or [*SHAPES, "techniques"]:
        compare(case) if case in SHAPES else {"techniques": techniques, "trl_settings": trl_settings}[case]()
