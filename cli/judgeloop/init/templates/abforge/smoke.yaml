# after-sft.yaml cut down for a CPU, from the result of smoke-sft.yaml.
extends: after-sft.yaml
model: {name: ./runs/smoke-sft}
rollout: {engine: embedded, max_new_tokens: 96}
train: {epochs: 1, prompts_per_step: 2, group_size: 4, max_staleness: 1, activation_checkpointing: false}
