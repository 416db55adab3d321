apiVersion: apps/v1
kind: Deployment
metadata:
  name: judgeloop-run-judge
  labels: {app.kubernetes.io/component: judge}
spec:
  replicas: 1
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}  # there may be no spare GPU
  selector:
    matchLabels: {app.kubernetes.io/component: judge}
  template:
    metadata:
      labels: {app.kubernetes.io/component: judge}
    spec:
      containers:
        - name: judgeloop
          image: judgeloop-judge
          args: [serve, judge, /project/recipe.yaml]
          envFrom: [{secretRef: {name: judgeloop-run-judge}}]
          ports:
            - {name: http, containerPort: 6010}
            - {name: grpc, containerPort: 7010}
          resources:
            requests: {cpu: "1", memory: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: judgeloop-run-judge
  labels: {app.kubernetes.io/component: judge}
spec:
  clusterIP: None  # the name lists the replicas, and the trainer shares the work out
  selector: {app.kubernetes.io/component: judge}
  ports:
    - {name: http, port: 6010}
    - {name: grpc, port: 7010}
