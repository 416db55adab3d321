# A small model learns a style of answer from examples. It needs no GPU, judge or key.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: train.jsonl
  val: val.jsonl

algorithm: {preset: sft}

train: {epochs: 3, prompts_per_step: 4, learning_rate: 1e-3}
