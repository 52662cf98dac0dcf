# Put your own pager and ticket queue in the receivers.
route:
  receiver: tickets
  # Not by stream or reason: one restore halts every stream of a server, and is one incident.
  group_by: [alertname, namespace, server]
  # Long enough to take in the next scrape too, since not every stream notices at once.
  group_wait: 25s
  group_interval: 5m
  repeat_interval: 4h
  routes:
    - receiver: pager
      matchers: ['severity="critical"']
receivers:
  - name: pager
    webhook_configs:
      - url: https://pager.example/alerts
  - name: tickets
    webhook_configs:
      - url: https://tickets.example/alerts
