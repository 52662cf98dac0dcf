apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: witness-consumer
spec:
  jobLabel: app.kubernetes.io/name # the rules expect job="witness-consumer"
  selector:
    matchLabels:
      app.kubernetes.io/name: witness-consumer
  endpoints:
    - port: ops
      path: /metrics
      interval: 15s
