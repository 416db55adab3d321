# TaskTrove: all weights of a 30B mixture of experts, on terminal tasks. 32 GPUs of 80 GB, of which 16 learn.
# Run only with a tiny Qwen3-MoE on one machine's CPU: two ranks, two replicas, and toy tasks in bubblewrap.
#
#   judgeloop launch slurm recipes/tasktrove.yaml    # with Harbor tasks in data/tasktrove

model: {name: Qwen/Qwen3-Coder-30B-A3B-Instruct, tuning: full}

data:
  train: {path: ../data/tasktrove, task: terminal}
  max_prompt_tokens: 4096

environments:
  terminal:
    kind: harbor
    sandbox: docker   # DOCKER_HOST can name a machine with room for this many
    # Most published tasks install their test runner in test.sh. The policy's commands then have the network too,
    # unless the task forbids it, so keep the engine away from hosts that they must not reach.
    allow_network: true
    max_processes: 1024
    command_seconds: 180   # enough to install a package
    max_parallel: 512
    max_turns: 32
    max_tokens: 32768
    partial_credit_weight: 0.5

rollout:
  engine: vllm
  max_new_tokens: 4096
  replicas: 8
  max_batch: 64
  vllm: {tensor_parallel: 2}

# The campaign's fullest arm. recipes/dapo has the others.
algorithm:
  preset: grpo
  reduction: token_mean
  clip_low: 0.2
  clip_high: 0.4
  updates_per_step: 2
  dynamic_sampling: true
  overlong_shaping: {max_tokens: 12288, ramp_tokens: 3072}

train:
  steps: 20
  prompts_per_step: 64
  group_size: 8
  learning_rate: 1e-6
  nodes: 2
  ranks_per_node: 8
  keep_checkpoints: 1   # each has 340 GiB
