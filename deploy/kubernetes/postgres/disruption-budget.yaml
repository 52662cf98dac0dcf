apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: witness-consumer
spec:
  minAvailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: witness-consumer
