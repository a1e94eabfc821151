"""Behind a real nginx, with TLS, at a sub-path, and with the config that the docs give."""

import contextlib
import os
import re
import ssl
import subprocess
from pathlib import Path
from urllib.parse import quote, urljoin

import httpx
import psutil
import pytest

from bptt_client import Client
from service.settings import Settings
from tests.service.harness import ok, refused, serving
from tests.support.processes import free_port, require, run, wait_until
from tests.workers.harness import training

DOCS = Path(__file__).parents[2] / "docs/operations.md"
TOKEN = "a-secret-for-this-test"
MIB = 2**20


@contextlib.contextmanager
def running_nginx(folder, gateway_port):
    """Yields its port. Only the addresses and the files differ from the docs'."""
    port = free_port()
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    files = ["-keyout", folder / "example.com.key", "-out", folder / "example.com.crt"]
    run(require("openssl"), *request.split(), "-addext", "subjectAltName=IP:127.0.0.1", *files)

    site = re.search(r"```nginx\n(.*?)```", DOCS.read_text(), re.DOTALL)[1]
    local = {"listen 443": f"listen 127.0.0.1:{port}", ":8000": f":{gateway_port}", "/etc/nginx": str(folder)}
    for documented, here in local.items():
        assert documented in site
        site = site.replace(documented, here)
    scratch = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "scgi", "uwsgi"))
    user = "" if os.geteuid() else "user root;"  # The default user and group need not exist.
    (folder / "nginx.conf").write_text(
        f"{user} daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {scratch}\n{site} }}"
    )
    with subprocess.Popen([require("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
        try:
            wait_until(lambda: psutil.Process(nginx.pid).net_connections())
            yield port
        finally:
            nginx.kill()


@pytest.fixture
def proxied(redis_url, tmp_path, monkeypatch):
    """A client of nginx, in a process that trusts its certificate."""
    settings = {"root_path": "/bptt", "allowed_hosts": "example.com", "api_token": TOKEN, "max_body_bytes": 4 * MIB}
    with serving(redis_url, **settings) as direct, running_nginx(tmp_path, direct.base_url.port) as port:
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "example.com.crt"))
        headers = {"authorization": f"Bearer {TOKEN}"}
        options = {"headers": headers, "verify": ssl.create_default_context(), "trust_env": False, "timeout": 60}
        with httpx.Client(base_url=f"https://127.0.0.1:{port}/bptt", **options) as http:
            yield http


def test_the_client_keeps_its_names_through_the_proxy(proxied, redis_url):
    names = ["site/north", "100%", "a%2Fb", "é ?#&+", "bptt", "a//b"]
    with Client(str(proxied.base_url), token=TOKEN) as client, training(redis_url):
        for name in names:
            client.send(name, name, {"y": [1.5, 2.5]}, wait=True)
        assert sorted(model["name"] for model in client.models()) == sorted(names)
    for name in [quote(name, safe="") for name in names]:
        assert ok(proxied.post(f"/v1/models/{name}/streams/{name}/events", json={"y": 1}))["next_offset"] == 3


def test_bodies_meet_the_gateways_limits_and_not_the_proxys(proxied):
    def post(rows):
        body = b"y\n" + b"1.25000\n" * rows
        return proxied.post("/v1/models/m/streams/s/events", content=body, headers={"content-type": "text/csv"})

    assert ok(post(MIB // 4))["accepted"] == MIB // 4
    refused(post(MIB), 413, "BPTT_MAX_BODY_BYTES")


def test_an_upload_is_stored_while_it_is_still_open(proxied):
    def rows():
        yield b"y\n" + b"1\n" * 2000
        wait_until(lambda: proxied.get("/v1/models/m").json().get("events_accepted"))
        yield b"2\n"

    path, headers = "/v1/models/m/streams/s/events?streaming=true", {"content-type": "text/csv"}
    assert ok(proxied.post(path, content=rows(), headers=headers))["accepted"] == 2001


def test_pages_and_the_api_document_stay_under_the_sub_path(proxied):
    page = proxied.get(str(proxied.base_url).rstrip("/"), follow_redirects=True)
    assert page.url == proxied.base_url
    links = re.findall(r'(?:src|href)="([^"#]+)"', page.text)
    assert links and all(proxied.get(urljoin(str(page.url), link)).status_code == 200 for link in links)
    assert ok(proxied.get("/openapi.json"))["servers"] == [{"url": "/bptt"}]


def test_the_guards_hold_behind_the_proxy(proxied):
    def put(origin):
        return proxied.put("/v1/models/m", json={}, headers={"host": "example.com:8443", "origin": origin})

    ok(put("https://example.com:8443"))
    refused(put("https://other.example"), 403, "origin")
    refused(proxied.get("/v1/models", headers={"host": "other.example"}), 403, "BPTT_ALLOWED_HOSTS")
    refused(proxied.get("/v1/models", headers={"authorization": ""}), 401)
    ok(proxied.get("/healthz", headers={"authorization": ""}))


def test_the_gateway_answers_with_and_without_its_prefix(redis_url):
    with serving(redis_url, root_path="api/") as http:
        for prefix in ("", "/api"):
            ok(http.get(f"{prefix}/v1/models"))
            refused(http.get(f"{prefix}/api/v1/write"), 405)
        refused(http.get("/apiv1/models"), 404)
        assert http.get("/api").headers["location"] == "/api/"


@pytest.mark.parametrize("path", ["https://example.com/bptt", "/a b", "/a//b", "/..", "/é"])
def test_a_root_path_that_is_not_plain_is_refused(path):
    with pytest.raises(ValueError, match="such as /bptt"):
        Settings(root_path=path)
