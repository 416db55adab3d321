# ABForge's own training: all weights of Qwen3-8B on both tasks. Four GPUs of 80 GB: two learn, and two generate.
# Run only with a tiny Qwen3 on two CPU ranks, against a stand-in for the API.
# It needs the `quantize` extra. With eight GPUs, take 4 ranks, 4 replicas and ABForge's own `optimizer: adamw`.

extends: both.yaml
model: {tuning: full}
rollout: {replicas: 2}
train:
  ranks_per_node: 2
  optimizer: adamw8bit   # AdamW's own moments do not fit on two GPUs
  learning_rate: 1.5e-5
