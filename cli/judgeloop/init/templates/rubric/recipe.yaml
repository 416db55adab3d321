# A small model learns to answer questions so that they meet each row's rubric. It needs no GPU or key.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: train.jsonl
  val: val.jsonl
  system_prompt: Give practical advice in two sentences.

rollout: {engine: embedded, max_new_tokens: 40, temperature: 0.8}

judge:
  backend: {kind: embedded, model: google/flan-t5-base}   # api.yaml asks a real judge
  tasks:
    advice:
      grader: weighted
      parts:
        rubric: {grader: rubric, show_prompt: false}      # the criteria are in each row's `rubric`
        repetition: {grader: repetition, ngram: 2, weight: -1}

train: {steps: 8, prompts_per_step: 2, group_size: 8, learning_rate: 5e-4, max_staleness: 1}
