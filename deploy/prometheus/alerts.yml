# docs/operations.md says what to do for each. Gauges read from the store are the same on every replica: hence max.
groups:
  - name: wakegate
    rules:
      - alert: WakegateDown
        expr: (sum(up{job="wakegate"}) or vector(0)) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No replica answers.

      - alert: WakegateSweepStalled
        expr: time() - wakegate_last_sweep_timestamp_seconds > 120
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has stopped looking for due routines."

      - alert: WakegateChecksLate
        expr: max by (job) (wakegate_oldest_due_check_age_seconds) > 300
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A check has been due for {{ $value | humanizeDuration }}."

      - alert: WakegateRoutinesHeld
        expr: max by (job) (wakegate_routines{state="held"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Routines held until they are mended: {{ $value }}."

      - alert: WakegateRoutinesFailing
        expr: max by (job) (wakegate_routines{state="failing"}) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Routines whose checks or wakes fail: {{ $value }}."

      - alert: WakegateRoutinesDeferred
        expr: max by (job) (wakegate_routines{state="deferred"}) > 0
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "Routines put off by a limit, a budget or their active hours: {{ $value }}."

      - alert: WakegateRunsWaiting
        expr: max by (job) (wakegate_oldest_pending_run_age_seconds) > 900
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A wake has waited {{ $value | humanizeDuration }} for its target."

      - alert: WakegateModelErrors
        expr: >-
          sum by (job, model) (rate(wakegate_model_errors_total[15m]))
          / sum by (job, model) (rate(wakegate_model_calls_total[15m])) > 0.2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to the model {{ $labels.model }} fail."

      - alert: WakegateBudgetNearlySpent
        expr: max by (job) (wakegate_cost_today_usd / wakegate_cost_limit_usd) >= 0.8
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of max_cost_per_day is spent."

      - alert: WakegateSettingsRefused
        expr: wakegate_settings_reload_success == 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused its new settings and runs on the old."

      - alert: WakegateDutiesFailing
        expr: rate(wakegate_duty_errors_total[10m]) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "One of the loops of {{ $labels.instance }} keeps failing."
