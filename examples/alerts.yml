# Prometheus alert rules for a job named rowcast that scrapes `rowcast run --listen ADDR`.
groups:
  - name: rowcast
    rules:
      - alert: RowcastDown
        expr: absent(up{job="rowcast"} == 1)
        for: 2m
        labels: {severity: page}
        annotations:
          summary: No rowcast answers. PostgreSQL retains WAL until one runs.
      - alert: RowcastCannotReachDatabase
        expr: rowcast_database_up == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the database of {{ $labels.source }}."
      - alert: RowcastUnhealthy
        expr: rowcast_problem > 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.source }} reports {{ $labels.code }}. Run rowcast status, and see that entry of the runbook."
      - alert: RowcastRetainsWal
        expr: rowcast_retained_wal_bytes > 5e9
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "The slot retains {{ $value | humanize1024 }}B of WAL. Run rowcast doctor."
      - alert: RowcastStorageHalfSpent
        expr: rowcast_storage_bytes / rowcast_storage_budget_bytes > 0.5
        labels: {severity: ticket}
        annotations:
          summary: The backlog and the error log take over half of their budget.
      - alert: RowcastBacklogIsOld
        expr: rowcast_backlog_age_seconds > 3600
        labels: {severity: ticket}
        annotations:
          summary: "Events of {{ $labels.entity }} have waited over an hour for {{ $labels.endpoint }}."
      - alert: RowcastErrorsLogged
        expr: rowcast_error_log_events > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $value }} events for {{ $labels.endpoint }} are in the error log."
      - alert: RowcastIsSlow
        expr: histogram_quantile(0.99, sum by (job, source, endpoint, le) (rate(rowcast_commit_to_confirm_seconds_bucket[5m]))) > 30
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "Events take over 30 s from commit to {{ $labels.endpoint }}."
