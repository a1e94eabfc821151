import gc
import os
import tempfile
from types import SimpleNamespace
from unittest import mock

import pytest
import redis
from hypothesis import HealthCheck, settings

from tests.service.harness import serving
from tests.support.namespaces import rerun_as_own_root
from tests.support.processes import require
from tests.support.programs import put_on_path
from tests.support.redis_servers import running_redis, started
from tests.workers.harness import training

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "as_root: makes namespaces or mounts; other users run it in a user namespace")
    put_on_path()
    # The tests' own Redis keeps no journal. This is for gateways in this process; commands do not inherit it.
    os.environ["BPTT_ACCEPT_DATA_LOSS"] = "true"
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Spinning threads would take the other processes' cores.


def pytest_collection_modifyitems(items):
    """The longest go first, so that no process is left alone with one at the end."""
    items.sort(key=lambda item: item.path.parent.name != "system")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks all of torch, and all the tests.


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if pyfuncitem.get_closest_marker("as_root") and os.geteuid():
        rerun_as_own_root(pyfuncitem)
        return True
    return None


@pytest.fixture(scope="module", autouse=True)
def garbage_stays_with_its_file():
    """Or a socket that one file left open would warn in another's test, where warnings may be errors."""
    yield
    gc.collect()


@pytest.fixture(scope="module")
def rare_audits():
    """For files that look at neither skill nor calibration. Audits are most of a young stream's cost."""
    with mock.patch.multiple("bptt_engine.models.forecaster.auditor", LEAST_STRIDE=60, USUAL_STRIDE=60):
        yield


@pytest.fixture(scope="session")
def redis_socket():
    # Not tmp_path: a socket's path has room for about 100 bytes.
    with tempfile.TemporaryDirectory(prefix="bptt-test-") as folder:
        path = f"{folder}/redis.sock"
        options = ["--port", "0", "--unixsocket", path, "--save", "", "--dir", folder]
        with started([require("redis-server"), *options], f"unix://{path}"):
            yield path


@pytest.fixture
def redis_url(redis_socket):
    """A real, empty Redis with no memory limit."""
    url = f"unix://{redis_socket}"
    with redis.Redis.from_url(url) as client:
        client.config_set("maxmemory", 0)
        client.flushall()
    return url


@pytest.fixture(scope="module")
def service():
    """A gateway and a trainer in this process, on a Redis of their own. Give each test's models names of their own."""
    with (
        running_redis(appendonly="no", maxmemory="4gb") as store,
        serving(store.url) as http,
        training(store.url, make_engine=None),
    ):
        port = http.base_url.port
        yield SimpleNamespace(http=http, port=port, url=f"http://127.0.0.1:{port}", redis_url=store.url)
