"""An epoch of supervised tuning, against TRL's SFTTrainer on the same rows and cores. It needs `trl`.

    python -m benchmarks.supervised

Both sides train a LoRA of rank 16 on SmolLM2-135M-Instruct in float32, with the loss on the answers alone.
A side's time is that of its steps after the first, scaled to all of them. TRL runs in two ways, and the
faster counts. Its packing is not among them, since without FlashAttention rows would attend to each other.
"""

import json
import random
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import yaml

from tests.support.runs import read_lines, run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, ROWS_A_STEP = 24, 8
WORDS = ("the", "parcel", "came", "late", "and", "we", "will", "send", "another", "one", "today", "sorry")
TRL_SETTINGS = {
    "8 rows a pass": {"per_device_train_batch_size": 8},
    "1 row a pass, so no padding": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8},
}


def made_up_rows() -> list[dict[str, list[dict[str, str]]]]:
    stream = random.Random(0)

    def message(role: str, longest: int) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(stream.choices(WORDS, k=stream.randint(10, longest)))}]

    return [{"prompt": message("user", 70), "completion": message("assistant", 60)} for _ in range(ROWS)]


def judgeloop_seconds(folder: Path) -> list[float]:
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in made_up_rows()))
    recipe = {
        "run_dir": "run",
        "model": {"name": MODEL, "device": "cpu"},
        "data": {"train": "rows.jsonl", "shuffle": False},
        "algorithm": {"preset": "sft"},
        "train": {"prompts_per_step": ROWS_A_STEP},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    run(folder / "recipe.yaml")
    return [step["step_seconds"] for step in read_lines(folder / "run/metrics.jsonl")[1:]]


def trl_seconds(folder: Path, settings: dict[str, int]) -> list[float]:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *arguments: object, **options: object) -> None:
            ends.append(time.monotonic())

    config = SFTConfig(
        output_dir=str(folder),
        model_init_kwargs={"dtype": "float32"},
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    rows = Dataset.from_list(made_up_rows())
    SFTTrainer(MODEL, config, train_dataset=rows, peft_config=lora, callbacks=[Clock()]).train()
    return [after - before for before, after in pairwise(ends)]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        timed = {"judgeloop": judgeloop_seconds(Path(folder))}
        timed |= {f"TRL, {name}": trl_seconds(Path(folder), own) for name, own in TRL_SETTINGS.items()}
    epochs = {name: fmean(seconds) * ROWS / ROWS_A_STEP for name, seconds in timed.items()}
    for name, seconds in epochs.items():
        print(f"{name:<36}{seconds:6.1f} s an epoch")
    ours = epochs.pop("judgeloop")
    print(f"judgeloop is {min(epochs.values()) / ours:.2f} times as fast as TRL at its best")


if __name__ == "__main__":
    main()
