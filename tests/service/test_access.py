"""Tokens, hosts and origins; and Redis behind TLS and a password."""

import subprocess

import pytest
import redis

from tests.service.harness import ok, refused, serving
from tests.support.processes import free_port, require, wait_until
from tests.workers.harness import training
from workers.store import connect


def bearer(token):
    return {"authorization": f"Bearer {token}"}


def test_only_probes_are_open_and_the_read_token_only_reads(redis_url):
    with serving(redis_url, api_token="writer", read_token="reader") as http:
        ok(http.get("/healthz"))
        refused(http.get("/readyz"), 503)
        for headers in ({}, bearer("wrong"), bearer("writerx"), {"authorization": "Basic writer"}):
            for path in ("/v1/models", "/metrics", "/openapi.json", "/unknown", "/static%2F../v1/models"):
                refused(response := http.get(path, headers=headers), 401, "Bearer")
                assert response.headers["www-authenticate"] == "Bearer"
            refused(http.post("/", headers=headers), 401)
        refused(http.send_events("m", "s", {"y": 1}, bearer("reader")), 403, "only read")
        ok(http.send_events("m", "s", {"y": 1}, bearer("writer")))
        assert ok(http.get("/v1/models/m", headers=bearer("reader")))["events_accepted"] == 1


def test_no_read_token_is_not_an_empty_one(redis_url):
    with serving(redis_url, api_token="writer") as http:
        refused(http.get("/v1/models", headers={"authorization": "Bearer"}), 401)


@pytest.mark.parametrize("origin", ["https://other.example", "null", "http://127.0.0.1:1", ""])
def test_foreign_pages_cannot_write(http, origin):
    refused(http.send_events("m", "s", {"y": 1}, {"origin": origin}), 403, "origin")
    ok(http.send_events("m", "s", {"y": 1}, {"origin": str(http.base_url).rstrip("/")}))


def test_only_known_host_names_are_answered(redis_url):
    with serving(redis_url, allowed_hosts="Gateway") as http:
        for host in ("localhost:8000", "[::1]:8000", "127.0.0.1", "gateway:8000"):
            ok(http.get("/v1/models", headers={"host": host}))
        for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example", "[", ""):
            refused(http.get("/v1/models", headers={"host": host}), 403, "BPTT_ALLOWED_HOSTS")


def test_redis_over_tls_with_a_password(tmp_path, caplog):
    certificate, key, port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port()
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([require("openssl"), *request.split(), *names], check=True, capture_output=True)
    config = tmp_path / "redis.conf"
    config.write_text(
        f"bind 127.0.0.1\nport 0\ntls-port {port}\ntls-cert-file {certificate}\ntls-key-file {key}\n"
        f"tls-auth-clients no\nrequirepass hunter/2\nsave ''\ndir {tmp_path}\n"
    )
    url = f"rediss://:hunter%2F2@127.0.0.1:{port}?ssl_ca_certs={certificate}"
    with subprocess.Popen([require("redis-server"), config], stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(connect(url).ping, 10, ignoring=redis.ConnectionError)
            with serving(url) as http, training(url):
                assert http.learn("m", "s", {"y": [1.5, 2.5]})["accepted"] == 2
            with serving(url.replace("hunter", "hunted")) as http:
                refused(http.get("/v1/models"), 503, "AuthenticationError")
        finally:
            server.kill()
    assert "hunte" not in caplog.text
