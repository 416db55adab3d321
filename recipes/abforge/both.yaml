# ABForge's two tasks mixed one to one, judged through an API. Two GPUs.
# Run only with a tiny model on a CPU, against a stand-in for the API.

extends: task1.yaml
data:
  train:
    - {path: ../../data/abforge_task1/train.parquet, weight: 1}
    - {path: ../../data/abforge_task2/train.parquet, weight: 1}
  val:
    - ../../data/abforge_task1/val.parquet
    - ../../data/abforge_task2/val.parquet
