# The learner on one GPU, and vLLM on another:
#   docker compose -f compose.yaml -f docker/compose.gpu.yaml up
services:
  rollout:
    image: ${JUDGELOOP_REGISTRY:-localhost}/judgeloop-rollout-vllm:${JUDGELOOP_TAG:-latest}
    build:
      target: rollout-vllm
      args:
        BASE: ${JUDGELOOP_VLLM_BASE:-vllm/vllm-openai:v0.36.0}
    command: >-
      serve rollout "${JUDGELOOP_RECIPE:-/demo/recipe.yaml}" ${JUDGELOOP_OVERRIDES:-} rollout.engine=vllm
      rollout.host=0.0.0.0 rollout.http_port=6020 rollout.grpc_port=7020
    environment:
      CUDA_VISIBLE_DEVICES: ${JUDGELOOP_ROLLOUT_GPUS:-1}
    shm_size: 16g
    ulimits: {memlock: -1}
    deploy: &gpus
      resources: {reservations: {devices: [{driver: nvidia, count: all, capabilities: [gpu]}]}}

  trainer:
    image: ${JUDGELOOP_REGISTRY:-localhost}/judgeloop-trainer-cuda:${JUDGELOOP_TAG:-latest}
    build:
      args:
        BASE: ${JUDGELOOP_BASE:-python:3.11-bookworm}  # torch's Triton kernels need its C compiler
        TORCH_BACKEND: ${JUDGELOOP_TORCH_BACKEND:-cu130}
    command: >-  # its recipe is the run's record, so it gets the same changes
      serve trainer "${JUDGELOOP_RECIPE:-/demo/recipe.yaml}" "run_dir=/runs/${JUDGELOOP_RUN:-demo}" ${JUDGELOOP_OVERRIDES:-} rollout.engine=vllm
      trainer.host=0.0.0.0 trainer.http_port=6030 trainer.grpc_port=7030 judge.url=judge:7010 rollout.url=rollout:7020
    environment:
      CUDA_VISIBLE_DEVICES: ${JUDGELOOP_TRAINER_GPUS:-0}
    shm_size: 16g
    ulimits: {memlock: -1}
    deploy: *gpus
