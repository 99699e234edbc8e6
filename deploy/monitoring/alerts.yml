groups:
  - name: affectserve
    rules:
      - alert: AffectserveDown
        expr: absent(affectserve_serving == 1)
        for: 2m
        labels: {severity: page}
        annotations: {summary: No orchestrator is serving}
      - alert: AffectserveTritonDown
        expr: affectserve_triton_up == 0
        for: 2m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.instance }} cannot reach Triton at {{ $labels.triton }}"}
      - alert: AffectserveFailingCalls
        expr: >
          sum by (rpc) (rate(affectserve_calls_total{code=~"UNAVAILABLE|INTERNAL|UNKNOWN|DEADLINE_EXCEEDED"}[5m]))
          / sum by (rpc) (rate(affectserve_calls_total[5m])) > 0.01
        for: 5m
        labels: {severity: page}
        annotations: {summary: "Over 1% of {{ $labels.rpc }} calls fail"}
      - alert: AffectserveOverloaded
        expr: >
          sum(rate(affectserve_calls_total{code="RESOURCE_EXHAUSTED"}[5m])) / sum(rate(affectserve_calls_total[5m]))
          > 0.05
        for: 10m
        labels: {severity: page}
        annotations: {summary: Over 5% of calls are refused; add capacity}
      - alert: AffectserveSlowFirstToken
        expr: histogram_quantile(0.95, sum by (le) (rate(affectserve_first_token_seconds_bucket[5m]))) > 2
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: One reply in twenty waits over 2 s for its first token}
      - alert: AffectserveRestarting
        expr: sum by (model) (increase(affectserve_restarts_total[30m])) > 2
        labels: {severity: ticket}
        annotations: {summary: "The process of {{ $labels.model }} keeps dying; it may be short of memory"}
