# For `promtool test rules`. Each case names every alert that fires, so a false alarm fails it too.
rule_files: [../../deploy/alerts.yml]
evaluation_interval: 1m
tests:
  - name: nothing is scraped
    interval: 1m
    promql_expr_test:
      - expr: &firing count by (alertname, model) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="StokeholdUnwatched"}', value: 1}

  - name: Redis is down only when no exporter reaches it
    interval: 1m
    input_series:
      - {series: 'stokehold_redis_up{instance="a"}', values: 0x10}
      - {series: 'stokehold_redis_up{instance="b"}', values: 1x4 0x5}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="StokeholdRedisDown"}', value: 1}

  - name: a backlog needs a worker, awake or asleep, and an idle model needs none
    interval: 1m
    input_series:
      - &up {series: stokehold_redis_up, values: 1x30}
      - {series: 'stokehold_tasks_waiting{model="stuck",priority="low"}', values: 3x30}
      - {series: 'stokehold_workers{model="stuck",state="ready"}', values: 0x30}
      - {series: 'stokehold_workers{model="stuck",state="backoff"}', values: 1x30}
      - {series: 'stokehold_tasks_waiting{model="shared",priority="low"}', values: 3x30}
      - {series: 'stokehold_workers{model="shared",state="asleep"}', values: 1x30}
      - {series: 'stokehold_tasks_waiting{model="idle",priority="low"}', values: 0x30}
      - {series: 'stokehold_workers{model="idle",state="ready"}', values: 0x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="StokeholdNoWorker",model="stuck"}', value: 1}

  - name: each fault raises its own alert, and its harmless twin raises none
    interval: 1m
    input_series:
      - *up
      - {series: 'stokehold_workers{model="bad",state="failed"}', values: 1x30}
      - {series: 'stokehold_workers{model="good",state="failed"}', values: 0x30}
      - {series: 'stokehold_worker_restarts_total{model="bad",worker="w"}', values: 0+1x30}
      - {series: 'stokehold_worker_restarts_total{model="good",worker="w"}', values: 9x20 10x9}
      - {series: 'stokehold_oldest_wait_seconds{model="bad",priority="normal"}', values: 0+60x30}
      - {series: 'stokehold_oldest_wait_seconds{model="good",priority="bulk"}', values: 0+60x30}
      - {series: 'stokehold_tasks_total{model="bad",state="failed",instance="a"}', values: 0+15x30}
      - {series: 'stokehold_tasks_total{model="bad",state="succeeded",instance="a"}', values: 0+85x30}
      - {series: 'stokehold_tasks_total{model="bad",state="failed",instance="b"}', values: 0+15x30}
      - {series: 'stokehold_tasks_total{model="bad",state="succeeded",instance="b"}', values: 0+85x30}
      - {series: 'stokehold_tasks_total{model="good",state="failed"}', values: 0+5x30}
      - {series: 'stokehold_tasks_total{model="good",state="succeeded"}', values: 0+95x30}
      - {series: 'stokehold_messages_unreadable_total{model="bad"}', values: 0x20 1x9}
      - {series: 'stokehold_messages_unreadable_total{model="good"}', values: 4x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="StokeholdWorkerCannotStart",model="bad"}', value: 1}
          - {labels: '{alertname="StokeholdCrashLoop",model="bad"}', value: 1}
          - {labels: '{alertname="StokeholdLongWait",model="bad"}', value: 1}
          - {labels: '{alertname="StokeholdTasksFailing",model="bad"}', value: 1}
          - {labels: '{alertname="StokeholdUnreadableMessages",model="bad"}', value: 1}

  - name: a run whose rows fail within seconds, a lost runner and a full Redis raise alerts
    interval: 1m
    input_series:
      - *up
      - {series: stokehold_redis_full, values: 0x2 1x8}
      - {series: 'stokehold_bulk_rows_total{model="bad",state="failed",cause="engine_error"}', values: 0x4 100x5}
      - {series: 'stokehold_bulk_rows_total{model="bad",state="succeeded"}', values: 0x10}
      - {series: 'stokehold_bulk_rows_total{model="good",state="failed",cause="engine_error"}', values: 0+5x10}
      - {series: 'stokehold_bulk_rows_total{model="good",state="succeeded"}', values: 0+95x10}
      - {series: 'stokehold_bulk_runs{tenant="a",state="failed"}', values: _x4 1x5}
      - {series: 'stokehold_bulk_runs{tenant="a",state="lost"}', values: _x4 1x5}
      - {series: 'stokehold_bulk_runs{tenant="a",state="finished"}', values: 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="StokeholdRedisFull"}', value: 1}
          - {labels: '{alertname="StokeholdRowsFailing",model="bad"}', value: 1}
          - {labels: '{alertname="StokeholdRunFailed"}', value: 2}
