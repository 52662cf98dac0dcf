# Replicas report the same streams, and pods change their names. So the rules speak of a stream, by job,
# namespace and server, and not of the instance that happens to hold it.
groups:
  - name: witness-consumer
    interval: 10s
    rules:
      - record: stream:consumer_stream_info:max
        expr: max by (job, namespace, server, stream) (consumer_stream_info)

      - record: stream:consumer_state:max
        expr: |
          max by (job, namespace, server, stream, state) (
            (consumer_state == 1) * on (job, instance, stream) group_left (server) consumer_stream_info
          )

      - record: stream:consumer_last_reported_timestamp_seconds:max
        expr: max by (job, namespace, stream) (timestamp(consumer_stream_info))

      # A stream is retired if a ready worker no longer reports it. That is either the worker that had it, or one that
      # has started since, while no worker is down or starting.
      - record: stream:consumer_retired:max
        expr: |
          max by (job, namespace, stream) (
            last_over_time(consumer_stream_info[1h]) and on (job, instance) consumer_ready == 1
            or (
              last_over_time(stream:consumer_last_reported_timestamp_seconds:max[1h])
              < on (job, namespace) group_left
              max by (job, namespace) (process_start_time_seconds and on (job, instance) consumer_ready == 1)
              unless on (job, namespace) (up == 0 or consumer_ready == 0)
            )
          )
          unless on (job, namespace, stream) consumer_stream_info

      # A halt stands until a worker reports something else, the stream is retired, or an hour passes with no report.
      - record: stream:consumer_halted:max
        expr: |
          max by (job, namespace, server, stream, reason) (
            consumer_halted * on (job, instance, stream) group_left (server) consumer_stream_info
          )
          or (
            stream:consumer_halted:max
            and on (job, namespace, server, stream) last_over_time(stream:consumer_stream_info:max[1h])
            unless on (job, namespace, stream) stream:consumer_state:max{state!="starting"}
            unless on (job, namespace, stream) stream:consumer_retired:max
          )

      - record: stream:consumer_pending_positions:max
        expr: |
          max by (job, namespace, server, stream) (
            consumer_pending_positions * on (job, instance, stream) group_left (server) consumer_stream_info
          )

      - alert: ConsumerHalted
        expr: stream:consumer_halted:max
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.stream }} is halted: {{ $labels.reason }}"
          runbook: "`consumer runbook {{ $labels.reason }}`, or /runbook#{{ $labels.reason }} on a worker"

      - alert: ConsumerBlocked
        expr: |
          max by (job, namespace, server, stream, reason) (
            consumer_blocked * on (job, instance, stream) group_left (server) consumer_stream_info
          )
        for: 3m
        keep_firing_for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.stream }} is blocked: {{ $labels.reason }}"
          runbook: "`consumer runbook {{ $labels.reason }}`, or /runbook#{{ $labels.reason }} on a worker"

      # A worker that is down is let off while another reports all of its streams.
      - alert: ConsumerWorkerDown
        expr: |
          up{job="witness-consumer"} == 0 unless on (job, namespace) up == 1
          or (
            up{job="witness-consumer"} == 0
            and on (job, instance) (
              last_over_time(consumer_stream_info[1d]) unless on (job, namespace, server, stream) consumer_stream_info
            )
          )
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "The worker at {{ $labels.instance }} is down, and no other has its streams"
          runbook: "`consumer runbook worker-down`, or /runbook#worker-down on a worker"

      - alert: ConsumerWorkerAbsent
        expr: |
          max by (job, namespace) (last_over_time(up{job="witness-consumer"}[1h])) unless on (job, namespace) up
          or on (job) absent(up{job="witness-consumer"})
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "Prometheus has no worker to scrape"
          runbook: "`consumer runbook worker-down`, or /runbook#worker-down on a worker"

      # Such a worker has no streams to report, so no other rule would notice.
      - alert: ConsumerWorkerNotStarted
        expr: consumer_ready == 0 unless on (job, instance) consumer_stream_info
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The worker at {{ $labels.instance }} has never reached its destination"
          runbook: "`consumer runbook worker-down`, or /runbook#worker-down on a worker"

      # A stream whose reads keep failing still passes its diagnoses, so retrying counts too.
      # A first load has no witness to verify yet.
      - alert: ConsumerNotVerified
        expr: |
          stream:consumer_stream_info:max
          unless on (job, namespace, server, stream) stream:consumer_state:max{state=~"halted|blocked|loading"}
          unless on (job, namespace, server, stream) (
            (time() - consumer_last_verified_timestamp_seconds < 120)
            * on (job, instance, stream) group_left (server) consumer_stream_info
            unless on (job, namespace, server, stream) stream:consumer_state:max{state="retrying"}
          )
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.stream }} has been unverified or retrying for 10 minutes"
          runbook: "`consumer runbook not-verified`, or /runbook#not-verified on a worker"

      # The feed waits while a first load runs, so only a stream that follows can fall behind. An unknown lag counts.
      - alert: ConsumerBacklogGrowing
        expr: |
          stream:consumer_pending_positions:max > 1000
          and deriv(stream:consumer_pending_positions:max[10m]) > 0
          and on (job, namespace, server, stream) stream:consumer_state:max{state="following"}
          unless on (job, namespace, stream) consumer_lag_seconds <= 60
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.stream }} is falling behind: {{ $value | humanize }} positions are pending"
          runbook: "`consumer runbook backlog-growing`, or /runbook#backlog-growing on a worker"

      # A halt holds a stream's deliveries on purpose, and has paged already. A sink can fail with nothing waiting.
      - alert: ConsumerOutboxStuck
        expr: |
          max by (job, namespace, stream, webhook) (
            consumer_outbox_oldest_age_seconds > 600
            or min_over_time(consumer_outbox_failing[10m]) == 1 and consumer_outbox_failing offset 10m
          )
          unless on (job, namespace, stream) stream:consumer_halted:max
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.stream }} has not been delivering to {{ $labels.webhook }} for 15 minutes"
          runbook: "`consumer runbook outbox-stuck`, or /runbook#outbox-stuck on a worker"

      - alert: ConsumerLostWrites
        expr: sum by (job, namespace, stream) (max by (job, namespace, stream, cause) (consumer_kept_rows)) > 0
        for: 5m
        keep_firing_for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.stream }} has {{ $value }} kept rows that are neither put back nor pruned"
          runbook: "`consumer runbook lost-writes`, or /runbook#lost-writes on a worker"

      - alert: ConsumerErasureOverdue
        expr: max by (job, namespace) (consumer_erasure_overdue) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Deleted text has stayed in the mirror's files for too long
          runbook: "`consumer runbook erasure-overdue`, or /runbook#erasure-overdue on a worker"

      - alert: ConsumerGroupEmpty
        expr: max by (job, namespace, group) (consumer_group_members) == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Group {{ $labels.group }} follows nothing"
          runbook: "`consumer runbook group-not-growing`, or /runbook#group-not-growing on a worker"

      - alert: ConsumerDiscoveryStopped
        expr: max by (job, namespace, group) (consumer_group_discovery_stopped) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Group {{ $labels.group }} no longer finds its new members"
          runbook: "`consumer runbook group-not-growing`, or /runbook#group-not-growing on a worker"
