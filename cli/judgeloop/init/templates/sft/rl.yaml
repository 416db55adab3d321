# Reinforcement learning that starts from recipe.yaml's result, and makes its answers shorter.
model:
  name: ./runs/recipe

data:
  train: train.jsonl
  val: val.jsonl

rollout: {engine: embedded, max_new_tokens: 32}

judge:
  tasks:
    brief_tip:
      grader: weighted
      parts:
        format: {grader: regex, pattern: '^Tip: [^.]+\. Why: [^.]+\.$'}
        length: {grader: length, max_tokens: 12, ramp_tokens: 20, weight: -1}

train: {steps: 6, prompts_per_step: 2, group_size: 8, learning_rate: 3e-4, max_staleness: 1, val_samples: 4}
