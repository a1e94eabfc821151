import subprocess
import tempfile

import pytest
import redis
from hypothesis import HealthCheck, settings

from tests.support.processes import require, wait_until
from tests.support.service import Service

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def redis_socket():
    # Not tmp_path: a socket's path has room for about 100 bytes.
    with tempfile.TemporaryDirectory(prefix="bptt-test-") as folder:
        path = f"{folder}/redis.sock"
        options = ["--port", "0", "--unixsocket", path, "--save", "", "--dir", folder]
        with subprocess.Popen([require("redis-server"), *options], stdout=subprocess.DEVNULL) as server:
            try:
                with redis.Redis.from_url(f"unix://{path}") as client:
                    wait_until(client.ping, ignoring=redis.ConnectionError)
                yield path
            finally:
                server.kill()


@pytest.fixture
def redis_url(redis_socket):
    """A real, empty Redis with no memory limit."""
    url = f"unix://{redis_socket}"
    with redis.Redis.from_url(url) as client:
        client.config_set("maxmemory", 0)
        client.flushall()
    return url


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """One real `bptt serve` for all tests, with `.url` and `.http`. Give each test's models names of their own."""
    require("redis-server")
    with Service(tmp_path_factory.mktemp("service")) as running:
        yield running
