# promtool test rules rules.test.yml
# A check that expects nothing shows silence. One on ALERTS shows it for every rule, over the whole test.
rule_files: [rules.yml]
evaluation_interval: 30s
tests:
  - name: a halt fires at once, outlasts a restart under another name, and ends when the stream follows
    interval: 1m
    input_series:
      - series: 'consumer_stream_info{job="witness-consumer", instance="a", stream="cache", server="db"}'
        values: 1 1 1 stale
      - series: 'consumer_state{job="witness-consumer", instance="a", stream="cache", state="following"}'
        values: 1 0 0 stale
      - series: 'consumer_state{job="witness-consumer", instance="a", stream="cache", state="halted"}'
        values: 0 1 1 stale
      - series: 'consumer_halted{job="witness-consumer", instance="a", stream="cache", reason="history_incompatible"}'
        values: _ 1 1 stale
      - series: 'consumer_stream_info{job="witness-consumer", instance="b", stream="cache", server="db"}'
        values: _x15 1x5
      - series: 'consumer_state{job="witness-consumer", instance="b", stream="cache", state="halted"}'
        values: _x15 1 1 0x3
      - series: 'consumer_state{job="witness-consumer", instance="b", stream="cache", state="following"}'
        values: _x15 0 0 1x3
      - series: 'consumer_halted{job="witness-consumer", instance="b", stream="cache", reason="history_incompatible"}'
        values: _x15 1 1 stale
    alert_rule_test:
      - {eval_time: 30s, alertname: ConsumerHalted}
      - eval_time: 1m
        alertname: ConsumerHalted
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: critical, server: db, stream: cache, reason: history_incompatible}
            exp_annotations:
              summary: "cache is halted: history_incompatible"
              runbook: "`consumer runbook history_incompatible`, or /runbook#history_incompatible on a worker"
      - eval_time: 14m
        alertname: ConsumerHalted
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: critical, server: db, stream: cache, reason: history_incompatible}
            exp_annotations:
              summary: "cache is halted: history_incompatible"
              runbook: "`consumer runbook history_incompatible`, or /runbook#history_incompatible on a worker"
      - eval_time: 16m
        alertname: ConsumerHalted
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: critical, server: db, stream: cache, reason: history_incompatible}
            exp_annotations:
              summary: "cache is halted: history_incompatible"
              runbook: "`consumer runbook history_incompatible`, or /runbook#history_incompatible on a worker"
      - {eval_time: 17m, alertname: ConsumerHalted}

  - name: a halt on two replicas is one alert, and no other rule joins in
    interval: 1m
    input_series:
      - series: 'up{job="witness-consumer", instance="a"}'
        values: 1x30
      - series: 'consumer_stream_info{job="witness-consumer", instance="a", stream="cache", server="db"}'
        values: 1x30
      - series: 'consumer_state{job="witness-consumer", instance="a", stream="cache", state="halted"}'
        values: 1x30
      - series: 'consumer_halted{job="witness-consumer", instance="a", stream="cache", reason="history_incompatible"}'
        values: 1x30
      - series: 'consumer_outbox_oldest_age_seconds{job="witness-consumer", instance="a", stream="cache", webhook="indexer"}'
        values: 0+60x30
      - series: 'consumer_stream_info{job="witness-consumer", instance="b", stream="cache", server="db"}'
        values: 1x30
      - series: 'consumer_state{job="witness-consumer", instance="b", stream="cache", state="halted"}'
        values: 1x30
      - series: 'consumer_halted{job="witness-consumer", instance="b", stream="cache", reason="history_incompatible"}'
        values: 1x30
    alert_rule_test:
      - eval_time: 30m
        alertname: ConsumerHalted
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: critical, server: db, stream: cache, reason: history_incompatible}
            exp_annotations:
              summary: "cache is halted: history_incompatible"
              runbook: "`consumer runbook history_incompatible`, or /runbook#history_incompatible on a worker"
    promql_expr_test:
      - {eval_time: 30m, expr: 'last_over_time(ALERTS{alertstate="firing", alertname!="ConsumerHalted"}[1h])'}

  - name: a halt that no worker reports stops firing after an hour
    interval: 1m
    input_series:
      - series: 'consumer_stream_info{job="witness-consumer", instance="a", stream="cache", server="db"}'
        values: 1 stale
      - series: 'consumer_state{job="witness-consumer", instance="a", stream="cache", state="halted"}'
        values: 1 stale
      - series: 'consumer_halted{job="witness-consumer", instance="a", stream="cache", reason="history_incompatible"}'
        values: 1 stale
    alert_rule_test:
      - eval_time: 59m
        alertname: ConsumerHalted
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: critical, server: db, stream: cache, reason: history_incompatible}
            exp_annotations:
              summary: "cache is halted: history_incompatible"
              runbook: "`consumer runbook history_incompatible`, or /runbook#history_incompatible on a worker"
      - {eval_time: 62m, alertname: ConsumerHalted}

  - name: a block fires unless a new key soon ends it
    interval: 1m
    input_series:
      - series: 'consumer_stream_info{job="witness-consumer", instance="a", stream="cache", server="db"}'
        values: 1x10
      - series: 'consumer_blocked{job="witness-consumer", instance="a", stream="cache", reason="unauthorized"}'
        values: 1x10
    alert_rule_test:
      - {eval_time: 2m, alertname: ConsumerBlocked}
      - eval_time: 3m
        alertname: ConsumerBlocked
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: critical, server: db, stream: cache, reason: unauthorized}
            exp_annotations:
              summary: "cache is blocked: unauthorized"
              runbook: "`consumer runbook unauthorized`, or /runbook#unauthorized on a worker"

  - name: the only worker is down
    interval: 1m
    input_series:
      - series: 'up{job="witness-consumer", instance="a"}'
        values: 0x10
    alert_rule_test:
      - {eval_time: 2m, alertname: ConsumerWorkerDown}
      - eval_time: 3m
        alertname: ConsumerWorkerDown
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: critical, instance: a}
            exp_annotations:
              summary: "The worker at a is down, and no other has its streams"
              runbook: "`consumer runbook worker-down`, or /runbook#worker-down on a worker"

  - name: a worker is down beside one that has other streams
    interval: 1m
    input_series:
      - series: 'up{job="witness-consumer", instance="a"}'
        values: 1 0x10
      - series: 'consumer_stream_info{job="witness-consumer", instance="a", stream="cache", server="db"}'
        values: 1 stale
      - series: 'up{job="witness-consumer", instance="b"}'
        values: 1x10
    alert_rule_test:
      - eval_time: 4m
        alertname: ConsumerWorkerDown
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: critical, instance: a}
            exp_annotations:
              summary: "The worker at a is down, and no other has its streams"
              runbook: "`consumer runbook worker-down`, or /runbook#worker-down on a worker"

  - name: no worker was ever scraped
    interval: 1m
    input_series: []
    alert_rule_test:
      - eval_time: 3m
        alertname: ConsumerWorkerAbsent
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: critical}
            exp_annotations:
              summary: "Prometheus has no worker to scrape"
              runbook: "`consumer runbook worker-down`, or /runbook#worker-down on a worker"

  - name: the worker of one namespace is gone
    interval: 1m
    input_series:
      - series: 'up{job="witness-consumer", instance="a", namespace="shop"}'
        values: 1 stale
      - series: 'up{job="witness-consumer", instance="b", namespace="staging"}'
        values: 1x10
    alert_rule_test:
      - {eval_time: 3m, alertname: ConsumerWorkerAbsent}
      - eval_time: 4m
        alertname: ConsumerWorkerAbsent
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: critical, namespace: shop}
            exp_annotations:
              summary: "Prometheus has no worker to scrape"
              runbook: "`consumer runbook worker-down`, or /runbook#worker-down on a worker"

  - name: a worker never reaches its destination
    interval: 1m
    input_series:
      - series: 'consumer_ready{job="witness-consumer", instance="a"}'
        values: 0x10
    alert_rule_test:
      - {eval_time: 4m, alertname: ConsumerWorkerNotStarted}
      - eval_time: 5m
        alertname: ConsumerWorkerNotStarted
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: critical, instance: a}
            exp_annotations:
              summary: "The worker at a has never reached its destination"
              runbook: "`consumer runbook worker-down`, or /runbook#worker-down on a worker"

  - name: verification stops
    interval: 1m
    input_series:
      - series: 'consumer_stream_info{job="witness-consumer", instance="a", stream="cache", server="db"}'
        values: 1x15
      - series: 'consumer_state{job="witness-consumer", instance="a", stream="cache", state="following"}'
        values: 1x15
      - series: 'consumer_last_verified_timestamp_seconds{job="witness-consumer", instance="a", stream="cache"}'
        values: 0x15
    alert_rule_test:
      - {eval_time: 11m, alertname: ConsumerNotVerified}
      - eval_time: 12m
        alertname: ConsumerNotVerified
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: critical, server: db, stream: cache}
            exp_annotations:
              summary: "cache has been unverified or retrying for 10 minutes"
              runbook: "`consumer runbook not-verified`, or /runbook#not-verified on a worker"

  - name: a stream is never verified
    interval: 1m
    input_series:
      - series: 'consumer_stream_info{job="witness-consumer", instance="a", stream="cache", server="db"}'
        values: 1x15
      - series: 'consumer_state{job="witness-consumer", instance="a", stream="cache", state="waiting"}'
        values: 1x15
    alert_rule_test:
      - eval_time: 10m
        alertname: ConsumerNotVerified
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: critical, server: db, stream: cache}
            exp_annotations:
              summary: "cache has been unverified or retrying for 10 minutes"
              runbook: "`consumer runbook not-verified`, or /runbook#not-verified on a worker"

  - name: a long first load raises nothing
    interval: 1m
    input_series:
      - series: 'consumer_stream_info{job="witness-consumer", instance="a", stream="cache", server="db"}'
        values: 1x15
      - series: 'consumer_state{job="witness-consumer", instance="a", stream="cache", state="loading"}'
        values: 1x15
    alert_rule_test:
      - {eval_time: 15m, alertname: ConsumerNotVerified}

  - name: a stream keeps retrying between clean diagnoses
    interval: 1m
    input_series:
      - series: 'consumer_stream_info{job="witness-consumer", instance="a", stream="cache", server="db"}'
        values: 1x15
      - series: 'consumer_state{job="witness-consumer", instance="a", stream="cache", state="retrying"}'
        values: 1x15
      - series: 'consumer_last_verified_timestamp_seconds{job="witness-consumer", instance="a", stream="cache"}'
        values: 0+60x15
    alert_rule_test:
      - eval_time: 10m
        alertname: ConsumerNotVerified
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: critical, server: db, stream: cache}
            exp_annotations:
              summary: "cache has been unverified or retrying for 10 minutes"
              runbook: "`consumer runbook not-verified`, or /runbook#not-verified on a worker"

  - name: the backlog grows
    interval: 1m
    input_series:
      - series: 'consumer_stream_info{job="witness-consumer", instance="a", stream="cache", server="db"}'
        values: 1x20
      - series: 'consumer_state{job="witness-consumer", instance="a", stream="cache", state="following"}'
        values: 1x20
      - series: 'consumer_pending_positions{job="witness-consumer", instance="a", stream="cache"}'
        values: 2000+1000x20
      - series: 'consumer_lag_seconds{job="witness-consumer", instance="a", stream="cache"}'
        values: 100+30x20
    alert_rule_test:
      - {eval_time: 14m, alertname: ConsumerBacklogGrowing}
      - eval_time: 18m
        alertname: ConsumerBacklogGrowing
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: warning, server: db, stream: cache}
            exp_annotations:
              summary: "cache is falling behind: 20k positions are pending"
              runbook: "`consumer runbook backlog-growing`, or /runbook#backlog-growing on a worker"

  - name: a receiver takes nothing
    interval: 1m
    input_series:
      - series: 'consumer_outbox_oldest_age_seconds{job="witness-consumer", instance="a", stream="cache", webhook="indexer"}'
        values: 0+60x20
    alert_rule_test:
      - {eval_time: 14m, alertname: ConsumerOutboxStuck}
      - eval_time: 16m
        alertname: ConsumerOutboxStuck
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: warning, stream: cache, webhook: indexer}
            exp_annotations:
              summary: "cache has not been delivering to indexer for 15 minutes"
              runbook: "`consumer runbook outbox-stuck`, or /runbook#outbox-stuck on a worker"

  - name: a long load, and catching up after it, raise nothing
    interval: 1m
    input_series:
      - series: 'up{job="witness-consumer", instance="a"}'
        values: 1x55
      - series: 'consumer_stream_info{job="witness-consumer", instance="a", stream="cache", server="db"}'
        values: 1x55
      - series: 'consumer_state{job="witness-consumer", instance="a", stream="cache", state="loading"}'
        values: 1x29 0x25
      - series: 'consumer_state{job="witness-consumer", instance="a", stream="cache", state="following"}'
        values: 0x29 1x25
      - series: 'consumer_last_verified_timestamp_seconds{job="witness-consumer", instance="a", stream="cache"}'
        values: 0+60x55
      - series: 'consumer_pending_positions{job="witness-consumer", instance="a", stream="cache"}'
        values: 0+2000x29 60000-2000x25
      - series: 'consumer_lag_seconds{job="witness-consumer", instance="a", stream="cache"}'
        values: 0+60x29 1800-60x25
    promql_expr_test:
      - {eval_time: 55m, expr: 'last_over_time(ALERTS{alertstate="firing"}[1h])'}

  - name: a five-minute outage of the source, then a restart, raise nothing
    interval: 1m
    input_series:
      - series: 'up{job="witness-consumer", instance="a"}'
        values: 1x9 0 0 1x18
      - series: 'consumer_stream_info{job="witness-consumer", instance="a", stream="cache", server="db"}'
        values: 1x9 stale _ 1x18
      - series: 'consumer_state{job="witness-consumer", instance="a", stream="cache", state="following"}'
        values: 1 0x4 1x3 stale _ 1x18
      - series: 'consumer_state{job="witness-consumer", instance="a", stream="cache", state="retrying"}'
        values: 0 1x4 0x3 stale _ 0x18
      - series: 'consumer_last_verified_timestamp_seconds{job="witness-consumer", instance="a", stream="cache"}'
        values: 0x5 360+60x3 stale _ 720+60x18
    promql_expr_test:
      - {eval_time: 30m, expr: 'last_over_time(ALERTS{alertstate="firing"}[1h])'}

  - name: a standby raises nothing, even when it goes down
    interval: 1m
    input_series:
      - series: 'up{job="witness-consumer", instance="a"}'
        values: 1x40
      - series: 'consumer_stream_info{job="witness-consumer", instance="a", stream="cache", server="db"}'
        values: 1x40
      - series: 'consumer_state{job="witness-consumer", instance="a", stream="cache", state="following"}'
        values: 1x40
      - series: 'consumer_last_verified_timestamp_seconds{job="witness-consumer", instance="a", stream="cache"}'
        values: 0+60x40
      - series: 'up{job="witness-consumer", instance="b"}'
        values: 1x19 0x20
      - series: 'consumer_stream_info{job="witness-consumer", instance="b", stream="cache", server="db"}'
        values: 1x19 stale
      - series: 'consumer_state{job="witness-consumer", instance="b", stream="cache", state="standby"}'
        values: 1x19 stale
    promql_expr_test:
      - {eval_time: 40m, expr: 'last_over_time(ALERTS{alertstate="firing"}[1h])'}

  - name: a halted stream that its worker drops stops firing at once
    interval: 1m
    input_series:
      - series: 'consumer_stream_info{job="witness-consumer", instance="a", stream="cache", server="db"}'
        values: 1 1 stale
      - series: 'consumer_halted{job="witness-consumer", instance="a", stream="cache", reason="dropping"}'
        values: 1 1 stale
      - series: 'consumer_ready{job="witness-consumer", instance="a"}'
        values: 1x5
    alert_rule_test:
      - eval_time: 1m
        alertname: ConsumerHalted
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: critical, server: db, stream: cache, reason: dropping}
            exp_annotations:
              summary: "cache is halted: dropping"
              runbook: "`consumer runbook dropping`, or /runbook#dropping on a worker"
      - {eval_time: 2m30s, alertname: ConsumerHalted}

  - name: a halt outlasts its worker beside another shard, and ends when the next worker lacks the stream
    interval: 1m
    input_series:
      - series: 'consumer_stream_info{job="witness-consumer", instance="a", stream="cache", server="db"}'
        values: 1 1 stale
      - series: 'consumer_halted{job="witness-consumer", instance="a", stream="cache", reason="dropping"}'
        values: 1 1 stale
      - series: 'consumer_ready{job="witness-consumer", instance="a"}'
        values: 1 1 stale
      - series: 'consumer_ready{job="witness-consumer", instance="shard"}'
        values: 1x10
      - series: 'process_start_time_seconds{job="witness-consumer", instance="shard"}'
        values: 0x10
      - series: 'consumer_ready{job="witness-consumer", instance="b"}'
        values: _x5 0 1x4
      - series: 'process_start_time_seconds{job="witness-consumer", instance="b"}'
        values: _x5 290x5
    alert_rule_test:
      - eval_time: 5m
        alertname: ConsumerHalted
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: critical, server: db, stream: cache, reason: dropping}
            exp_annotations:
              summary: "cache is halted: dropping"
              runbook: "`consumer runbook dropping`, or /runbook#dropping on a worker"
      - {eval_time: 6m30s, alertname: ConsumerHalted}

  - name: a sink that fails with nothing waiting fires after 15 minutes
    interval: 1m
    input_series:
      - series: 'consumer_outbox_failing{job="witness-consumer", instance="a", stream="cache", webhook="redis"}'
        values: 1x20
      - series: 'consumer_outbox_oldest_age_seconds{job="witness-consumer", instance="a", stream="cache", webhook="redis"}'
        values: 0x20
    alert_rule_test:
      - {eval_time: 14m, alertname: ConsumerOutboxStuck}
      - eval_time: 16m
        alertname: ConsumerOutboxStuck
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: warning, stream: cache, webhook: redis}
            exp_annotations:
              summary: "cache has not been delivering to redis for 15 minutes"
              runbook: "`consumer runbook outbox-stuck`, or /runbook#outbox-stuck on a worker"

  - name: a rising backlog whose lag is unknown fires
    interval: 1m
    input_series:
      - series: 'consumer_stream_info{job="witness-consumer", instance="a", stream="cache", server="db"}'
        values: 1x20
      - series: 'consumer_state{job="witness-consumer", instance="a", stream="cache", state="following"}'
        values: 1x20
      - series: 'consumer_pending_positions{job="witness-consumer", instance="a", stream="cache"}'
        values: 2000+100x20
    alert_rule_test:
      - eval_time: 20m
        alertname: ConsumerBacklogGrowing
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: warning, server: db, stream: cache}
            exp_annotations:
              summary: "cache is falling behind: 4k positions are pending"
              runbook: "`consumer runbook backlog-growing`, or /runbook#backlog-growing on a worker"

  - name: lost writes are counted once for two replicas, until they are put back
    interval: 1m
    input_series:
      - series: 'consumer_kept_rows{job="witness-consumer", instance="a", stream="cache", cause="lost_create"}'
        values: 280x6 stale
      - series: 'consumer_kept_rows{job="witness-consumer", instance="a", stream="cache", cause="lost_delete"}'
        values: 7x6 stale
      - series: 'consumer_kept_rows{job="witness-consumer", instance="b", stream="cache", cause="lost_create"}'
        values: 280x6 stale
      - series: 'consumer_kept_rows{job="witness-consumer", instance="b", stream="cache", cause="lost_delete"}'
        values: 7x6 stale
    alert_rule_test:
      - {eval_time: 4m, alertname: ConsumerLostWrites}
      - eval_time: 6m
        alertname: ConsumerLostWrites
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: warning, stream: cache}
            exp_annotations:
              summary: "cache has 287 kept rows that are neither put back nor pruned"
              runbook: "`consumer runbook lost-writes`, or /runbook#lost-writes on a worker"
      - {eval_time: 10m, alertname: ConsumerLostWrites}

  - name: an overdue erasure fires once, whatever its causes
    interval: 1m
    input_series:
      - series: 'consumer_erasure_overdue{job="witness-consumer", instance="a", cause="reader"}'
        values: 1x5 stale
      - series: 'consumer_erasure_overdue{job="witness-consumer", instance="a", cause="disk_space"}'
        values: _x6 1x6 stale
    alert_rule_test:
      - {eval_time: 9m, alertname: ConsumerErasureOverdue}
      - eval_time: 11m
        alertname: ConsumerErasureOverdue
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: warning}
            exp_annotations:
              summary: Deleted text has stayed in the mirror's files for too long
              runbook: "`consumer runbook erasure-overdue`, or /runbook#erasure-overdue on a worker"
      - {eval_time: 14m, alertname: ConsumerErasureOverdue}

  - name: a group fires if it follows nothing, or if its discovery has stopped
    interval: 1m
    input_series:
      - series: 'consumer_group_members{job="witness-consumer", instance="a", group="support"}'
        values: 0x11 3
      - series: 'consumer_group_discovery_stopped{job="witness-consumer", instance="a", group="support"}'
        values: 1x11 0
    alert_rule_test:
      - {eval_time: 9m, alertname: ConsumerGroupEmpty}
      - eval_time: 11m
        alertname: ConsumerGroupEmpty
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: warning, group: support}
            exp_annotations:
              summary: "Group support follows nothing"
              runbook: "`consumer runbook group-not-growing`, or /runbook#group-not-growing on a worker"
      - eval_time: 11m
        alertname: ConsumerDiscoveryStopped
        exp_alerts:
          - exp_labels: {job: witness-consumer, severity: warning, group: support}
            exp_annotations:
              summary: "Group support no longer finds its new members"
              runbook: "`consumer runbook group-not-growing`, or /runbook#group-not-growing on a worker"
      - {eval_time: 12m, alertname: ConsumerGroupEmpty}
      - {eval_time: 12m, alertname: ConsumerDiscoveryStopped}
