# Grade-school word problems, graded by rule: no judge model and no key. One GPU.
# Run only as gsm8k-smoke.yaml.

model:
  name: Qwen/Qwen3-0.6B

data:
  train: hf://datasets/openai/gsm8k/main/train-*.parquet
  val: hf://datasets/openai/gsm8k/main/test-*.parquet
  fields: {reference: answer}   # the grader reads the number after ####
  prompt_template: |
    {{ question }}

    Work it out step by step, and end with the answer in \boxed{}.
  max_prompt_tokens: 512
  chat_template_args: {enable_thinking: false}

rollout: {engine: vllm, max_new_tokens: 512}

judge:
  tasks:
    math: {grader: math}

train: {epochs: 1, prompts_per_step: 32, group_size: 8, learning_rate: 4e-5, val_every: 50, val_temperature: 0}
