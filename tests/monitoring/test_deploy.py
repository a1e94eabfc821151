import contextlib
import json
import math
import re

import httpx
import psutil
import pytest
import redis
import yaml

from tests.monitoring.prometheus import ROOT, promtool
from tests.monitoring.stack import Stack, compose_services
from tests.support.processes import wait_until
from tests.support.service import START_SECONDS
from workers.redis_requirements import DURABLE

GRAFANA = ROOT / "deploy/grafana"
DASHBOARDS = {path.name: json.loads(path.read_text()) for path in sorted(GRAFANA.glob("dashboards/*.json"))}
VARIABLES = {"$model": "demo", "${stream:raw}": "north", "$column": "load", "$__rate_interval": "1m", "$__range": "1h"}
SECRETS = ("api/token", "read/token", "ray/token", "grafana/password", "redis/password")


def client(stack, port, token=None):
    headers = {"authorization": f"Bearer {stack.secret(token)}"} if token else {}
    return httpx.Client(base_url=f"http://127.0.0.1:{stack.ports[port]}", headers=headers, trust_env=False, timeout=30)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """The demo profile, once its model has learned something."""
    stack = Stack(tmp_path_factory.mktemp("stack"))
    try:
        stack.up()
        with client(stack, "8000", "read/token") as http:
            wait_until(lambda: http.get("/v1/models/demo").json().get("status") == "ready", START_SECONDS, pause=0.3)
        yield stack
    finally:
        stack.down()


@pytest.fixture
def prometheus(stack):
    with client(stack, "9090") as http:
        yield lambda path, **query: http.get(f"/api/v1/{path}", params=query).raise_for_status().json()["data"]


def test_alerts_fire_when_they_should_and_only_then():
    promtool("test", "rules", ROOT / "tests/monitoring/alerts.yml")


def test_images_are_pinned_ports_are_on_loopback_and_servers_have_health_checks():
    services, dockerfile = compose_services(), (ROOT / "deploy/Dockerfile").read_text()
    images = [service["image"] for service in services.values() if "build" not in service]
    for image in images + re.findall(r"^FROM (\S+)", dockerfile, re.MULTILINE):
        assert re.search(r":v?\d+\.\d+", image)
    published = {name: port["host_ip"] for name, service in services.items() for port in service.get("ports", [])}
    assert published == dict.fromkeys(["gateway", "grafana", "prometheus"], "127.0.0.1")
    assert {name for name, service in services.items() if "healthcheck" not in service} == {"secrets", "demo"}
    assert re.findall(r"^USER (\S+)", dockerfile, re.MULTILINE)[-1] not in ("root", "0")
    for volume in services["secrets"]["volumes"]:
        assert volume["type"] == "bind" or volume["target"] in dockerfile


def test_grafana_is_pointed_at_its_own_mounts_and_at_prometheus():
    services = compose_services()
    mounts = {volume["target"]: volume["source"] for volume in services["grafana"]["volumes"]}
    (provider,) = yaml.safe_load((GRAFANA / "provisioning/dashboards/bptt.yml").read_text())["providers"]
    (source,) = yaml.safe_load((GRAFANA / "provisioning/datasources/prometheus.yml").read_text())["datasources"]
    home = services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert mounts[provider["options"]["path"]] == str(GRAFANA / "dashboards")
    assert home.removeprefix(provider["options"]["path"] + "/") in DASHBOARDS
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"


def test_the_stack_is_closed_without_its_secrets_and_shows_none(stack):
    with client(stack, "8000") as http:
        assert http.get("/v1/models").status_code == 401
    with client(stack, "9090") as http:
        answer = http.get("/api/v1/labels", headers={"origin": "https://pages.example"})
        assert "access-control-allow-origin" not in answer.headers
    with (
        pytest.raises(redis.AuthenticationError),
        redis.Redis.from_url(f"redis://127.0.0.1:{stack.ports['6379']}") as store,
    ):
        store.ping()

    secrets, visible = list(map(stack.secret, SECRETS)), list(map(stack.log, stack.services))
    for process in stack.family():
        with contextlib.suppress(psutil.NoSuchProcess):
            visible += process.cmdline()
    assert len(set(secrets)) == len(secrets)
    assert not [text for text in visible for secret in secrets if secret in text]

    stack.start("secrets")
    assert stack.processes["secrets"].wait(30) == 0
    assert list(map(stack.secret, SECRETS)) == secrets


def test_the_stacks_redis_keeps_what_it_acknowledges(stack):
    wanted = DURABLE | {"aof-use-rdb-preamble": "no"}  # Redis 7.4's binary dumps do not open in Valkey.
    with redis.Redis.from_url(stack.secret("redis/url")) as store:
        assert store.config_get(*wanted) == wanted
    assert list((stack.folder / "volumes/redis-data").glob("appendonlydir/*.aof"))


@pytest.mark.parametrize("name", DASHBOARDS)
def test_every_grafana_query_finds_data(prometheus, name):
    variables = {variable["name"]: variable for variable in DASHBOARDS[name]["templating"]["list"]}
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variables["model"]["query"]).groups()
    assert wait_until(lambda: prometheus(f"label/{label}/values", **{"match[]": metric})) == ["demo"]

    def has_data(expression):
        for variable, value in VARIABLES.items():
            expression = expression.replace(variable, value)
        found = prometheus("query", query=expression)
        return any(math.isfinite(float(series["value"][1])) for series in found["result"])

    expressions = [target["expr"] for panel in DASHBOARDS[name]["panels"] for target in panel["targets"]]
    with contextlib.suppress(AssertionError):
        wait_until(lambda: all(map(has_data, expressions)), pause=0.5)  # Rates need a second scrape.
    assert expressions and [expression for expression in expressions if not has_data(expression)] == []


def test_alerts_are_loaded_and_name_metrics_that_exist(prometheus):
    rules = [rule["query"] for group in prometheus("rules")["groups"] for rule in group["rules"]]
    only_while_missing = {"bptt_stream_missing", "bptt_stream:missing_since_seconds"}  # The demo misses no value.
    named = set(re.findall(r"bptt_[\w:]+", " ".join(rules))) - only_while_missing
    assert "bptt_gradient_diagnosis" in named
    assert wait_until(lambda: named <= set(prometheus("label/__name__/values")))
