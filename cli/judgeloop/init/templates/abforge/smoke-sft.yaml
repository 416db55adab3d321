# sft.yaml cut down for a CPU and the made-up papers in sample.jsonl. It is too short to learn the tasks.
extends: sft.yaml
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
train: {epochs: 2, prompts_per_step: 2, learning_rate: 1e-3}
