# Guess a number on an OpenEnv server. Start it first, where `openenv` is installed: python openenv_server.py 8000
# Not run. Its environment is tested with a scripted policy.

model: {name: Qwen/Qwen3-0.6B}

data:
  train: openenv_rows.jsonl
  chat_template_args: {enable_thinking: false}

rollout: {max_new_tokens: 64}

environments:
  guess:
    kind: openenv
    url: http://127.0.0.1:8000
    reset_fields: [highest]
    reward_fields: {metadata.guesses: -0.05}
    max_turns: 7

train: {steps: 50, prompts_per_step: 4, group_size: 8, learning_rate: 4e-5}
