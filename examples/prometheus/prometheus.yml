# Watch a fleet of metrics for anomalies. Each metric becomes a model, and each of its label sets a stream.
#
#   BPTT_REMOTE_WRITE_SPEC='{"expire_after_seconds": 604800}' bptt serve
#   prometheus --config.file=examples/prometheus/prometheus.yml --web.listen-address=127.0.0.1:9090 \
#     --storage.tsdb.path="$(mktemp -d)"
#
# The spec forgets a series after a week of silence, so that replaced hosts give up their places. Models appear on
# http://127.0.0.1:8000/ after the first scrape. The alerts BpttIncident and BpttStreamSilent carry the labels of the
# series at fault. For an existing Prometheus, copy the rule file, the two bptt jobs and the remote_write section.

global:
  scrape_interval: 15s

rule_files: [../../deploy/prometheus/alerts.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: fleet  # Here Prometheus watches itself: add your own targets.
    static_configs:
      - targets: ["127.0.0.1:9090"]
  - job_name: bptt
    static_configs:
      - targets: ["127.0.0.1:8000"]
  - job_name: bptt-streams
    metrics_path: /metrics/streams
    honor_labels: true  # So that `job` and `instance` stay those of each series.
    static_configs:
      - targets: ["127.0.0.1:8000"]

remote_write:
  - url: http://127.0.0.1:8000/api/v1/write
    # authorization: {credentials_file: /path/to/the/api/token}
    write_relabel_configs:
      - source_labels: [__name__]
        regex: process_cpu_seconds_total|process_resident_memory_bytes|scrape_duration_seconds
        action: keep
