"""Three hosts: one with Redis over TLS, the Ray head and a gateway; two with trainers, one of them with a gateway."""

import contextlib
import subprocess
from pathlib import Path

import pytest

from bptt_client import Client
from tests.support.load import LIGHT, Load
from tests.support.namespaces import Trace, network
from tests.support.processes import require, run, wait_until
from tests.support.series import assert_twins
from tests.support.service import Command, await_trainers, is_running

PASSWORD, API_TOKEN, RAY_TOKEN = "redis-secret", "api-secret", "ray-secret"
MODELS = [f"m{index}" for index in range(2)]
# So that Ray gives a silent node up in seconds, and the node has to join anew.
IMPATIENT_RAY = {
    "RAY_health_check_initial_delay_ms": 0,
    "RAY_health_check_period_ms": 500,
    "RAY_health_check_timeout_ms": 1500,
    "RAY_health_check_failure_threshold": 3,
}


@contextlib.contextmanager
def redis_over_tls(folder, host):
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    subject = ["-subj", "/CN=redis", "-addext", f"subjectAltName=IP:{host.address}"]
    run(
        require("openssl"),
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-keyout",
        key,
        "-out",
        certificate,
        *subject,
    )
    (folder / "redis.conf").write_text(
        f"port 0\ntls-port 6379\nbind {host.address}\ntls-cert-file {certificate}\ntls-key-file {key}\n"
        f"tls-auth-clients no\nrequirepass {PASSWORD}\nsave ''\nappendonly yes\nappendfsync always\n"
    )
    with subprocess.Popen([require("redis-server"), "redis.conf"], cwd=folder, stdout=subprocess.DEVNULL) as server:
        try:
            yield f"rediss://:{PASSWORD}@{host.address}:6379?ssl_ca_certs={certificate}"
        finally:
            server.kill()


@pytest.mark.as_root
def test_models_leave_a_node_that_is_cut_off_and_return_with_it(tmp_path):
    require("nft", "nftables")
    traces = [Trace(tmp_path / name) for name in ("member.trace", "head.trace")]
    with contextlib.ExitStack() as stack:
        hub, near, far = stack.enter_context(network(3))
        stack.enter_context(hub.entered())  # New threads and processes start there too.
        redis_url = stack.enter_context(redis_over_tls(tmp_path, hub))
        secrets = {"BPTT_API_TOKEN": API_TOKEN, "RAY_AUTH_TOKEN": RAY_TOKEN, "BPTT_REDIS_URL": redis_url}
        env = {"BPTT_LEASE_SECONDS": 3} | secrets | IMPATIENT_RAY

        def start(host, *arguments, trace=None):
            prefix = (*host.prefix, *(trace.prefix if trace else ()))
            return stack.enter_context(Command(tmp_path, *arguments, env=env, prefix=prefix))

        joining = ["workers", "--workers", 1, "--ray-address", f"{hub.address}:6380"]
        commands = [
            start(far, *joining, trace=traces[0]),
            start(near, *joining),
            start(hub, "ray-head", "--host", hub.address, trace=traces[1]),
            *(start(host, "gateway", "--host", "0.0.0.0", "--redis-url", redis_url) for host in (hub, near)),
        ]
        urls = [f"http://{host.address}:8000" for host in (hub, near)]
        clients = [Client(url, token=API_TOKEN) for url in urls]
        for url in urls:
            await_trainers(url, 2, API_TOKEN)
        for model in MODELS:
            clients[0].create(model, **LIGHT)

        def trainers():
            return {model["trainer"] for model in clients[0].models()} - {None, ""}

        def deaths():
            """How often Ray has given a node up."""
            (head,) = commands[2].find("gcs")
            return Path(head.cwd(), "ray/session_latest/logs/gcs_server.out").read_text().count("health check failed")

        def all_advance():
            marks = {model["name"]: model["events_accepted"] for model in clients[0].models()}
            wait_until(lambda: all(model["events_processed"] > marks[model["name"]] for model in clients[1].models()))

        with Load([(urls[index % 2], model, ["s"]) for index, model in enumerate(MODELS)], token=API_TOKEN) as load:
            wait_until(lambda: len(trainers()) == 2)
            all_advance()
            for process in [process for command in commands for process in command.family()]:
                assert "secret" not in " ".join(process.cmdline())

            (stranded,) = commands[0].find("trainer")
            deaths_before = deaths()
            with far.cut_off():
                wait_until(lambda: len(trainers()) == 1)
                all_advance()
                wait_until(lambda: deaths() > deaths_before)
            wait_until(lambda: not is_running(stranded), 90)
            await_trainers(urls[0], 2, API_TOKEN)
            wait_until(lambda: len(trainers()) == 2)
            all_advance()

        load.assert_consumed_once(clients[1])
        for model in MODELS:
            clients[0].create(f"{model}-twin", **LIGHT)
            clients[0].send(f"{model}-twin", "s", {"y": load.sent[model]["s"]}, wait=True)
            assert_twins(clients[1], model, f"{model}-twin")
        assert not any("secret" in command.log for command in commands)

    addressed = set.union(*(trace.addresses() for trace in traces))
    beyond = {str(address) for address in addressed if not (address.is_loopback or address.is_unspecified)}
    assert beyond <= {hub.address, near.address, far.address}
