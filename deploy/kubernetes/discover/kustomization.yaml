# A worker with a group, and a sidecar that finds its members. It expects a second Secret, named
# witness-consumer-admin, that holds admin.key. For PostgreSQL, name ../postgres below and copy its [destination].
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
configMapGenerator:
  - name: witness-consumer
    behavior: replace
    files:
      - config.toml
patches:
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: witness-consumer
      spec:
        template:
          metadata:
            annotations:
              kubectl.kubernetes.io/default-container: consumer
          spec:
            containers:
              - name: consumer
              - name: discover
                image: witness-consumer
                command:
                  - sh
                  - -c
                  - |
                    trap exit TERM
                    while true; do
                      consumer discover --key-file /run/secrets/admin/admin.key
                      sleep 60 & wait $!
                    done
                env:
                  - name: CONSUMER_CONFIG
                    value: /etc/witness-consumer/config.toml
                resources:
                  requests: {cpu: 10m, memory: 64Mi}
                  limits: {memory: 160Mi}
                securityContext:
                  allowPrivilegeEscalation: false
                  readOnlyRootFilesystem: true
                  capabilities:
                    drop: [ALL]
                volumeMounts:
                  - {name: config, mountPath: /etc/witness-consumer, readOnly: true}
                  - {name: secrets, mountPath: /run/secrets/witness-consumer, readOnly: true}
                  - {name: admin, mountPath: /run/secrets/admin, readOnly: true} # in this container only
                  - {name: data, mountPath: /var/lib/witness-consumer}
            volumes:
              - name: admin
                secret:
                  secretName: witness-consumer-admin
                  defaultMode: 288 # 0440
images: # as in ../base
  - name: witness-consumer
    newName: registry.example/witness-consumer
    newTag: VERSION # the tag that you pushed
