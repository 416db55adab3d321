# ABForge's task 1, naming a paper's ablation objectives, judged through an API. Two GPUs.
# Run only as part of both.yaml.
# With four GPUs, set train.ranks_per_node=2 and rollout.replicas=2.
#
#   judgeloop prepare abforge_task1 data/train --out data/abforge_task1
#   judgeloop run recipes/abforge/task1.yaml --env-file judge.env

model:
  name: Qwen/Qwen3-8B
  lora: {rank: 32, alpha: 32}   # full.yaml trains all weights, as ABForge does

data:
  train: ../../data/abforge_task1/train.parquet
  val: ../../data/abforge_task1/val.parquet
  max_prompt_tokens: 4096
  chat_template_args: {enable_thinking: false}

rollout: {engine: vllm, max_new_tokens: 4096, temperature: 1.0, top_p: 0.95}

# The judge needs no settings: both tasks are built in, and its model comes from AZURE_OPENAI_ENDPOINT,
# AZURE_OPENAI_MODEL and AZURE_OPENAI_API_KEY. With judge.backend.prices, `check` estimates the cost.

algorithm: {preset: grpo, reduction: token_mean}

train:
  epochs: 1
  prompts_per_step: 64
  group_size: 8
  learning_rate: 4e-5
  schedule: cosine
  warmup_share: 0.02
  final_rate_share: 0.1
  save_every: 100
  val_every: 25
