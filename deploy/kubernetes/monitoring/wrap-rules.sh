#!/bin/sh
# Prints the alert rules as a PrometheusRule. After changing them: ./wrap-rules.sh > prometheus-rule.yaml
set -eu
cat <<'HEAD'
# Made by wrap-rules.sh from deploy/prometheus/rules.yml. Edit that file, not this one.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: witness-consumer
spec:
HEAD
sed '/^ *#/d; /^$/d; s/^/  /' "$(dirname "$0")/../../prometheus/rules.yml"
