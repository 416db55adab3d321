# Only the run's own trainer may call its pods. Calls outwards, to a hub or a judge's API, are not limited.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: judgeloop-run
  labels: {app.kubernetes.io/component: network}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: judgeloop-run}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: judgeloop-run, app.kubernetes.io/component: trainer}
      ports: [{port: grpc}]
---
# torchrun, gloo and NCCL take any ports between the learner's nodes. Left out of a run that has one.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: judgeloop-run-learner
  labels: {app.kubernetes.io/component: learner}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: judgeloop-run}
    matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [trainer, learner]}]
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: judgeloop-run}
            matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [trainer, learner]}]
