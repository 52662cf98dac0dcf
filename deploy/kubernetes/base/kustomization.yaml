# One worker on SQLite. It expects a Secret named witness-consumer that holds api.key.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - volume.yaml
configMapGenerator:
  - name: witness-consumer
    files:
      - config.toml
images:
  - name: witness-consumer
    newName: registry.example/witness-consumer
    newTag: VERSION # the tag that you pushed
