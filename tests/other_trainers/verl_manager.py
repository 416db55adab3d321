"""Runs in verl's environment: builds its reward managers from its own config, and prints what they give.

The arguments are a tokenizer's folder, and then the overrides that docs/other-trainers.md gives.
"""

import json
import sys

import numpy
import torch
import verl.experimental.reward_loop
from hydra import compose, initialize_config_module
from transformers import AutoTokenizer
from verl.trainer.ppo.reward import load_reward_manager

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])


def reward(manager, response):
    ids = torch.tensor([tokenizer.encode(response + tokenizer.eos_token)])
    row = {
        "data_source": "support",
        "reward_model": {"ground_truth": None},
        "extra_info": {"question": "Where is my kettle?", "index": numpy.int64(3)},
    }
    sample = verl.DataProto.from_dict(
        {"responses": ids, "attention_mask": torch.ones_like(ids)},
        {name: numpy.array([cell], dtype=object) for name, cell in row.items()},
    )
    try:
        return manager.loop.run_until_complete(manager.run_single(sample))["reward_score"]
    except Exception as error:
        return type(error).__name__


results = {}
for name in ("naive", "dapo", "rate_limited"):
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", [*sys.argv[2:], f"reward.reward_manager.name={name}"])
    manager = load_reward_manager(config, tokenizer)
    results[name] = [reward(manager, response) for response in ("GOOD", "So-so", "BROKEN")]
print(json.dumps(results))
