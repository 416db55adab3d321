# Three small Harbor tasks in a shell, rewarded by their own tests. docs/harbor.md explains it.
# Not run. It passes `check` with SmolLM2, and its tasks are tested with scripted policies.

model: {name: Qwen/Qwen3-0.6B}
data:
  train: terminal
  chat_template_args: {enable_thinking: false}
environments:
  terminal:
    kind: harbor
    sandbox: bubblewrap  # these tasks need no image, so either sandbox will do
    max_turns: 6
    max_tokens: 2048
    max_output_chars: 1000
    command_seconds: 10
    partial_credit_weight: 0.5
rollout: {max_new_tokens: 128}
train: {steps: 10, prompts_per_step: 3, group_size: 4}
