"""TRL's asynchronous side. Like trl_trainer.py, it reads a job's file and adds a line to `log` each step.

Its worker is a spawned process that imports this file again, so training starts only under the guard.
"""

import json
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl.trainer import async_grpo_trainer
from trl.trainer.async_grpo_config import AsyncGRPOConfig
from trl.trainer.async_grpo_trainer import AsyncGRPOTrainer, AsyncRolloutLoop

job = json.loads(Path(sys.argv[1]).read_text())


def _item(completion, token_ids):
    return {"response": completion[0]["content"], "tokens": len(token_ids)}


async def reward(completions, completion_ids, **_):
    """The usual way to add a judge. TRL awaits one group's rewards before it asks for the next group's."""
    items = [_item(*each) for each in zip(completions, completion_ids, strict=True)]
    async with aiohttp.request("POST", f"{job['judge_url']}/v1/reward/batch", json={"items": items}) as reply:
        return [verdict["score"] for verdict in (await reply.json())["results"]]


class JudgingLoop(AsyncRolloutLoop):
    """TRL's hook for an external grader, with which every sample is judged as soon as it ends."""

    async def setup(self):
        self.judge = aiohttp.ClientSession(job["judge_url"], connector=aiohttp.TCPConnector(limit=0))

    async def close(self):
        await self.judge.close()

    async def generate_one(self, prompt, tools, group_id=0):
        rollout = await super().generate_one(prompt, tools, group_id)
        async with self.judge.post(
            "/v1/reward", json=_item(rollout.completion, rollout.completion_ids)
        ) as reply:
            return replace(rollout, reward=(await reply.json())["score"])


class JudgingTrainer(AsyncGRPOTrainer):
    loop_cls = JudgingLoop


class StepLog(TrainerCallback):
    """Writes the keys of judgeloop's metrics.jsonl."""

    def on_log(self, *_, logs, **__):
        if "batch/samples_per_step" in logs:
            line = {
                "samples": logs["batch/samples_per_step"],
                "tokens_generated": logs["batch/trained_tokens_per_step"],
                "compute_seconds": logs["perf/fwd_bwd_s"],
            }
            with Path(job["log"]).open("a") as log:
                print(json.dumps(line), file=log)


def _attend_by_segment(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """FlashAttention's variable-length call on a CPU: SDPA on each segment, as judgeloop's learner does."""
    outputs = []
    for queries, keys in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        parts = (query[slice(*queries)], key[slice(*keys)], value[slice(*keys)])
        rows, columns = len(parts[0]), len(parts[1])
        attended = torch.nn.functional.scaled_dot_product_attention(
            *(part.transpose(0, 1)[None] for part in parts),
            attn_mask=torch.ones(rows, columns, dtype=torch.bool).tril(columns - rows),
            scale=softmax_scale,
            enable_gqa=True,
        )
        outputs.append(attended[0].transpose(0, 1))
    return torch.cat(outputs)


if __name__ == "__main__":
    async_grpo_trainer._flash_attn = lambda: SimpleNamespace(flash_attn_varlen_func=_attend_by_segment)
    async_grpo_trainer.get_peak_flops_per_device = lambda *_: None
    (JudgingTrainer if job["judge_in_rollout"] else AsyncGRPOTrainer)(
        job["model"],
        None if job["judge_in_rollout"] else reward,
        AsyncGRPOConfig(**job["config"]),
        Dataset.from_dict({"prompt": job["prompts"]}),
        callbacks=[StepLog()],
        peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **job["lora"]),
    ).train()
