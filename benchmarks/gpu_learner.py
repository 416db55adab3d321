"""The learner's tokens a second on random weights of Qwen3's shapes, beside prime-rl's figures for an H100.

    python -m benchmarks.gpu_learner [--model 0.6B] [--compile] [--shrink 1]

Needs only torch, transformers and peft. `--shrink 16` divides depth and lengths, to try it on a CPU.
"""

import argparse
import tempfile

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from benchmarks.learner import timed
from judgeloop_trainer.learner.learner import Learner
from judgeloop_trainer.learner.messages import LearnerSettings, PolicySettings
from tests.support.reference import random_group

VOCABULARY = 151_936
MODELS = {
    "0.6B": {"layers": 28, "hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16},
    "4B": {"layers": 36, "hidden_size": 2560, "intermediate_size": 9728, "num_attention_heads": 32},
}
PUBLISHED = {"0.6B": 13_340, "4B": 6_230}
"""With a LoRA of rank 16, rows of 16,384 tokens and activation checkpointing."""
ROWS = {"unshared": (1, [16_384]), "group": (4096, [1024] * 8)}
STEPS = 3


def save_random_qwen3(folder, layers: int, **shape: int):
    """Write a model of Qwen3's architecture with random weights to `folder`, and return the folder."""
    usual = {"vocab_size": VOCABULARY, "num_key_value_heads": 8, "head_dim": 128}
    config = Qwen3Config(num_hidden_layers=layers, tie_word_embeddings=True, **usual | shape)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def compile_layers(learner: Learner) -> None:
    for module in learner.policy.model.modules():
        if type(module).__name__.endswith(("RMSNorm", "MLP")):
            module.compile(dynamic=True)


def tokens_a_second(learner: Learner, prompt: int, answers: list[int]) -> float:
    """Each sample's prompt counts, and so does the optimizer's time."""
    prompt_group = random_group(
        np.random.default_rng(0), prompt, answers, learner.policy.model.config.vocab_size
    )

    def step() -> None:
        learner.accumulate([prompt_group])
        assert learner.update(sum(answers), 1e-5).applied

    timed(step)
    return STEPS * (prompt * len(answers) + sum(answers)) / sum(timed(step)[0] for _ in range(STEPS))


def describe_speed(label: str, learner: Learner, shrink: int, published: str | None) -> None:
    """Print a line for each kind of row. `published` names the model's size, if prime-rl's figure applies."""
    for name, (prompt, answers) in ROWS.items():
        if published:
            torch.cuda.reset_peak_memory_stats()
        rate = tokens_a_second(learner, max(prompt // shrink, 1), [length // shrink for length in answers])
        line = f"{label}, {name}: {rate:,.0f} tokens/s"
        if published:
            peak = torch.cuda.max_memory_allocated() / 2**30
            line += f" in {peak:.1f} GiB, {rate / PUBLISHED[published]:.2f}x prime-rl's"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="0.6B")
    parser.add_argument("--compile", action="store_true", help="pass the norms and MLPs to torch.compile")
    parser.add_argument("--shrink", type=int, default=1)
    options = parser.parse_args()
    shape, shrink = MODELS[options.model], options.shrink
    with tempfile.TemporaryDirectory() as folder:
        save_random_qwen3(folder, **shape | {"layers": max(shape["layers"] // shrink, 1)})
        learner = Learner(LearnerSettings(PolicySettings(folder, activation_checkpointing=True)))
    if options.compile:
        compile_layers(learner)
    policy = learner.policy
    on_gpu = policy.device.type == "cuda"
    print(torch.cuda.get_device_name() if on_gpu else "CPU", policy.model.dtype, policy.attention.__name__)
    label = "compiled" if options.compile else "as it is"
    describe_speed(label, learner, shrink, options.model if on_gpu and shrink == 1 else None)


if __name__ == "__main__":
    main()
