"""Two ranks that read only their shards, and of which one runs out of memory. Each runs this file."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from judgeloop_common.model.pretrained import load_causal_lm
from judgeloop_trainer.learner import distributed, policy
from judgeloop_trainer.learner.learner import Learner
from judgeloop_trainer.learner.loading import take_shards
from judgeloop_trainer.learner.messages import LearnerSettings, PolicySettings
from tests.scale.test_ranks import uneven_rounds
from tests.support.models import save_tiny_model, save_tiny_vision_model
from tests.support.reference import relative_error
from tests.trainer.test_fitting import RunsOut

pytestmark = pytest.mark.scale

READ_IN_SHARDS = ["qwen3", "qwen3_moe", "qwen2_moe", "gpt_oss", "gemma3", "qwen3_5", "lfm2", "nemotron_h"]
READ_WHOLE = ["qwen3_vl_moe"]


def check_loading(folder):
    for architecture in READ_IN_SHARDS + READ_WHOLE:
        name, read = str(folder / architecture), []

        def note(model, read=read):
            shards = take_shards(model)
            read += [2 * rows.numel() for rows in shards.values()]
            return shards

        with patch.object(policy, "take_shards", note):
            model = policy.Policy(PolicySettings(name, tuning="frozen", device="cpu")).model
        whole = load_causal_lm(name, dtype="float32", device="cpu", trust_remote_code=False)
        found, expected = ({**dict(m.named_buffers()), **m.state_dict()} for m in (model, whole))
        found = {key: distributed.full_tensor(tensor) for key, tensor in found.items()}
        assert relative_error(found, expected) == 0, architecture
        in_halves = sum(read) / whole.num_parameters()
        assert in_halves > 0.5 if architecture in READ_IN_SHARDS else in_halves == 0, architecture


def check_running_out(folder):
    rank = torch.distributed.get_rank()
    busy, _, last = (round[rank] for round in uneven_rounds())

    def gradients(learner, mode):
        learner.accumulate(last)
        with mode:
            learner.accumulate(busy)
        found = {
            name: distributed.full_tensor(each.grad).clone() for name, each in learner.parameters.items()
        }
        return found, learner.update(1, 0).tokens

    for architecture, tuning in [("qwen3", "lora"), ("qwen3_moe", "full"), ("qwen2_moe", "lora")]:
        settings = LearnerSettings(PolicySettings(str(folder / architecture), tuning, device="cpu"))
        expected, tokens = gradients(Learner(settings), counted := RunsOut())
        for share_done, failing in [(0.02, [0]), (0.25, [1]), (0.6, [0, 1]), (0.85, [0]), (1, [1])]:
            trouble = RunsOut(at=max(int(share_done * counted.products), 1))
            found, found_tokens = gradients(Learner(settings), trouble if rank in failing else nullcontext())
            assert rank not in failing or trouble.products > counted.products
            assert found_tokens == tokens and relative_error(found, expected) < 1e-5, (
                architecture,
                share_done,
            )


@pytest.mark.parametrize("check", ["check_loading", "check_running_out"])
def test_on_two_ranks(check, tmp_path):
    for architecture in READ_IN_SHARDS + READ_WHOLE:
        save = save_tiny_vision_model if architecture in ("qwen3_5", "qwen3_vl_moe") else save_tiny_model
        save(
            tmp_path / architecture,
            architecture,
            **{"tie_word_embeddings": True} if architecture == "qwen3" else {},
        )
    env = os.environ | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "tests.scale.test_sharded_learner", check, tmp_path]
    both = [subprocess.Popen(command, env=env | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(500) for rank in both] == [0, 0]
    finally:
        for rank in both:
            rank.kill()


if __name__ == "__main__":
    torch.set_num_threads(1)
    distributed.join("cpu", f"file://{sys.argv[2]}/store", 90)
    globals()[sys.argv[1]](Path(sys.argv[2]))
    torch.distributed.destroy_process_group()
