# In each test the run `bad` must alert, and every other run must not.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - {series: 'judgeloop_trainer_learner_idle_seconds_total{run="bad", cause="judge"}', values: 0+30x60}
      - {series: 'judgeloop_trainer_learner_idle_seconds_total{run="bad", cause="rollout"}', values: 0+6x60}
      - {series: 'judgeloop_trainer_learner_idle_seconds_total{run="paused", cause="pause"}', values: 0+60x60}
      - {series: 'judgeloop_trainer_learner_idle_seconds_total{run="loading", cause="startup"}', values: 0+60x60}
    alert_rule_test:
      - {alertname: JudgeloopLearnerIdle, eval_time: 20m, exp_alerts: []}
      - alertname: JudgeloopLearnerIdle
        eval_time: 60m
        exp_alerts:
          - exp_labels: {run: bad, cause: judge, severity: warning}
            exp_annotations: {summary: The learner waits for judge 50% of the time.}

  - interval: 1m
    input_series:
      - {series: 'judgeloop_gpu_utilization_ratio{run="bad", service="rollout", gpu="0"}', values: 0x40}
      - {series: 'judgeloop_gpu_utilization_ratio{run="bursts", service="rollout", gpu="0"}', values: 0x19 0.9 0x19}
    alert_rule_test:
      - alertname: JudgeloopGpuUnused
        eval_time: 40m
        exp_alerts:
          - exp_labels: {run: bad, service: rollout, gpu: "0", severity: warning}
            exp_annotations: {summary: "GPU 0 of rollout is unused. If the run has ended, stop its services."}

  - interval: 1m
    input_series:
      - {series: 'judgeloop_judge_verdicts_total{run="bad", task="a", status="failed", instance="1"}', values: 0+20x30}
      - {series: 'judgeloop_judge_verdicts_total{run="bad", task="a", status="scored", instance="2"}', values: 0+80x30}
      - {series: 'judgeloop_judge_verdicts_total{run="bad", task="b", status="failed"}', values: 0+1x30}
      - {series: 'judgeloop_judge_verdicts_total{run="bad", task="b", status="rejected"}', values: 0+99x30}
      - {series: 'judgeloop_judge_verdicts_total{run="ended", task="a", status="failed"}', values: 500x30}
      - {series: 'judgeloop_judge_circuit_open{run="bad", endpoint="east/gpt"}', values: 0x20 1x9}
      - {series: 'judgeloop_judge_circuit_open{run="brief", endpoint="east/gpt"}', values: 0x27 1x2}
    alert_rule_test:
      - alertname: JudgeloopJudgeFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {run: bad, task: a, severity: critical}
            exp_annotations: {summary: "20% of the verdicts on a fail. The judge's log says why."}
      - alertname: JudgeloopJudgeEndpointDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {run: bad, endpoint: east/gpt, severity: warning}
            exp_annotations: {summary: The judge gets no answer from east/gpt.}

  - interval: 1m
    input_series:
      - {series: 'judgeloop_trainer_learner_waiting_seconds{run="bad"}', values: 0+60x12}
      - {series: 'judgeloop_trainer_learner_waiting_seconds{run="slow"}', values: 0+60x5 0+60x6}
      - {series: 'judgeloop_trainer_stalled{run="bad"}', values: 0x5 1 stale}
      - {series: 'judgeloop_trainer_stalled{run="slow"}', values: 0x12}
    alert_rule_test:
      - alertname: JudgeloopLongWait
        eval_time: 12m
        exp_alerts:
          - exp_labels: {run: bad, severity: warning}
            exp_annotations:
              summary: "The learner has had no work for 12m 0s. `judgeloop status` shows where the samples are."
      - alertname: JudgeloopStalled
        eval_time: 12m
        exp_alerts:
          - exp_labels: {run: bad, severity: critical}
            exp_annotations: {summary: "The run has stalled. The stacks are in the trainer's log."}
      - {alertname: JudgeloopStalled, eval_time: 25m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'judgeloop_trainer_step{run="bad"}', values: 0+1x5 stale}
      - {series: 'judgeloop_trainer_total_steps{run="bad"}', values: 20x5 stale}
      - {series: 'judgeloop_trainer_step{run="finished"}', values: 0+1x5 stale}
      - {series: 'judgeloop_trainer_total_steps{run="finished"}', values: 6x5 stale}
      - {series: 'judgeloop_trainer_step{run="resumed", instance="1"}', values: 0+1x5 stale}
      - {series: 'judgeloop_trainer_total_steps{run="resumed", instance="1"}', values: 20x5 stale}
      - {series: 'judgeloop_trainer_step{run="resumed", instance="2"}', values: _x8 5+1x9}
      - {series: 'judgeloop_trainer_total_steps{run="resumed", instance="2"}', values: _x8 20x9}
    alert_rule_test:
      - alertname: JudgeloopTrainerGone
        eval_time: 15m
        exp_alerts:
          - exp_labels: {run: bad, severity: critical}
            exp_annotations: {summary: The trainer has gone with 15 steps left. Its log and summary.json say why.}

  - interval: 1m
    input_series:
      - {series: 'judgeloop_trainer_logprob_gap{run="bad"}', values: 0.03x10 0.2x19}
      - {series: 'judgeloop_trainer_logprob_gap{run="spike"}', values: 0.03x27 0.5x2}
      - {series: 'judgeloop_trainer_updates_non_finite_total{run="bad"}', values: 0x20 1x9}
      - {series: 'judgeloop_trainer_updates_non_finite_total{run="resumed"}', values: 3x30}
      - {series: 'judgeloop_trainer_alarm{run="bad", kind="length"}', values: 0x20 1x9}
      - {series: 'judgeloop_trainer_alarm{run="bad", kind="entropy"}', values: 1x20 0x9}
    alert_rule_test:
      - alertname: JudgeloopLogprobDrift
        eval_time: 30m
        exp_alerts:
          - exp_labels: {run: bad, severity: warning}
            exp_annotations: {summary: Sampler and learner differ by 0.20 a token. Lower the staleness or the learning rate.}
      - alertname: JudgeloopUpdatesSkipped
        eval_time: 30m
        exp_alerts:
          - exp_labels: {run: bad, severity: warning}
            exp_annotations: {summary: "An update was skipped, because its gradient was not finite."}
      - alertname: JudgeloopRewardAlarm
        eval_time: 30m
        exp_alerts:
          - exp_labels: {run: bad, kind: length, severity: warning}
            exp_annotations: {summary: "The length alarm is up: the reward may be being gamed. Read the latest samples."}

  - interval: 1m
    input_series:
      - {series: 'judgeloop_trainer_judge_cost_total{run="bad"}', values: 90x5}
      - {series: 'judgeloop_trainer_max_cost{run="bad"}', values: 100x5}
      - {series: 'judgeloop_trainer_judge_cost_total{run="half"}', values: 50x5}
      - {series: 'judgeloop_trainer_max_cost{run="half"}', values: 100x5}
      - {series: 'judgeloop_trainer_judge_cost_total{run="uncapped"}', values: 900x5}
    alert_rule_test:
      - alertname: JudgeloopBudgetNearlySpent
        eval_time: 5m
        exp_alerts:
          - exp_labels: {run: bad, severity: warning}
            exp_annotations: {summary: "The judge has cost 90% of train.max_cost, at which the run ends."}

  - interval: 1m
    input_series:
      - {series: 'judgeloop_judge_cost_total{run="bad", task="a"}', values: 0+0.5x90}
      - {series: 'judgeloop_judge_cost_total{run="cheap", task="a"}', values: 0+0.1x90}
      - {series: 'judgeloop_judge_cost_total{run="capped-and-ended", task="a"}', values: 0+1x80 80x9}
      - {series: 'judgeloop_trainer_max_cost{run="capped-and-ended"}', values: 500x80 stale}
    alert_rule_test:
      - alertname: JudgeloopSpendingWithoutCap
        eval_time: 90m
        exp_alerts:
          - exp_labels: {run: bad, severity: warning}
            exp_annotations: {summary: "The judge has cost 30 in the last hour, and train.max_cost is not set."}

  - interval: 1m
    input_series:
      - {series: 'judgeloop_trainer_disk_free_bytes{run="bad"}', values: 1073741824x60}
      - {series: 'judgeloop_trainer_disk_free_bytes{run="slow"}', values: 107374182400-10485760x60}
    alert_rule_test:
      - alertname: JudgeloopDiskFilling
        eval_time: 60m
        exp_alerts:
          - exp_labels: {run: bad, severity: critical}
            exp_annotations: {summary: "The run folder's disk has 1GiB free, and is nearly full or will be in 4 hours."}

  - interval: 1m
    input_series:
      - {series: 'judgeloop_trainer_disk_free_bytes{run="bad"}', values: 107374182400-1073741824x60}
    alert_rule_test:
      - alertname: JudgeloopDiskFilling
        eval_time: 60m
        exp_alerts:
          - exp_labels: {run: bad, severity: critical}
            exp_annotations: {summary: "The run folder's disk has 40GiB free, and is nearly full or will be in 4 hours."}
