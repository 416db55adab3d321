# A small model learns to ask a customer for the order number, and to read it back. It needs no GPU or key.
# Run on 2 CPU cores; docs/agents.md has the figures.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: order-desk/train.jsonl
  val: order-desk/val.jsonl
  system_prompt: You are a shop's agent. Ask "What is your order number?", then repeat the number.

environments:
  desk: {kind: python, file: order-desk/customer.py, max_turns: 3}

rollout: {engine: embedded, max_new_tokens: 16, temperature: 0.8}

train:
  steps: 16
  prompts_per_step: 2
  group_size: 8
  learning_rate: 7.0e-4
  max_staleness: 1
  val_samples: 2
