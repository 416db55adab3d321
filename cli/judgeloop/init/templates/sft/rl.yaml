# Reinforcement learning that starts from recipe.yaml's result, on the same rows without their answers.
model:
  name: ./runs/recipe

data:
  train: train.jsonl
  val: val.jsonl

rollout: {engine: embedded, max_new_tokens: 32}

judge:
  tasks:
    format: {grader: regex, pattern: '^Tip: [^.]+\. Why: [^.]+\.$'}

train: {steps: 4, prompts_per_step: 2, group_size: 8, learning_rate: 1e-4, max_staleness: 1}
