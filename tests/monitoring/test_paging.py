"""From a fleet's exporter to a pager, through a real Prometheus and Alertmanager with the example's config."""

import contextlib
import json
import random
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import yaml

from tests.monitoring.prometheus import ROOT, running_prometheus
from tests.service.harness import ok
from tests.support.processes import free_port, require, wait_until
from tests.workers.harness import training

HOSTS = [f"web-{number}" for number in range(4)]
METRIC = "queue_depth"


class Fleet(BaseHTTPRequestHandler):
    """The hosts' exporter, and the pager."""

    def do_GET(self):
        fleet = self.server
        depths = {host: fleet.noise.uniform(18, 22) + 50 * (host in fleet.jammed) for host in fleet.hosts}
        self.answer("".join(f'{METRIC}{{host="{host}",zone="eu"}} {depth}\n' for host, depth in depths.items()))

    def do_POST(self):
        self.server.pages += json.loads(self.rfile.read(int(self.headers["content-length"])))["alerts"]
        self.answer("")

    def answer(self, text):
        self.send_response(200)
        self.send_header("content-type", "text/plain; version=0.0.4")
        self.end_headers()
        with contextlib.suppress(BrokenPipeError):  # The scrape has timed out.
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def running_fleet():
    with ThreadingHTTPServer(("127.0.0.1", 0), Fleet) as fleet:
        fleet.noise, fleet.hosts, fleet.jammed, fleet.pages = random.Random(0), HOSTS, [], []
        threading.Thread(target=fleet.serve_forever).start()
        try:
            yield fleet
        finally:
            fleet.shutdown()


@contextlib.contextmanager
def running_alertmanager(folder, pager):
    """Yields its address."""
    route = {"receiver": "pager", "group_by": ["..."], "group_wait": "0s", "group_interval": "200ms"}
    receivers = [{"name": "pager", "webhook_configs": [{"url": f"http://{pager}/"}]}]
    (config := folder / "alertmanager.yml").write_text(yaml.safe_dump({"route": route, "receivers": receivers}))
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={config}", f"--storage.path={folder}/alerts", f"--web.listen-address={address}"]
    with subprocess.Popen([require("prometheus-alertmanager"), *flags, "--cluster.listen-address="]) as server:
        try:
            yield address
        finally:
            server.kill()


def hurried_config(folder, addresses):
    """The example and the shipped rules for streams, with minutes made seconds or less."""
    rules = re.sub(r" for: \d+m", " for: 300ms", (ROOT / "deploy/prometheus/alerts.yml").read_text())
    rules = re.sub(r"keep_firing_for: \d+m", "keep_firing_for: 4s", rules)  # Through scrapes that time out.
    groups = yaml.safe_load(rules.replace("> 600", "> 5"))["groups"]
    (folder / "alerts.yml").write_text(yaml.safe_dump({"groups": groups[:1]}))
    text = (ROOT / "examples/prometheus/prometheus.yml").read_text()
    config = yaml.safe_load(re.sub(r"127\.0\.0\.1:(\d+)", lambda found: addresses[found[1]], text))
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "200ms"}
    config["rule_files"] = ["alerts.yml"]
    config["scrape_configs"][0]["scrape_interval"] = "40ms"
    config["remote_write"][0]["queue_config"] = {"batch_send_deadline": "500ms"}
    config["remote_write"][0]["write_relabel_configs"][0]["regex"] = METRIC
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    return folder / "prometheus.yml"


def test_one_hosts_fault_pages_with_its_labels_for_as_long_as_it_lasts(http, redis_url, tmp_path):
    # One step a sample, so that a scrape which a busy machine delays cannot shift the others.
    ok(http.put(f"/v1/models/{METRIC}", json={"interval": "event", "learning": False, "horizon": 1}))

    def values_seen():
        """Of the host that jams. A scrape that timed out is a step without one."""
        streams = http.read(f"{METRIC}/streams", search="web-2")["streams"]
        if not streams or not streams[0]["steps"]:
            return 0
        values = http.read(f"{METRIC}/streams/{quote(streams[0]['name'])}/scores")["columns"]["value"]["actual"]
        return len(values) - values.count(None)

    def paged(name):
        return [(page["labels"]["host"], page["status"]) for page in fleet.pages if page["labels"]["alertname"] == name]

    with contextlib.ExitStack() as stack:
        fleet = stack.enter_context(running_fleet())
        exporter = f"127.0.0.1:{fleet.server_port}"
        alertmanager = stack.enter_context(running_alertmanager(tmp_path, exporter))
        stack.enter_context(training(redis_url, make_engine=None))
        addresses = {"8000": f"127.0.0.1:{http.base_url.port}", "9090": exporter, "9093": alertmanager}
        stack.enter_context(running_prometheus(hurried_config(tmp_path, addresses), free_port()))

        wait_until(lambda: values_seen() > 140, 200, pause=0.2)
        assert paged("BpttIncident") == []
        fleet.jammed = ["web-2"]
        wait_until(lambda: paged("BpttIncident"))
        fleet.hosts, began = HOSTS[1:], values_seen()
        wait_until(lambda: values_seen() > began + 100 and ("web-0", "firing") in paged("BpttStreamSilent"), pause=0.2)
        assert paged("BpttIncident") == [("web-2", "firing")]
        fleet.jammed = []
        wait_until(lambda: paged("BpttIncident") == [("web-2", "firing"), ("web-2", "resolved")])

    labels = next(page["labels"] for page in fleet.pages if page["labels"]["alertname"] == "BpttIncident")
    own = {"host": "web-2", "zone": "eu", "job": "fleet", "instance": exporter}
    assert labels.items() >= (own | {"model": METRIC, "column": "value", "severity": "critical"}).items()
    (anomaly,) = http.read(f"{METRIC}/anomalies")["anomalies"]
    assert anomaly["stream"] == labels["stream"] and anomaly["ended_step"] > anomaly["step"] + 100
