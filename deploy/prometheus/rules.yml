groups:
  - name: arena-broker
    rules:
      - alert: ArenaBrokerDown
        expr: up{job="arena-broker"} == 0 or arena_broker_serving == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} is not serving, so no arena can open or grow."

      - alert: ArenaBrokerRestarting
        expr: changes(process_start_time_seconds{job="arena-broker"}[30m]) > 2
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps restarting, and loses its named buffers each time."

      - alert: ArenaBrokerNearlyFull
        expr: arena_broker_reserved_bytes / arena_broker_capacity_bytes > 0.95
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has granted over 95% of its capacity."

      - alert: ArenaBrokerRefusingMemory
        expr: increase(arena_broker_refusals_total{reason=~"quota|capacity"}[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "A job on {{ $labels.instance }} was refused memory: over {{ $labels.reason }}."
