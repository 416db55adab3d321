"""TRL's own trainer, with our reward function."""

import json

import pytest

from judgeloop_client import trl_reward
from tests.support.services import serving


@pytest.mark.slow
def test_grpo_trainer_takes_two_steps(provider, tiny_model, tmp_path):
    import torch
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    rubric = [{"criterion": f"Point {number}.", "points": number} for number in range(1, 5)]
    rows = [{"prompt": [{"role": "user", "content": f"Complaint {n}"}], "rubric": rubric} for n in range(4)]
    settings = GRPOConfig(
        output_dir=str(tmp_path),
        max_steps=2,
        num_generations=4,
        per_device_train_batch_size=8,
        max_completion_length=12,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,
    )
    provider.script.append("One judgement fails.")
    backend = json.dumps({"url": provider.url, "model": "m"})
    with serving("judge", tmp_path, f"judge.backend={backend}", "judge.max_retries=0") as judge:
        reward = trl_reward(judge.url, task="rubric")
        trainer = GRPOTrainer(str(tiny_model), reward, settings, train_dataset=Dataset.from_list(rows))
        before = trainer.model.lm_head.weight.clone()
        trainer.train()
    steps = trainer.state.log_history[:2]
    assert [step["step"] for step in steps] == [1, 2]
    assert all(0 < step["rewards/judgeloop/mean"] < 1 and step["grad_norm"] > 0 for step in steps)
    after = trainer.model.lm_head.weight
    assert after.isfinite().all() and not torch.equal(before, after)
    assert provider.calls == 16 and "criterion_4: Point 4." in provider.requests[0].text
