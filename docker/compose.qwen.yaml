# A judge with a model of its own on vLLM, on a third GPU:
#   docker compose -f compose.yaml -f docker/compose.gpu.yaml -f docker/compose.qwen.yaml up
services:
  judge:
    image: ${JUDGELOOP_REGISTRY:-localhost}/judgeloop-judge-vllm:${JUDGELOOP_TAG:-latest}
    build:
      target: judge
      args:
        BASE: ${JUDGELOOP_VLLM_BASE:-vllm/vllm-openai:v0.36.0}
    command: >-
      serve judge "${JUDGELOOP_RECIPE:-/demo/recipe.yaml}"
      judge.backend.kind=vllm "judge.backend.model=${JUDGELOOP_QWEN:-Qwen/Qwen3-8B}" ${JUDGELOOP_OVERRIDES:-}
      judge.host=0.0.0.0 judge.http_port=6010 judge.grpc_port=7010
    environment:
      CUDA_VISIBLE_DEVICES: ${JUDGELOOP_JUDGE_GPUS:-2}
    shm_size: 16g
    ulimits: {memlock: -1}
    deploy:
      resources: {reservations: {devices: [{driver: nvidia, count: all, capabilities: [gpu]}]}}

  trainer:
    command: >-  # its recipe is the run's record, so it gets the same changes
      serve trainer "${JUDGELOOP_RECIPE:-/demo/recipe.yaml}" "run_dir=/runs/${JUDGELOOP_RUN:-demo}"
      judge.backend.kind=vllm "judge.backend.model=${JUDGELOOP_QWEN:-Qwen/Qwen3-8B}" ${JUDGELOOP_OVERRIDES:-} rollout.engine=vllm
      trainer.host=0.0.0.0 trainer.http_port=6030 trainer.grpc_port=7030 judge.url=judge:7010 rollout.url=rollout:7020
