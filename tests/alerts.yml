# For `promtool test rules`.
rule_files: [../deploy/monitoring/alerts.yml]
tests:
  - name: a healthy service raises no alert
    interval: 1m
    input_series:
      - {series: affectserve_serving, values: 1x20}
      - {series: affectserve_triton_up, values: 1x20}
      - {series: 'affectserve_calls_total{rpc="Generate", code="OK"}', values: 0+600x20}
      - {series: 'affectserve_calls_total{rpc="Generate", code="INVALID_ARGUMENT"}', values: 0+600x20}
      - {series: 'affectserve_first_token_seconds_bucket{le="1"}', values: 0+600x20}
      - {series: 'affectserve_first_token_seconds_bucket{le="+Inf"}', values: 0+600x20}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 20m, exp_samples: []}
  - name: one in trouble raises all
    interval: 1m
    input_series:
      - {series: affectserve_serving, values: 0x20}
      - {series: affectserve_triton_up, values: 0x20}
      - {series: 'affectserve_calls_total{rpc="Generate", code="OK"}', values: 0+600x20}
      - {series: 'affectserve_calls_total{rpc="Generate", code="UNAVAILABLE"}', values: 0+60x20}
      - {series: 'affectserve_calls_total{rpc="Generate", code="RESOURCE_EXHAUSTED"}', values: 0+60x20}
      - {series: 'affectserve_first_token_seconds_bucket{le="4"}', values: 0+600x20}
      - {series: 'affectserve_first_token_seconds_bucket{le="+Inf"}', values: 0+600x20}
      - {series: 'affectserve_restarts_total{model="lm_b"}', values: 0+1x20}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 20m, exp_samples: [{labels: "{}", value: 6}]}
