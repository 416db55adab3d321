# The demo's second stage: recipe.yaml from the result of warm-start.yaml, which `demo` names as the model.
extends: recipe.yaml
judge:
  tasks:
    support:
      parts:
        # The judge is not shown the complaint. Without this rule the policy drifts to one answer for all.
        forgets_the_problem: {grader: python, file: problem.py, weight: -0.5}
algorithm: {kl_coef: 0.08}   # towards the warm start, so that the answers keep their many wordings
train: {steps: 12, learning_rate: 1.5e-4}
