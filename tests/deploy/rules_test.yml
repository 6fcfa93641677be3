# For `promtool test rules`. Broker "bad" sets off each alert, and broker "good" none.
rule_files:
  - ../../deploy/prometheus/rules.yml

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="arena-broker", instance="good"}', values: 1+0x18 0 1}
      - {series: 'up{job="arena-broker", instance="gone"}', values: 0+0x20}
      - {series: 'up{job="another", instance="good"}', values: 0+0x20}
      - {series: 'arena_broker_serving{instance="good"}', values: 1+0x20}
      - {series: 'arena_broker_serving{instance="bad"}', values: 0+0x20}
      - {series: 'process_start_time_seconds{job="arena-broker", instance="good"}', values: 1 2+0x19}
      - {series: 'process_start_time_seconds{job="arena-broker", instance="bad"}', values: 1+1x20}
      - {series: 'arena_broker_capacity_bytes{instance="good"}', values: 100+0x20}
      - {series: 'arena_broker_capacity_bytes{instance="bad"}', values: 100+0x20}
      - {series: 'arena_broker_reserved_bytes{instance="good"}', values: 50+0x15 99+0x4}
      - {series: 'arena_broker_reserved_bytes{instance="bad"}', values: 99+0x20}
      - {series: 'arena_broker_refusals_total{instance="good", reason="quota"}', values: 3+0x20}
      - {series: 'arena_broker_refusals_total{instance="good", reason="token"}', values: 0+1x20}
      - {series: 'arena_broker_refusals_total{instance="bad", reason="quota"}', values: 0+1x20}
    alert_rule_test:
      - eval_time: 19m
        alertname: ArenaBrokerDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations: {summary: "bad is not serving, so no arena can open or grow."}
          - exp_labels: {severity: critical, instance: gone, job: arena-broker}
            exp_annotations: {summary: "gone is not serving, so no arena can open or grow."}
      - eval_time: 19m
        alertname: ArenaBrokerRestarting
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, job: arena-broker}
            exp_annotations:
              summary: bad keeps restarting, and loses its named buffers each time.
      - eval_time: 19m
        alertname: ArenaBrokerNearlyFull
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: bad has granted over 95% of its capacity.}
      - eval_time: 19m
        alertname: ArenaBrokerRefusingMemory
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, reason: quota}
            exp_annotations: {summary: "A job on bad was refused memory: over quota."}
