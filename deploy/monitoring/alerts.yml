# Each target needs a `run` label. alerts.test.yml has the tests: promtool test rules alerts.test.yml
groups:
  - name: judgeloop
    rules:
      - alert: JudgeloopLearnerIdle
        expr: sum by (run, cause) (rate(judgeloop_trainer_learner_idle_seconds_total{cause!~"startup|pause"}[30m])) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The learner waits for {{ $labels.cause }} {{ $value | humanizePercentage }} of the time."

      - alert: JudgeloopGpuUnused
        expr: max by (run, service, instance, gpu) (judgeloop_gpu_utilization_ratio) < 0.05
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.service }} is unused. If the run has ended, stop its services."

      - alert: JudgeloopJudgeFailing
        expr: >-
          sum by (run, task) (rate(judgeloop_judge_verdicts_total{status="failed"}[10m]))
          / sum by (run, task) (rate(judgeloop_judge_verdicts_total[10m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the verdicts on {{ $labels.task }} fail. The judge's log says why."

      - alert: JudgeloopJudgeEndpointDown
        expr: max by (run, endpoint) (judgeloop_judge_circuit_open) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The judge gets no answer from {{ $labels.endpoint }}."

      - alert: JudgeloopLongWait
        expr: max by (run) (judgeloop_trainer_learner_waiting_seconds) > 600
        labels: {severity: warning}
        annotations:
          summary: "The learner has had no work for {{ $value | humanizeDuration }}. `judgeloop status` shows where the samples are."

      # A stalled trainer exits, and its metrics go with it.
      - alert: JudgeloopStalled
        expr: max by (run) (max_over_time(judgeloop_trainer_stalled[15m])) == 1
        labels: {severity: critical}
        annotations:
          summary: The run has stalled. The stacks are in the trainer's log.

      # It may exit between two scrapes. So may a finished one, before its last step was seen.
      - alert: JudgeloopTrainerGone
        expr: >-
          min by (run) (
            last_over_time(judgeloop_trainer_total_steps[30m]) - last_over_time(judgeloop_trainer_step[30m])
          ) > 1
          unless on (run) judgeloop_trainer_step
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The trainer has gone with {{ $value }} steps left. Its log and summary.json say why."

      - alert: JudgeloopLogprobDrift
        expr: max by (run) (judgeloop_trainer_logprob_gap) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Sampler and learner differ by {{ $value | printf \"%.2f\" }} a token. Lower the staleness or the learning rate."

      - alert: JudgeloopUpdatesSkipped
        expr: sum by (run) (increase(judgeloop_trainer_updates_non_finite_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: An update was skipped, because its gradient was not finite.

      - alert: JudgeloopRewardAlarm
        expr: max by (run, kind) (judgeloop_trainer_alarm) == 1
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.kind }} alarm is up: the reward may be being gamed. Read the latest samples."

      - alert: JudgeloopBudgetNearlySpent
        expr: max by (run) (judgeloop_trainer_judge_cost_total / judgeloop_trainer_max_cost) > 0.8
        labels: {severity: warning}
        annotations:
          summary: "The judge has cost {{ $value | humanizePercentage }} of train.max_cost, at which the run ends."

      - alert: JudgeloopSpendingWithoutCap
        expr: >-
          sum by (run) (increase(judgeloop_judge_cost_total[1h])) > 10
          unless on (run) last_over_time(judgeloop_trainer_max_cost[1h])
        labels: {severity: warning}
        annotations:
          summary: "The judge has cost {{ $value | printf \"%.0f\" }} in the last hour, and train.max_cost is not set."

      - alert: JudgeloopDiskFilling
        expr: >-
          min by (run) (judgeloop_trainer_disk_free_bytes) < 2 * 1024 ^ 3
          or min by (run) (judgeloop_trainer_disk_free_bytes)
          and min by (run) (predict_linear(judgeloop_trainer_disk_free_bytes[1h], 4 * 3600)) < 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "The run folder's disk has {{ $value | humanize1024 }}B free, and is nearly full or will be in 4 hours."
