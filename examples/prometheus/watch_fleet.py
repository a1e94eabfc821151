"""Watch a fleet for anomalies through Prometheus. Start `bptt serve`, put `prometheus` on PATH, then:

    python examples/prometheus/watch_fleet.py

This makes up 20 hosts, has Prometheus scrape them very often and pass the samples on, and lets one host's queue
jump. For a real fleet, use prometheus.yml in this folder.
"""

import itertools
import json
import random
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily

from bptt_client import Client

METRIC = "example_queue_depth"
CALM_SCRAPES = 130  # A stream raises no alarm in its first 100 values.
JAMMED_SCRAPES = 30  # The jam comes and goes, since scrapes that time out make those first values take longer.


class Fleet:
    scrapes, noise = itertools.count(), random.Random(0)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        jammed = next(self.scrapes) % (CALM_SCRAPES + JAMMED_SCRAPES) >= CALM_SCRAPES
        depths = GaugeMetricFamily(METRIC, "", labels=["host"])
        for host in range(20):
            depths.add_metric([f"web-{host}"], self.noise.gauss(20 + host, 1) + 50 * (jammed and host == 7))
        yield depths


(registry := CollectorRegistry()).register(Fleet())
exporter, _ = start_http_server(0, "127.0.0.1", registry)
with Client() as client, tempfile.TemporaryDirectory() as folder:
    # At this pace a scrape can come late, so each one is a step. Models of slower metrics need no set-up.
    client.delete(METRIC)
    client.create(METRIC, interval="event")
    config = {
        "global": {"scrape_interval": "30ms"},
        "scrape_configs": [
            {"job_name": "fleet", "static_configs": [{"targets": [f"127.0.0.1:{exporter.server_port}"]}]}
        ],
        "remote_write": [
            {
                "url": f"{client.url}/api/v1/write",
                "write_relabel_configs": [{"source_labels": ["__name__"], "regex": METRIC, "action": "keep"}],
                "queue_config": {"batch_send_deadline": "200ms"},
            }
        ],
    }
    Path(folder, "prometheus.yml").write_text(json.dumps(config))  # JSON is YAML too.
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]
    with subprocess.Popen(["prometheus", *flags, "--log.level=error"], cwd=folder) as prometheus:
        try:
            print(f"Watching; see {client.url}/. One host will jam in about ten seconds.")
            while not (anomalies := list(client.anomalies(METRIC))) and prometheus.poll() is None:
                time.sleep(0.2)
        finally:
            prometheus.kill()
for found in anomalies:
    print(f"{found['stream']}: {found['actual']:.0f} at {found['time']}, where {found['expected']:.0f} was expected")
