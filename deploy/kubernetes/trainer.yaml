# With `train.nodes` above 1 the launcher adds a Deployment of copies of this pod, which run `serve learner`.
apiVersion: batch/v1
kind: Job
metadata:
  name: judgeloop-run-trainer
  labels: {app.kubernetes.io/component: trainer}
spec:
  # The Job owns the other services, so this is how long they keep their GPUs after the run.
  ttlSecondsAfterFinished: 900
  backoffLimit: 10
  podReplacementPolicy: Failed  # the next pod resumes only when this one has saved its checkpoint
  podFailurePolicy:
    rules:
      - action: Ignore  # a drained or preempted node uses up no try
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: FailJob  # starting again cannot help
        onExitCodes: {containerName: judgeloop, operator: In, values: [2]}
  template:
    metadata:
      labels: {app.kubernetes.io/component: trainer}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 600  # for the last checkpoint
      containers:
        - name: judgeloop
          image: judgeloop-trainer
          args: [serve, trainer, /project/recipe.yaml]
          envFrom: [{secretRef: {name: judgeloop-run-trainer}}]
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - {name: http, containerPort: 6030}
            - {name: grpc, containerPort: 7030}
          resources:
            requests: {cpu: "2", memory: 4Gi}
          volumeMounts: [{name: runs, mountPath: /runs}]
      volumes: [{name: runs, persistentVolumeClaim: {claimName: judgeloop-run}}]
---
apiVersion: v1
kind: Service
metadata:
  name: judgeloop-run-trainer
  labels: {app.kubernetes.io/component: trainer}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: trainer}
  ports:
    - {name: http, port: 6030}
    - {name: grpc, port: 7030}
