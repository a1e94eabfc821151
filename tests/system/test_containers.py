"""A read-only file system, a uid without a name or a home, and the variables that Kubernetes injects."""

import os
import resource
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from bptt_client import Client
from service.settings import Settings
from tests.support.containers import read_only
from tests.support.processes import require
from tests.support.redis_servers import running_redis
from tests.support.series import wave
from tests.support.service import BPTT, Service, environment
from workers import container

SERVICE_LINKS = {
    "BPTT_SERVICE_HOST": "127.0.0.9",
    "BPTT_SERVICE_PORT": "80",
    "BPTT_PORT": "tcp://127.0.0.9:80",
    "BPTT_PORT_80_TCP": "tcp://127.0.0.9:80",
    "BPTT_PORT_80_TCP_ADDR": "127.0.0.9",
    "BPTT_PORT_80_TCP_PORT": "80",
    "BPTT_PORT_80_TCP_PROTO": "tcp",
    "BPTT_RAY_PORT": "tcp://127.0.0.10:6380",
    "BPTT_REDIS_PORT": "tcp://127.0.0.11:6379",
}


def test_the_service_learns_in_a_locked_down_pod(tmp_path):
    with tempfile.TemporaryDirectory(prefix="t", dir="/tmp") as scratch:
        few_files = [require("prlimit", "util-linux"), "--nofile=256:"]
        env = SERVICE_LINKS | {"TMPDIR": scratch, "XDG_CACHE_HOME": ""}
        with Service(tmp_path, env=env, prefix=[*few_files, *read_only(tmp_path, scratch)]) as service:
            client = Client(service.url)
            client.send("m", "s", {"y": wave(300)}, wait=True)
            assert 5 < client.forecast("m", "s")["columns"]["y"]["median"][0] < 15
            for role in ("gateway", "raylet", "gcs"):
                assert service.find(role)[0].rlimit(resource.RLIMIT_NOFILE)[0] > 256
            assert "Traceback" not in service.log and "Restarting" not in service.log


def test_a_gateway_needs_nowhere_to_write(tmp_path):
    with running_redis() as server:
        env = {"BPTT_REDIS_URL": server.url, "XDG_CACHE_HOME": ""}
        with Service(tmp_path, command="gateway", env=env, prefix=read_only(), ready="/healthz") as gateway:
            rows = {"time": ["2024-01-01T00:00Z", "2024-01-01T01:00Z"], "y": [1, 2]}
            assert gateway.http.post("/v1/models/m/streams/s/events", json=rows).status_code == 202


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["serve"], "no home folder"),
        (["serve", "--data-dir", "/data"], "Read-only file system"),
        (["workers", "--redis-url", "unix:///nowhere"], "mount one at /tmp"),
        (["ray-head"], "RAY_AUTH_TOKEN"),
    ],
)
def test_what_a_pod_lacks_is_named(arguments, cause):
    env = environment(**SERVICE_LINKS, XDG_DATA_HOME="")
    result = subprocess.run([*read_only(), BPTT, *arguments], env=env, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and cause in result.stderr


@pytest.mark.parametrize("limit", ["1073741824\n", "max\n", "9223372036854771712\n"])
def test_redis_gets_half_of_what_the_container_may_use(tmp_path, monkeypatch, limit):
    (tmp_path / "limit").write_text(limit)
    monkeypatch.setattr(container, "MEMORY_LIMIT_FILES", [tmp_path / "absent", tmp_path / "limit"])
    expected = 2**30 if limit.startswith("1") else psutil.virtual_memory().total
    assert Settings().redis_max_bytes == expected // 2


def test_the_stand_in_for_a_cache_is_kept_between_starts_unless_others_can_write_to_it(tmp_path, monkeypatch):
    def chosen():
        monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null/cache")
        container.ensure_writable_cache()
        return Path(os.environ["XDG_CACHE_HOME"])

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    usual = chosen()
    assert usual.parent == tmp_path and chosen() == usual
    usual.chmod(0o777)
    assert chosen() != usual
