apiVersion: apps/v1
kind: Deployment
metadata:
  name: judgeloop-run-rollout
  labels: {app.kubernetes.io/component: rollout}
spec:
  replicas: 1
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}  # there may be no spare GPU
  selector:
    matchLabels: {app.kubernetes.io/component: rollout}
  template:
    metadata:
      labels: {app.kubernetes.io/component: rollout}
    spec:
      containers:
        - name: judgeloop
          image: judgeloop-rollout
          args: [serve, rollout, /project/recipe.yaml]
          envFrom: [{secretRef: {name: judgeloop-run-rollout}}]
          ports:
            - {name: http, containerPort: 6020}
            - {name: grpc, containerPort: 7020}
          resources:
            requests: {cpu: "2", memory: 4Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: judgeloop-run-rollout
  labels: {app.kubernetes.io/component: rollout}
spec:
  clusterIP: None  # the name lists the replicas, and the trainer shares the work out
  selector: {app.kubernetes.io/component: rollout}
  ports:
    - {name: http, port: 6020}
    - {name: grpc, port: 7020}
