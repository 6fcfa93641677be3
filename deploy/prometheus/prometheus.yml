# Scrapes every running pod that has a port named arena-metrics. Merge it into your own.
rule_files:
  - rules.yml

scrape_configs:
  - job_name: arena-broker
    kubernetes_sd_configs:
      - role: pod
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_container_port_name, __meta_kubernetes_pod_phase]
        regex: arena-metrics;Running
        action: keep
      - source_labels: [__meta_kubernetes_namespace]
        target_label: namespace
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: pod
