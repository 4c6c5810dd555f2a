# Alert rules for cpmon. Only "critical" should page.
groups:
  # One alert for one incident. Its labels never change: it outlasts an hour without scrapes and a new address,
  # and has no "for", which a restart of Prometheus would start again. Its value is when the trouble began, or 1.
  - name: cpmon-incidents
    rules:
      # Burn rates do not suit a 90% target: a healthy model spends its whole budget, and 14.4 times
      # that is more than every label. An incident rests instead on a sequential test that sees each label.
      # The second half is for a plugin that says "failing" and opens no incident.
      - alert: CpmonCoverageLow
        expr: |
          max without (instance, pod) (
            (last_over_time(cpmon_incident_since_timestamp_seconds[1h]) or last_over_time(cpmon_incident_open[1h]))
            and last_over_time(cpmon_incident_open{severity="critical", kind!="answers"}[1h]) == 1
          or
            last_over_time(cpmon_failing[1h]) == 1
            unless ignoring (kind, severity) last_over_time(cpmon_open_incidents{severity="critical"}[1h]) > 0
          )
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.monitor }}: the sets that users get miss too often."
          description: &began >-
            {{ if gt $value 1.0 }}It began at {{ $value | humanizeTimestamp }}. {{ end -}}
            The monitor's page says where, and what to do.
          runbook_url: "docs/metrics.md#cpmoncoveragelow"

      - alert: CpmonAnswersWrong
        expr: |
          max without (instance, pod) (
            (last_over_time(cpmon_incident_since_timestamp_seconds[1h]) or last_over_time(cpmon_incident_open[1h]))
            and last_over_time(cpmon_incident_open{kind="answers"}[1h]) == 1
          )
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.monitor }}: the answers that users get are wrong too often."
          description: *began
          runbook_url: "docs/metrics.md#cpmonanswerswrong"

      - alert: CpmonModelDegraded
        expr: |
          max without (instance, pod) (
            (last_over_time(cpmon_incident_since_timestamp_seconds[1h]) or last_over_time(cpmon_incident_open[1h]))
            and last_over_time(cpmon_incident_open{kind="degraded"}[1h]) == 1
          )
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.monitor }}: the model has become worse, and the sets hold only by adapting."
          description: *began
          runbook_url: "docs/metrics.md#cpmonmodeldegraded"

      - alert: CpmonBlind
        expr: |
          max without (instance, pod) (
            (last_over_time(cpmon_incident_since_timestamp_seconds[1h]) or last_over_time(cpmon_incident_open[1h]))
            and last_over_time(cpmon_incident_open{kind="blind"}[1h]) == 1
          )
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.monitor }}: cpmon cannot tell whether coverage holds."
          description: *began
          runbook_url: "docs/metrics.md#cpmonblind"

      - alert: CpmonInputsSuspect
        expr: |
          max without (instance, pod) (
            (last_over_time(cpmon_incident_since_timestamp_seconds[1h]) or last_over_time(cpmon_incident_open[1h]))
            and last_over_time(cpmon_incident_open{severity="warning", kind!~"degraded|blind"}[1h]) == 1
          )
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.monitor }}: the model's inputs are broken, or have moved too far."
          description: *began
          runbook_url: "docs/metrics.md#cpmoninputssuspect"

  # The next two groups are symptoms. Each is silent during an incident that would explain it, and for a day after.
  - name: cpmon-coverage
    rules:
      # Own sets are held against the frozen baseline's on the same rows, and logged ones against their past.
      - alert: CpmonSetsInflated
        expr: |
          (
            rate(cpmon_set_size_total{method!="logged"}[1h])
              / ignoring (method) group_left ()
            (rate(cpmon_set_size_total{method="baseline"}[1h]) > 0)
          or
            (rate(cpmon_set_size_total{method="logged"}[1h]) / rate(cpmon_sets_total[1h]))
              /
            (rate(cpmon_set_size_total[1d] offset 1h) / rate(cpmon_sets_total[1d] offset 1h) > 0)
          ) > 2
          and cpmon_served == 1
          and increase(cpmon_sets_total[1h]) >= 50
          unless ignoring (method, kind, severity) max_over_time(cpmon_open_incidents{kind!="blind"}[1d]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.monitor }}: the sets that users get have grown."
          description: 'Sets of {{ $labels.method }} are {{ $value | printf "%.1f" }} times their usual size.'
          runbook_url: "docs/metrics.md#cpmonsetsinflated"

      - alert: CpmonSetsInfinite
        expr: |
          rate(cpmon_infinite_sets_total[1h]) / rate(cpmon_sets_total[1h]) > 0.05
          and cpmon_served == 1
          and increase(cpmon_sets_total[1h]) >= 50
          unless ignoring (method) max_over_time(cpmon_warming_up[1h]) == 1
          unless ignoring (method, kind, severity) max_over_time(cpmon_open_incidents{kind!="blind"}[1d]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.monitor }}: users get unbounded intervals."
          description: "{{ $value | humanizePercentage }} of the last hour's sets were infinite."
          runbook_url: "docs/metrics.md#cpmonsetsinfinite"

      - alert: CpmonAdversarialRegime
        expr: |
          cpmon_regime{regime="adversarial"} == 1
          unless ignoring (regime, kind, severity) max_over_time(cpmon_open_incidents{kind!="blind"}[1d]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.monitor }}: some requests look forged or corrupted."
          description: "A minority of scores is far out while the rest have not moved."
          runbook_url: "docs/metrics.md#cpmonadversarialregime"

  - name: cpmon-data
    rules:
      # 26 hours lets a daily label job run two hours late. The ticket is CpmonBlind's, which knows the usual delay.
      - alert: CpmonLabelsStalled
        expr: |
          cpmon_pending_predictions > 0
          and cpmon_pending_predictions offset 26h > 0
          and increase(cpmon_predictions_total[26h]) > 0
          unless ignoring (method) increase(cpmon_labels_total[26h]) > 0
          unless ignoring (kind, severity) max_over_time(cpmon_open_incidents{kind="blind"}[1d]) > 0
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.monitor }}: no label has joined a prediction for 26 hours."
          description: "Coverage is not being checked, and {{ $value | humanize }} predictions wait."
          runbook_url: "docs/metrics.md#cpmonlabelsstalled"

      - alert: CpmonLabelsUnmatched
        expr: |
          increase(cpmon_unmatched_labels_total[6h]) >= 10
            > 0.01 * max without (method) (increase(cpmon_labels_total[6h]))
          unless ignoring (kind, severity) max_over_time(cpmon_open_incidents{kind="blind"}[1d]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.monitor }}: labels find their prediction gone."
          description: "Raise max_age_days or max_pending if predictions expire; otherwise check the ids."
          runbook_url: "docs/metrics.md#cpmonlabelsunmatched"

      - alert: CpmonPredictionsExpiring
        expr: |
          increase(cpmon_expired_predictions_total[6h]) >= 10
            > 0.01 * increase(cpmon_predictions_total[6h])
          unless ignoring (kind, severity) max_over_time(cpmon_open_incidents{kind="blind"}[1d]) > 0
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.monitor }}: predictions expire without a label."
          description: '{{ $value | printf "%.0f" }} passed max_age_days or max_pending in 6 hours.'
          runbook_url: "docs/metrics.md#cpmonpredictionsexpiring"

      - alert: CpmonRowsRejected
        expr: |
          increase(cpmon_rejected_rows_total[1h]) >= 10
            > 0.01 * increase(cpmon_predictions_total[1h])
          unless ignoring (kind, severity) max_over_time(cpmon_open_incidents{kind="blind"}[1d]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.monitor }}: rows are being set aside."
          description: '{{ $value | printf "%.0f" }} rows in the last hour. The summary gives the reasons.'
          runbook_url: "docs/metrics.md#cpmonrowsrejected"

  - name: cpmon-service
    rules:
      - alert: CpmonRequestsFailing
        expr: |
          sum without (outcome) (rate(cpmon_ingest_requests_total{outcome!="ok"}[10m]))
            / sum without (outcome) (rate(cpmon_ingest_requests_total[10m])) > 0.01
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "cpmon turns down requests to /{{ $labels.route }}."
          description: "{{ $value | humanizePercentage }} of them fail. The service's log says why."
          runbook_url: "docs/metrics.md#cpmonrequestsfailing"

      - alert: CpmonStateUnwritable
        expr: |
          cpmon_state_writable == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "cpmon cannot write its state."
          description: "It answers 503 to all rows until its disk has room."
          runbook_url: "docs/metrics.md#cpmonstateunwritable"

      - alert: CpmonSourceDown
        expr: |
          cpmon_source_up == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "A source of {{ $labels.monitor }} gives no rows."
          description: "The source {{ $labels.source }} cannot be read, or its monitor refuses all of its rows."
          runbook_url: "docs/metrics.md#cpmonsourcedown"

      # A metrics file, or a Pushgateway, shows the last run's figures for ever.
      - alert: CpmonJobStopped
        expr: |
          time() - max without (instance, pod) (last_over_time(cpmon_last_run_timestamp_seconds[1h])) > 26 * 3600
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.monitor }}: the job that watches it has stopped running."
          description: "Its metrics were written {{ $value | humanizeDuration }} ago."
          runbook_url: "docs/metrics.md#cpmonjobstopped"

      - alert: CpmonMonitorAbsent
        expr: |
          count by (monitor) (last_over_time(cpmon_target_coverage_ratio[1d]))
          unless count by (monitor) (cpmon_target_coverage_ratio)
          and on () count(cpmon_monitors)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.monitor }}: the monitor has gone."
          description: "It was scraped within the last day, and is not now."
          runbook_url: "docs/metrics.md#cpmonmonitorabsent"

      - alert: CpmonDown
        expr: |
          absent(cpmon_monitors)
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "Prometheus gets no metrics from cpmon."
          description: "No model's coverage is being watched."
          runbook_url: "docs/metrics.md#cpmondown"
