# MolForge: a supervised adapter on a 4-bit Qwen3.5-2B goes on learning on an OpenEnv tool server. One GPU.
# Run only with a tiny Qwen3.5 on a CPU, against a toy server.
#
#   judgeloop run recipes/molforge.yaml    # with the `quantize` extra, the server, your adapter and rows

model:
  name: Qwen/Qwen3.5-2B
  quantization: nf4
  adapter: ../data/molforge/sft-adapter   # or null, to start from the base model

data:
  train: ../data/molforge/prompts.jsonl
  chat_template_args: {enable_thinking: false}

environments:
  molforge:
    kind: openenv
    url: http://127.0.0.1:8000
    # MolForge adds two rewards from the last observation. Name them here: {metadata.NAME: WEIGHT}
    reward_fields: {}

# Unlike vLLM, the embedded engine samples from the very 4-bit weights that are trained on.
rollout: {engine: embedded, max_new_tokens: 384}

train:
  steps: 80
  prompts_per_step: 4
  group_size: 8
  learning_rate: 2e-5
  optimizer: adamw8bit
  activation_checkpointing: true
