# For a worker under systemd. Merge it into your own config, and keep the job's name.
global:
  scrape_interval: 15s
rule_files:
  - rules.yml
alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]
scrape_configs:
  - job_name: witness-consumer
    static_configs:
      - targets: ["127.0.0.1:9464"]
