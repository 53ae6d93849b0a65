rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - name: a healthy pair of replicas, one of which restarts, raises nothing
    interval: 1m
    input_series:
      - { series: 'up{job="wakegate", instance="a"}', values: 1x90 }
      - { series: 'up{job="wakegate", instance="b"}', values: 1x10 0x5 1x74 }
      - { series: 'wakegate_last_sweep_timestamp_seconds{job="wakegate", instance="a"}', values: 0+60x90 }
      - { series: 'wakegate_oldest_due_check_age_seconds{job="wakegate", instance="a"}', values: 2x90 }
      - { series: 'wakegate_oldest_pending_run_age_seconds{job="wakegate", instance="a"}', values: 400x90 }
      - { series: 'wakegate_routines{job="wakegate", instance="a", state="active"}', values: 50x90 }
      - { series: 'wakegate_routines{job="wakegate", instance="a", state="held"}', values: 1x2 0x87 }
      - { series: 'wakegate_routines{job="wakegate", instance="a", state="failing"}', values: 1x5 0x84 }
      - { series: 'wakegate_model_errors_total{job="wakegate", instance="a", model="idle"}', values: 0x90 }
      - { series: 'wakegate_model_calls_total{job="wakegate", instance="a", model="idle"}', values: 0x90 }
      - { series: 'wakegate_model_errors_total{job="wakegate", instance="a", model="busy"}', values: 0+1x90 }
      - { series: 'wakegate_model_calls_total{job="wakegate", instance="a", model="busy"}', values: 0+10x90 }
      - { series: 'wakegate_cost_today_usd{job="wakegate", instance="a"}', values: 900x90 }
      - { series: 'wakegate_cost_limit_usd{job="wakegate", instance="a"}', values: 1000000x90 }
      - { series: 'wakegate_settings_reload_success{job="wakegate", instance="a"}', values: 1x90 }
      - { series: 'wakegate_duty_errors_total{job="wakegate", instance="a"}', values: 0x10 7x79 }
    promql_expr_test:
      - { expr: 'count_over_time(ALERTS{alertstate="firing"}[90m])', eval_time: 90m, exp_samples: [] }

  - name: no target at all counts as down
    alert_rule_test:
      - alertname: WakegateDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: No replica answers. }

  - name: each fault raises its alert, once for both replicas where it is the store's
    interval: 1m
    input_series:
      - { series: 'up{job="wakegate", instance="a"}', values: 0x90 }
      - { series: 'wakegate_last_sweep_timestamp_seconds{job="wakegate", instance="a"}', values: 60x90 }
      - { series: 'wakegate_last_sweep_timestamp_seconds{job="wakegate", instance="b"}', values: 0+60x90 }
      - { series: 'wakegate_oldest_due_check_age_seconds{job="wakegate", instance="a"}', values: 600x90 }
      - { series: 'wakegate_oldest_pending_run_age_seconds{job="wakegate", instance="a"}', values: 1200x90 }
      - { series: 'wakegate_routines{job="wakegate", instance="a", state="held"}', values: 3x90 }
      - { series: 'wakegate_routines{job="wakegate", instance="b", state="held"}', values: 3x90 }
      - { series: 'wakegate_routines{job="wakegate", instance="a", state="failing"}', values: 2x90 }
      - { series: 'wakegate_routines{job="wakegate", instance="a", state="deferred"}', values: 1x90 }
      - { series: 'wakegate_model_errors_total{job="wakegate", instance="a", model="m"}', values: 0+5x90 }
      - { series: 'wakegate_model_calls_total{job="wakegate", instance="a", model="m", result="ok"}', values: 0+5x90 }
      - { series: 'wakegate_model_calls_total{job="wakegate", instance="a", model="m", result="timeout"}', values: 0+5x90 }
      - { series: 'wakegate_cost_today_usd{job="wakegate", instance="a"}', values: 45x90 }
      - { series: 'wakegate_cost_limit_usd{job="wakegate", instance="a"}', values: 50x90 }
      - { series: 'wakegate_settings_reload_success{job="wakegate", instance="a"}', values: 0x90 }
      - { series: 'wakegate_duty_errors_total{job="wakegate", instance="a"}', values: 0+1x90 }
    promql_expr_test:
      - expr: sum without (alertstate, job, severity) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - { labels: '{alertname="WakegateDown"}', value: 1 }
          - { labels: '{alertname="WakegateSweepStalled", instance="a"}', value: 1 }
          - { labels: '{alertname="WakegateChecksLate"}', value: 1 }
          - { labels: '{alertname="WakegateRoutinesHeld"}', value: 1 }
          - { labels: '{alertname="WakegateRoutinesFailing"}', value: 1 }
          - { labels: '{alertname="WakegateRoutinesDeferred"}', value: 1 }
          - { labels: '{alertname="WakegateRunsWaiting"}', value: 1 }
          - { labels: '{alertname="WakegateModelErrors", model="m"}', value: 1 }
          - { labels: '{alertname="WakegateBudgetNearlySpent"}', value: 1 }
          - { labels: '{alertname="WakegateSettingsRefused", instance="a"}', value: 1 }
          - { labels: '{alertname="WakegateDutiesFailing", instance="a"}', value: 1 }
    alert_rule_test:
      - alertname: WakegateModelErrors
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, job: wakegate, model: m }
            exp_annotations: { summary: 50% of the calls to the model m fail. }
      - alertname: WakegateRunsWaiting
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, job: wakegate }
            exp_annotations: { summary: A wake has waited 20m 0s for its target. }
