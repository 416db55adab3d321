# The demo's first stage. The model learns to say what the customer's problem is, from answers that were put
# together from a few phrases. Half of them apologise, and a third give a refund: the rest is for RL to teach.
extends: recipe.yaml
data: {train: answers.jsonl, val: null}
algorithm: {preset: sft}
train: {steps: 24, prompts_per_step: 4, learning_rate: 1.5e-3}
