apiVersion: v1
kind: Service
metadata:
  name: witness-consumer
  labels:
    app.kubernetes.io/name: witness-consumer
spec:
  selector:
    app.kubernetes.io/name: witness-consumer
  ports:
    - name: ops
      port: 9464
      targetPort: ops
