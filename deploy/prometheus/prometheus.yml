global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # Every gateway reports the whole service, so one target is enough however many there are.
  - job_name: bptt
    authorization:
      credentials_file: /secrets/read/token
    static_configs:
      - targets: ["gateway:8000"]

  - job_name: bptt-streams
    metrics_path: /metrics/streams
    honor_labels: true  # So that `job` and `instance` stay those of each series.
    authorization:
      credentials_file: /secrets/read/token
    static_configs:
      - targets: ["gateway:8000"]
