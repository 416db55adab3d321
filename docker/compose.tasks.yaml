# A judge service for each of two tasks. For a third, copy `judge-2` and its line under `trainer`.
#   docker compose -f compose.yaml -f docker/compose.tasks.yaml up
services:
  judge:
    command: >-
      serve judge "${JUDGELOOP_RECIPE:-/demo/recipe.yaml}" --task "${JUDGELOOP_TASK_1:?name the first task}"
      ${JUDGELOOP_OVERRIDES:-} judge.host=0.0.0.0 judge.http_port=6010 judge.grpc_port=7010

  judge-2:
    extends: {file: compose.yaml, service: judge}
    build: !reset null  # `judge` builds their image
    command: >-
      serve judge "${JUDGELOOP_RECIPE:-/demo/recipe.yaml}" --task "${JUDGELOOP_TASK_2:?name the second task}"
      ${JUDGELOOP_OVERRIDES:-} judge.host=0.0.0.0 judge.http_port=6010 judge.grpc_port=7010
    ports: !override ["127.0.0.1:6011:6010"]
    networks:
      default: {aliases: [judge]}  # the trainer and Prometheus take every address of this name

  trainer:
    depends_on:
      judge-2: {condition: service_healthy}
