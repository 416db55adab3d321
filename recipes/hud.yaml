# hud: Qwen2.5-VL-3B acts on the screenshots that an MCP server's tools return. Two GPUs.
# Run only with a tiny Qwen2.5-VL on a CPU, against a toy server.
#
#   judgeloop run recipes/hud.yaml    # with the `agents` extra, and hud's tasks in data/hud/tasks.json

model:
  name: Qwen/Qwen2.5-VL-3B-Instruct
  lora: {rank: 16, alpha: 32}

data:
  train: ../data/hud/tasks.json

environments:
  hud:
    kind: mcp
    max_turns: 5
    max_tokens: 20480  # a screen of 1920 x 1080 is 2,691 tokens
    show_setup: true   # the first screenshot
    # Tasks may name only what is listed here. `check` says what they ask for.
    allow_commands: []
    allow_urls: []
    allow_variables: []

rollout: {engine: vllm, max_new_tokens: 512, temperature: 0.7}

# hud's per_trace mode. Its top_eps is the lower clip, and its bottom_eps the upper.
algorithm: {preset: grpo, ratio: sequence, clip_low: 0.2, clip_high: 0.1}

train:
  steps: 100
  prompts_per_step: 4
  group_size: 8
  learning_rate: 3e-5
  max_grad_norm: 1
