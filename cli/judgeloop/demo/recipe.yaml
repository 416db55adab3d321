# A small model learns to answer customer complaints. It runs on a CPU, and needs no keys.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}

data:
  train: train.jsonl
  val: val.jsonl
  system_prompt: You are a shop's support agent. You can give refunds.
  prompt_template: '{{ complaint }} Can I get a refund?'
  max_prompt_tokens: 128

rollout: {engine: embedded, max_new_tokens: 32, temperature: 0.8}

judge:
  backend: {kind: embedded, model: google/flan-t5-base}
  tasks:
    support:
      grader: weighted
      min_score: 0
      parts:
        rubric:
          grader: rubric
          weight: 0.8
          show_prompt: false
          criteria:
            - {name: apology, text: 'Does the reply say sorry?', weight: 1}
            - {name: refund, text: 'Does the reply promise the customer a refund?', weight: 2}
        apologises: {grader: regex, pattern: '(?i)sorry|apolog', weight: 0.2}
        # The judge pays for "sorry" and "refund" however often they are said. Without this rule the
        # policy learns to say them until its tokens run out.
        repetition:
          grader: weighted
          weight: -1
          parts:
            apologises_again: {grader: regex, pattern: '(?i)sorry|apolog', min_matches: 2, weight: 0.3}
            repeats_words: {grader: repetition, ngram: 2}
            never_stops: {grader: length, max_tokens: 31, weight: 0.2}

train:
  steps: 24
  prompts_per_step: 2
  group_size: 8
  learning_rate: 1.0e-3
  schedule: cosine
  final_rate_share: 0.3
  max_staleness: 1
  val_samples: 2
