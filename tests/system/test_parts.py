"""Pieces of the start that need no running service."""

import pytest

from service.cli.serve import environment_for
from service.settings import Settings
from workers import embedded_redis
from workers.folders import run_folder
from workers.pool import PoolOptions, plan_pool
from workers.supervisor import StartError


def test_an_old_redis_is_passed_over_for_a_valkey_installed_once(tmp_path, monkeypatch):
    old = tmp_path / "redis-server"
    old.write_text("#!/bin/sh\necho 'Redis server v=6.0.16 sha=0'\n")
    old.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    attempts = []

    async def install(package, prefix):
        attempts.append(prefix)
        prefix.mkdir(exist_ok=True)
        if len(attempts) == 1:
            raise RuntimeError("cut off\nhalfway")

    monkeypatch.setattr(embedded_redis, "install_from_conda_forge", install)
    with pytest.raises(StartError, match=r"cut off halfway.*--redis-url"):
        embedded_redis.find_server()
    assert embedded_redis.find_server() == embedded_redis.find_server() == str(attempts[0] / "bin/valkey-server")
    assert len(attempts) == 2


def test_a_start_leaves_a_running_services_folder_alone():
    with run_folder() as running, run_folder() as other:
        assert running.is_dir() and running != other


def test_the_gateway_gets_the_supervisors_settings(monkeypatch):
    settings = Settings(api_token="a=b,c", allowed_hosts=["a", "b"], max_body_bytes="3MiB", lease_seconds=1.5)
    for name, value in environment_for(settings).items():
        monkeypatch.setenv(name, value)
    assert Settings().model_dump() == settings.model_dump()


@pytest.mark.parametrize(
    ("cores", "asked", "plan"),
    [
        (1, {}, (1, 1, 1)),
        (2, {}, (1, 1, 2)),
        (8, {}, (4, 4, 2)),
        (64, {}, (8, 8, 8)),
        (2, {"size": 3}, (3, 3, 1)),
        (4, {"cpus_each": 1}, (4, 4, 1)),
        (8, {"ray_address": "auto"}, (4, 32, 1)),
        (8, {"ray_address": "auto", "size": 2}, (2, 2, 1)),
        (8, {"ray_address": "auto", "size": 2, "most_size": 5, "cpus_each": 4}, (2, 5, 4)),
    ],
)
def test_trainers_share_the_cores_or_ask_a_cluster_for_them(cores, asked, plan):
    assert plan_pool(cores, PoolOptions("redis://127.0.0.1", {}, **asked)) == plan
