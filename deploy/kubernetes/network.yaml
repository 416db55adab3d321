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
