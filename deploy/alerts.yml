# Prometheus alert rules. Every gateway and supervisor exports the same fleet figures, hence each `max by`.
groups:
  - name: stokehold
    rules:
      - alert: StokeholdUnwatched
        expr: absent(stokehold_redis_up)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No gateway or supervisor is being scraped.

      - alert: StokeholdRedisDown
        expr: max(stokehold_redis_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No part of the fleet reaches Redis, so submits are refused.

      - alert: StokeholdRedisFull
        expr: max(stokehold_redis_full) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Redis is near its memory limit, so some tenants' jobs wait or are refused.

      - alert: StokeholdNoWorker
        # Long enough for a start from zero replicas.
        expr: >-
          max by (model) (stokehold_tasks_waiting) > 0
          unless max by (model) (stokehold_workers{state=~"ready|asleep"}) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Tasks wait for {{ $labels.model }}, and it has no worker.

      - alert: StokeholdWorkerCannotStart
        expr: max by (model) (stokehold_workers{state="failed"}) > 0
        labels: {severity: critical}
        annotations:
          summary: A worker of {{ $labels.model }} gave up; `stokehold status` has the cause.

      - alert: StokeholdCrashLoop
        expr: max by (model) (increase(stokehold_worker_restarts_total[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: A worker of {{ $labels.model }} keeps being restarted.

      - alert: StokeholdLongWait
        expr: max by (model) (stokehold_oldest_wait_seconds{priority=~"high|normal"}) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: An interactive task has waited over five minutes for {{ $labels.model }}.

      - alert: StokeholdTasksFailing
        expr: >-
          max by (model) (rate(stokehold_tasks_total{state="failed"}[10m]))
          / sum by (model) (max by (model, state) (rate(stokehold_tasks_total[10m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of the tasks of {{ $labels.model }} fail; `stokehold failed` or `status` says why.

      - alert: StokeholdRowsFailing
        # With no wait, since a run whose rows all fail stops within seconds.
        expr: >-
          max by (model, cause) (increase(stokehold_bulk_rows_total{state="failed"}[10m]))
          / on (model) group_left
          sum by (model) (max by (model, cause) (increase(stokehold_bulk_rows_total[10m]))) > 0.1
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of the bulk rows of {{ $labels.model }} fail with {{ $labels.cause }}; the fleet page says why.

      - alert: StokeholdRunFailed
        expr: max by (tenant, state) (stokehold_bulk_runs{state=~"failed|lost"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A bulk run of {{ $labels.tenant }} is marked {{ $labels.state }}; `stokehold status` says why.

      - alert: StokeholdUnreadableMessages
        expr: max by (model) (increase(stokehold_messages_unreadable_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Something sends {{ $labels.model }} messages that are not Celery tasks.
