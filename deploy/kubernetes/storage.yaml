# These outlive the Job.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: judgeloop-run
  labels: {app.kubernetes.io/component: storage}
spec:
  accessModes: [ReadWriteOnce]  # the launcher makes it ReadWriteMany if other pods than the trainer's need it
  resources:
    requests: {storage: 50Gi}
---
# Scale this to 1 to read the run folder after the run.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: judgeloop-run-files
  labels: {app.kubernetes.io/component: storage}
spec:
  replicas: 0
  selector:
    matchLabels: {app.kubernetes.io/component: storage}
  template:
    metadata:
      labels: {app.kubernetes.io/component: storage}
    spec:
      terminationGracePeriodSeconds: 0
      containers:
        - name: judgeloop
          image: judgeloop-trainer
          command: [sleep, infinity]
          workingDir: /runs
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          volumeMounts: [{name: runs, mountPath: /runs, readOnly: true}]
      volumes: [{name: runs, persistentVolumeClaim: {claimName: judgeloop-run}}]
