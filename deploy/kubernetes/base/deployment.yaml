apiVersion: apps/v1
kind: Deployment
metadata:
  name: witness-consumer
  labels:
    app.kubernetes.io/name: witness-consumer
spec:
  replicas: 1
  strategy:
    type: Recreate # only one node can mount the volume
  selector:
    matchLabels:
      app.kubernetes.io/name: witness-consumer
  template:
    metadata:
      labels:
        app.kubernetes.io/name: witness-consumer
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # or each start would open the mirror to the group
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: consumer
          image: witness-consumer
          args: [run]
          env:
            - name: CONSUMER_CONFIG
              value: /etc/witness-consumer/config.toml
            - name: CONSUMER_OPS__LISTEN # the kubelet cannot reach the default, which is loopback
              value: 0.0.0.0:9464
          ports:
            - name: ops
              containerPort: 9464
          startupProbe:
            httpGet: {path: /livez, port: ops}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /livez, port: ops}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: ops}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
            limits:
              memory: 256Mi # the daemon and one `kubectl exec ... reconcile`, at up to 100 MB each
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: config, mountPath: /etc/witness-consumer, readOnly: true}
            # With no subPath, so that a changed Secret reaches the running pod.
            - {name: secrets, mountPath: /run/secrets/witness-consumer, readOnly: true}
            - {name: data, mountPath: /var/lib/witness-consumer}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap:
            name: witness-consumer
        - name: secrets
          secret:
            secretName: witness-consumer
            defaultMode: 288 # 0440
        - name: data
          persistentVolumeClaim:
            claimName: witness-consumer
        - name: tmp
          emptyDir: {}
