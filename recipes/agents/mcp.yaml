# Reach a number with the tools of an MCP server, from tasks in hud's form. Needs the `agents` extra.
# Not run. Its environment is tested with a scripted policy.

model: {name: Qwen/Qwen3-0.6B}

data:
  train: mcp_tasks.jsonl
  chat_template_args: {enable_thinking: false}

rollout: {max_new_tokens: 128}

environments:
  reach:
    kind: mcp
    cwd: .
    allow_commands: [[python, mcp_server.py]]
    max_parallel: 8   # each episode starts its own server

launch_files: [mcp_server.py]

train: {steps: 50, prompts_per_step: 4, group_size: 8, learning_rate: 4e-5}
