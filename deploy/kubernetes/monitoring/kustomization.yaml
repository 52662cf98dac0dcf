# For the Prometheus Operator. Apply it beside base or postgres.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - service-monitor.yaml
  - prometheus-rule.yaml
