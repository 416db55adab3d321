# For Compose. Elsewhere, give Prometheus the services' addresses and the same `run` label.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: judgeloop
    dns_sd_configs:  # each address of a name is a replica
      - {names: [judge], type: A, port: 6010, refresh_interval: 5s}
      - {names: [rollout], type: A, port: 6020, refresh_interval: 5s}
      - {names: [trainer], type: A, port: 6030, refresh_interval: 5s}
    relabel_configs:
      - {source_labels: [__meta_dns_name], target_label: service}
      - {target_label: run, replacement: compose}
