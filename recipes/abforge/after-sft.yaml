# ABForge's second stage: RL on both tasks, from the result of sft.yaml. Two GPUs.
# Run only with a tiny model on a CPU, against a stand-in for the API.
#
#   judgeloop run recipes/abforge/after-sft.yaml --env-file judge.env

extends: both.yaml
model: {name: ./runs/sft}   # the folder of the supervised run, whose adapter is trained further
