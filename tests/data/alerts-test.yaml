# For promtool, against the chart's rules with longWaitMinutes at 10. There is one sample a minute.
rule_files: [alerts.json]
tests:
  - name: a busy and healthy cluster, whose leader is replaced, raises nothing
    interval: 1m
    input_series:
      - {series: 'migfit_leader{pod="a"}', values: 1x20 stale}
      - {series: 'migfit_leader{pod="b"}', values: 0x22 1x40}
      - {series: 'migfit_ooms_after_shrink_total{pod="a"}', values: 3x10 0x10 stale}
      - {series: 'migfit_cpu_fallbacks_total{pod="b"}', values: 2x60}
      - {series: 'migfit_longest_wait_seconds{pod="b",profile="1g.10gb"}', values: 600x60}
      - {series: 'migfit_longest_wait_seconds{pod="b",profile="whole"}', values: 9000x60}
      - {series: 'migfit_unhealthy_devices{pod="b",node="n"}', values: 0x10 1 0x50}
      - {series: 'migfit_certificate_expiry_timestamp_seconds{pod="b"}', values: 100000x60}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 1h, exp_samples: []}

  - name: the first event on any replica raises one alert, which ends by itself
    interval: 1m
    input_series:
      - {series: 'migfit_leader{pod="a"}', values: 1x60}
      - {series: 'migfit_ooms_after_shrink_total{pod="a"}', values: 0x4 1x55}
      - {series: 'migfit_ooms_after_shrink_total{pod="b"}', values: 0x60}
      - {series: 'migfit_cpu_fallbacks_total{pod="a"}', values: 0x39 1x40}
    promql_expr_test:
      - expr: &firing count by (alertname, node, profile) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples: [{labels: '{alertname="MigfitOomAfterShrink"}', value: 1}]
      - {expr: *firing, eval_time: 41m, exp_samples: [{labels: '{alertname="MigfitCpuFallback"}', value: 1}]}

  - name: a long wait and a fault stay one alert each while the leader changes
    interval: 1m
    input_series:
      - {series: 'migfit_leader{pod="a"}', values: 1x30}
      - {series: 'migfit_longest_wait_seconds{pod="a",profile="3g.40gb"}', values: 0+60x20 stale}
      - {series: 'migfit_longest_wait_seconds{pod="b",profile="3g.40gb"}', values: _x20 1200+60x10}
      - {series: 'migfit_unhealthy_devices{pod="a",node="n"}', values: 1x20 stale}
      - {series: 'migfit_unhealthy_devices{pod="b",node="n"}', values: _x20 1x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: &both
          - {labels: '{alertname="MigfitLongWaitForSlice",profile="3g.40gb"}', value: 1}
          - {labels: '{alertname="MigfitUnhealthyDevice",node="n"}', value: 1}
      - {expr: *firing, eval_time: 21m, exp_samples: *both}
    alert_rule_test:
      - alertname: MigfitLongWaitForSlice
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, profile: 3g.40gb}
            exp_annotations:
              summary: A pod has waited 20m 0s for a slice of profile 3g.40gb.
              description: A NoSuchGpu Event means that it can never run. Otherwise `kubectl describe gpunodes` shows who holds the room.

  - name: no replica leads, so none renews the certificate
    interval: 1m
    input_series:
      - {series: 'migfit_leader{pod="a"}', values: 0x20}
      - {series: 'migfit_certificate_expiry_timestamp_seconds{pod="a"}', values: 80000x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="MigfitNoLeader"}', value: 1}
          - {labels: '{alertname="MigfitCertificateExpiring"}', value: 1}
