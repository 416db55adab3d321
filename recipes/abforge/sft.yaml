# ABForge's first stage: supervised tuning on both tasks, one to one. One GPU, and no judge.
# Run only with a tiny model on a CPU. after-sft.yaml is the second stage.
#
#   judgeloop prepare abforge_task1_sft data/train --out data/abforge_task1_sft
#   judgeloop prepare abforge_task2_sft data/train --out data/abforge_task2_sft
#   judgeloop run recipes/abforge/sft.yaml

model:
  name: Qwen/Qwen3-8B
  lora: {rank: 32, alpha: 32}   # ABForge trains all weights, at a learning rate of 2e-5

data:
  train:
    - {path: ../../data/abforge_task1_sft/train.parquet, weight: 1}
    - {path: ../../data/abforge_task2_sft/train.parquet, weight: 1}
  val:
    - ../../data/abforge_task1_sft/val.parquet
    - ../../data/abforge_task2_sft/val.parquet
  max_row_tokens: 6144
  chat_template_args: {enable_thinking: false}

algorithm: {preset: sft}

train:
  epochs: 1
  prompts_per_step: 128
  learning_rate: 2e-4
  schedule: cosine
  warmup_share: 0.03
  weight_decay: 0.1
  val_every: 50
