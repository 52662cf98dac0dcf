# Two workers on PostgreSQL: each stream has one writer and one standby. The Secret also holds database.url.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - disruption-budget.yaml
configMapGenerator:
  - name: witness-consumer
    behavior: replace
    files:
      - config.toml
patches:
  - patch: |-
      $patch: delete
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: witness-consumer
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: witness-consumer
      spec:
        replicas: 2
        strategy:
          type: RollingUpdate
          rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
        template:
          spec:
            topologySpreadConstraints:
              - topologyKey: kubernetes.io/hostname
                maxSkew: 1
                whenUnsatisfiable: ScheduleAnyway
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: witness-consumer
            containers:
              - name: consumer
                resources:
                  requests: {memory: 160Mi}
                  limits: {memory: 320Mi} # 150 MB for 500 streams, and 100 MB for one reconcile
            volumes:
              - name: data # only a working folder here
                persistentVolumeClaim: null
                emptyDir: {}
