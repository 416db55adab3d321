# A small model learns to do sums. They are graded by rule, so it needs no GPU, judge model or key.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: train.jsonl
  val: val.jsonl
  fields: {prompt: question, reference: answer}

rollout: {engine: embedded, max_new_tokens: 24, temperature: 0.8}

judge:
  tasks:
    math: {grader: math}

train: {steps: 10, prompts_per_step: 4, group_size: 8, learning_rate: 3e-4, max_staleness: 1, val_samples: 4}
