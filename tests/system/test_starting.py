"""What `bptt serve` promises about starting and stopping."""

import re
import signal
import socket
import stat

import psutil
import pytest

from bptt_client import Client
from tests.support.load import LIGHT
from tests.support.namespaces import Trace, network
from tests.support.processes import free_port, require, wait_until
from tests.support.series import wave
from tests.support.service import Service, bptt, is_running

TOKEN = "a-secret-for-this-test"


def assert_all_end(processes):
    assert len(processes) >= 8
    wait_until(lambda: not any(map(is_running, processes)), seconds=20)


@pytest.mark.as_root
def test_nothing_is_addressed_beyond_loopback(tmp_path):
    """The host has an address that Ray would prefer to loopback, and no route by which a probe could leave."""
    trace = Trace(tmp_path / "trace")
    with network(1) as (host,), host.entered(), Service(tmp_path, prefix=trace.prefix) as service:
        Client(service.url).send("m", "s", {"y": wave(100)}, wait=True)
        assert not any("dashboard.py" in " ".join(process.cmdline()) for process in service.family())
        service.family()[1].terminate()
        assert service.process.wait(30) == 0
    assert {address for address in trace.addresses() if not address.is_loopback} == set()


def test_a_life_of_crashes_in_an_awkward_place(tmp_path):
    """One data folder through every way of stopping, since each start is costly."""
    require("redis-server")
    for name in ("service", "workers", "ray"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a stray module was imported')")
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    data_dir = tmp_path / ('a long name with spaces, é and "quotes" ' * 4)

    with Service(tmp_path, data_dir=data_dir, env={"BPTT_API_TOKEN_FILE": "token"}) as service:
        client = Client(service.url, token=TOKEN)
        assert service.http.get("/v1/models").status_code == 401
        client.create("m", **LIGHT)
        client.send("m", "s", {"y": wave(300)}, wait=True)
        forecast = client.forecast("m", "s")

        assert stat.S_IMODE(data_dir.stat().st_mode) == 0o700
        assert stat.S_IMODE(service.run_folder.stat().st_mode) == 0o700
        ray_token = service.find("raylet")[0].environ()["RAY_AUTH_TOKEN"]
        for process in service.family():
            assert process.nice() == psutil.Process().nice()
            assert not any(secret in " ".join(process.cmdline()) for secret in (TOKEN, ray_token))
            listening = [each for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
            assert all(each.laddr.ip.endswith("127.0.0.1") for each in listening)

        second = bptt("serve", "--data-dir", data_dir, "--port", free_port())
        assert second.returncode == 1
        assert re.fullmatch(r"bptt: Another bptt is using .*--data-dir\.\n", second.stderr)

        # A power cut: everything dies, and the journal ends in half a command and zeros.
        abandoned = service.run_folder
        service.kill()
        with max(data_dir.glob("redis/appendonlydir/*.incr.aof")).open("ab") as journal:
            journal.write(b"*3\r\n$3\r\nSET\r\n$4\r\nha" + bytes(5000))
        service.start()
        assert client.forecast("m", "s") == forecast
        assert not abandoned.exists()

        client.send("m", "s", {"y": wave(10)})
        family = service.family()
        service.process.kill()
        service.start()
        assert_all_end(family)
        assert client.wait("m")["events_processed"] == 310

        family, folder = service.family(), service.run_folder
        assert service.stop(signal.SIGINT) == 0
        assert_all_end(family)
        assert not folder.exists()
        assert TOKEN not in service.log and "Traceback" not in service.log


def test_a_taken_port_gets_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        result = bptt("serve", "--port", port, "--data-dir", tmp_path)
    assert (result.returncode, result.stderr) == (
        1,
        f"bptt: Port {port} is taken. Stop what is using it, or choose another --port.\n",
    )


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        (["serve", "--host", "0.0.0.0"], {}, "BPTT_API_TOKEN"),
        (["gateway", "--host", "::"], {"BPTT_REDIS_URL": "unix:///nowhere"}, "BPTT_API_TOKEN"),
        (["serve"], {"BPTT_READ_TOKEN": TOKEN}, "BPTT_API_TOKEN"),
        (["serve"], {"BPTT_API_TOKEN": f"{TOKEN} é"}, "BPTT_API_TOKEN: a token is"),
        (["serve"], {"BPTT_API_TOKEN_FILE": "/nowhere"}, "/nowhere"),
        (["serve"], {"BPTT_MAX_BODY_BYTES": "lots"}, "BPTT_MAX_BODY_BYTES"),
        (["serve"], {"BPTT_REDIS_URL": f":{TOKEN}@localhost"}, "redis://"),
        (["serve"], {"BPTT_REDIS_URL": f"redis://:{TOKEN}/+@localhost"}, "%-encoded"),
        (["serve", "--device", "gpu"], {}, "--device"),
        (["workers", "--device", "cuda:99"], {"BPTT_REDIS_URL": "unix:///nowhere"}, "'cuda:99' does not work here"),
        (["serve", "--port", "99999"], {}, "--port"),
        (["serve", "--data-dir", "/dev/null/data"], {}, "--data-dir"),
        (["serve", "--prot", "1"], {}, "--port"),
        (["workers"], {}, "BPTT_REDIS_URL"),
        (["workers", "--ray-address", "ray://localhost:1"], {}, "host:port"),
        (["ray-head"], {}, "RAY_AUTH_TOKEN"),
    ],
)
def test_a_refusal_to_start_is_one_line_without_secrets(tmp_path, arguments, env, cause):
    result = bptt(*arguments, env={"HOME": tmp_path, "BPTT_DATA_DIR": tmp_path} | env)
    assert result.returncode in (1, 2)
    assert result.stderr.count("\n") == 1 and cause in result.stderr and TOKEN not in result.stderr


def test_help_loads_nothing_heavy():
    result = bptt("--help", env={"PYTHONPROFILEIMPORTTIME": 1})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and "serve" in result.stdout
    assert not imported & {"numpy", "pydantic", "httpx", "ray", "torch", "polars"}
