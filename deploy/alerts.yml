# Prometheus alert rules. Every gateway reports the same fleet-wide figures, hence the `max`.
groups:
  - name: slackwater
    rules:
      - alert: SlackwaterUnreachable
        expr: absent(slackwater_store_up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway is answering scrapes.

      - alert: SlackwaterStoreDown
        expr: slackwater_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the database. Submits and polls fail; sync requests go on."

      - alert: SlackwaterNoWorker
        expr: max by (model) (slackwater_held_items{cause="no_worker"}) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has queued work and no worker."

      - alert: SlackwaterQueueStalled
        expr: >
          max by (model) (slackwater_backlog_items)
          > sum by (model) (max by (model, cause) (slackwater_held_items{cause=~"not_due|over_budget|paused|outside_hours"}))
          and max by (model) (increase(slackwater_prompt_tokens_total{tier="batch"}[15m])) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has queued work that is free to run, and finishes none of it."

      - alert: SlackwaterBacklogOld
        expr: max by (model) (slackwater_backlog_age_seconds) > 86400
        labels: {severity: warning}
        annotations:
          summary: "A batch for {{ $labels.model }} has been open for more than a day."

      - alert: SlackwaterGateClosed
        expr: max by (model, worker) (slackwater_gate_closed) == 1 and on (model) slackwater_backlog_items > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Other programs have kept queued work off {{ $labels.worker }} for an hour."

      - alert: SlackwaterSyncRefused
        expr: >
          sum by (model) (rate(slackwater_sync_requests_total{outcome=~"no_capacity|engine_died|internal"}[5m]))
          / sum by (model) (rate(slackwater_sync_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "More than 5% of the sync requests to {{ $labels.model }} are refused or fail."

      - alert: SlackwaterFirstTokenSlow
        expr: histogram_quantile(0.99, sum by (model, le) (rate(slackwater_sync_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One stream in a hundred from {{ $labels.model }} waits more than 10 s for its first token."

      - alert: SlackwaterTasksDown
        expr: max(slackwater_task_loops) == 0 or max(slackwater_delivery_overdue_seconds) > 600
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No tasks process is running, or webhooks are more than 10 minutes late.

      - alert: SlackwaterWebhooksGivenUp
        expr: max(delta(slackwater_deliveries{state="failed"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A webhook was given up in the last hour.

      - alert: SlackwaterDiskLow
        expr: min(slackwater_store_free_bytes) < 2e9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The SQLite database has less than 2 GB of room.
