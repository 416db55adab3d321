# Evaluation as in ABForge's paper: task 1 by its published score, and task 2 by its rubric without penalties.
# Run only with a tiny model's answers, against a stand-in for the API. It is not for training.
#
#   judgeloop infer recipes/abforge/benchmark.yaml --model recipes/abforge/runs/after-sft --out tuned.jsonl
#   judgeloop eval recipes/abforge/benchmark.yaml tuned.jsonl --env-file judge.env

extends: both.yaml

judge:
  tasks:
    abforge_task1: {grader: abforge_task1_benchmark}
    abforge_task2: {grader: abforge_task2, tag_penalty: 0, heading_penalty: 0, length_penalty: 0}
    abforge_task1@win_rate:
      grader: pairwise
      goal: The response names the ablations that this paper most needs, each specific to its method.
    abforge_task2@win_rate:
      grader: pairwise
      goal: The response plans an experiment that meets the goal, and that a colleague could run as written.
