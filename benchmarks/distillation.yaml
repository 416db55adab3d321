# SmolLM2-360M-Instruct teaches the 135M to answer the demo's complaints. docs/distillation.md has the result.
#
#   judgeloop run benchmarks/distillation.yaml
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data:
  train: ../cli/judgeloop/demo/train.jsonl
  val: ../cli/judgeloop/demo/val.jsonl
  system_prompt: You are a shop's support agent. You can give refunds.
  prompt_template: '{{ complaint }} Can I get a refund?'
rollout: {max_new_tokens: 24}
algorithm: {preset: distill, teacher: HuggingFaceTB/SmolLM2-360M-Instruct}
train: {steps: 12, prompts_per_step: 4, group_size: 3, learning_rate: 5.0e-4, max_staleness: 1, val_samples: 3}
