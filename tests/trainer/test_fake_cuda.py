"""One step of Qwen3-8B on fake CUDA tensors: no tensor is on the wrong device, and the estimate holds."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import Qwen3Config

from judgeloop_trainer.learner.messages import LearnerSettings, PolicySettings
from tests.support.estimates import estimated_memory
from tests.support.fake_cuda import build_library
from tests.support.reference import random_group

QWEN3_8B = {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288, "head_dim": 128}
QWEN3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 151_936}
GPU_BYTES = 80 * 2**30


@pytest.mark.skipif(bool(torch.version.cuda), reason="this torch has CUDA's own hooks; see make test-gpu")
@pytest.mark.parametrize(
    ("prompt", "answer", "checkpointing"),
    [
        pytest.param(3500, 2000, True, marks=pytest.mark.story),  # ABForge's group
        pytest.param(1000, 500, False, marks=pytest.mark.slow),
    ],
)
def test_a_group_is_one_pass_that_fits_and_takes_what_check_says(prompt, answer, checkpointing, tmp_path):
    model, settings = tmp_path / "model", tmp_path / "settings"
    Qwen3Config(**QWEN3_8B).save_pretrained(model)
    (model / "model.safetensors").touch()
    group = random_group(np.random.default_rng(0), prompt, [answer] * 8, 1000)
    settings.write_bytes(pickle.dumps((LearnerSettings(PolicySettings(str(model))), [group], GPU_BYTES)))
    command = [sys.executable, "-m", "tests.support.fake_cuda", build_library(tmp_path), settings]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-5000:]
    traced = json.loads(done.stdout)

    assert traced["attention"] == "varlen_attention"
    assert [row["checkpointing"] for row in traced["rows"]] == [checkpointing]
    chosen = f"train.activation_checkpointing={checkpointing}"
    estimate = estimated_memory(tmp_path, model, prompt, answer, 8, chosen).learner_gpu
    print(f"traced {traced['peak'] / 2**30:.1f} GiB, estimated {estimate / 2**30:.1f}")
    assert estimate == pytest.approx(traced["peak"], rel=0.15)
