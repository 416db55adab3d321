# The demo's second stage: recipe.yaml from the result of warm-start.yaml, which `judgeloop demo` names as the model.
extends: recipe.yaml
judge:
  tasks:
    support:
      parts:
        # The judge is not shown the complaint. Without this rule the policy drifts to one answer for all.
        forgets_the_problem: {grader: python, file: problem.py, weight: -0.5}
train: {steps: 12, learning_rate: 3.0e-4}
