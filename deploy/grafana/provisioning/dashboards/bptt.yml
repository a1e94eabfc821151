apiVersion: 1
providers:
  - name: bptt
    folder: bptt
    type: file
    options:
      path: /etc/grafana/dashboards
