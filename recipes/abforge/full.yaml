# ABForge's own training: all weights of Qwen3-8B on both tasks. Four GPUs: three learn, and one generates.
# Run only with a tiny Qwen3 on two CPU ranks, against a stand-in for the API.

extends: both.yaml
model: {tuning: full}
train:
  ranks_per_node: 3
  learning_rate: 1.5e-5
  micro_batch_tokens: 16384
