# The baseline of a comparison of DAPO's parts: plain GRPO on mathematics with long reasoning. Two GPUs of 80 GB.
# Not run. Bring rows with a prompt and a reference, such as parquet in verl's schema.
#
#   judgeloop check recipes/dapo/*.yaml
#   judgeloop compare recipes/dapo/runs/*

model:
  name: Qwen/Qwen3-8B
  lora: {rank: 32, alpha: 32}

data:
  train: {path: ../../data/math/train.parquet, task: math}
  max_prompt_tokens: 2048

rollout: {engine: vllm, max_new_tokens: 12288}

judge:
  tasks:
    math: {grader: math}

# With one update a step the clip would never bind, and the arms that differ in it would be the same.
algorithm: {preset: grpo, reduction: token_mean, clip_low: 0.2, clip_high: 0.2, updates_per_step: 4}

train:
  steps: 20
  prompts_per_step: 64
  group_size: 8
  learning_rate: 4e-5
