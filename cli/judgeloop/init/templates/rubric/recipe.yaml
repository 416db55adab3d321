# A small model learns to give advice that meets a rubric. It needs no GPU or key.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: train.jsonl
  val: val.jsonl
  system_prompt: You are a kind helper. Say that you are sorry, and give one short tip.

rollout: {engine: embedded, max_new_tokens: 32, temperature: 0.8}

judge:
  backend: {kind: embedded, model: google/flan-t5-base}   # api.yaml asks a real judge
  tasks:
    advice:
      grader: weighted
      parts:
        rubric:
          grader: rubric                                  # each row has its criteria in `rubric`
          extra_criteria: [{text: 'Does the reply say sorry?', weight: 3}]
          show_prompt: false
        too_long: {grader: length, max_tokens: 24, ramp_tokens: 8, weight: -0.3}
        repetition: {grader: repetition, ngram: 2, weight: -1}

train: {steps: 8, prompts_per_step: 2, group_size: 8, learning_rate: 5e-4, max_staleness: 1, val_samples: 4}
