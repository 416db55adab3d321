# Left out unless the recipe sets `kubernetes.service_monitor`, which needs the Prometheus Operator.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: judgeloop-run
  labels: {app.kubernetes.io/component: monitoring}
spec:
  selector:
    matchLabels: {app.kubernetes.io/instance: judgeloop-run}
  endpoints:
    - port: http
      interval: 15s
      relabelings:  # the labels that the dashboard and the alerts use
        - {sourceLabels: [__meta_kubernetes_service_label_app_kubernetes_io_instance], targetLabel: run}
        - {sourceLabels: [__meta_kubernetes_service_label_app_kubernetes_io_component], targetLabel: service}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: judgeloop-run-monitoring
  labels: {app.kubernetes.io/component: monitoring}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: judgeloop-run}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: http}]
