"""Trainers on a Ray cluster that someone else started, and what the operator is told when one is killed or hangs."""

import contextlib
import os
import sys
import tempfile

import pytest

from bptt_client import Client
from tests.support import ray_member
from tests.support.load import LIGHT, Load
from tests.support.namespaces import network
from tests.support.processes import free_port, run, wait_until
from tests.support.redis_servers import running_redis
from tests.support.series import wave
from tests.support.service import START_SECONDS, Command, Service, await_trainers, environment
from tests.system.test_cluster import redis_over_tls

HANGING_CELL = "import time\ndef make(input_size, hidden_size): time.sleep(3600)"
# It keeps a trainer busy, and leaves the cores to the others.
DAWDLING_CELL = """
import time, torch
class make(torch.nn.GRU):
    def forward(self, inputs, state=None):
        time.sleep(0.1)
        return super().forward(inputs, state)
"""
PRINT_DEMAND = """
import sys
from ray._raylet import GcsClient
from ray.autoscaler.v2.sdk import get_cluster_resource_state
for pending in get_cluster_resource_state(GcsClient(sys.argv[1])).pending_resource_requests:
    print(pending.count, sorted(pending.request.resources_bundle.items()))
"""


def install_cell(folder, name, source):
    """Returns the variables by which the service finds it."""
    (package := folder / f"{name}-1.0.dist-info").mkdir()
    (package / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(f"[bptt.cells]\n{name} = {name}:make\n")
    (folder / f"{name}.py").write_text(source)
    return {"PYTHONPATH": os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])}


@pytest.mark.as_root
def test_shards_spread_ask_for_more_and_outlast_their_merger_and_a_node(tmp_path):
    with contextlib.ExitStack() as stack:
        hub, *hosts = stack.enter_context(network(3))
        stack.enter_context(hub.entered())
        head, short_folder = f"{hub.address}:6380", stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        env = {"RAY_AUTH_TOKEN": "ray-secret", "RAY_AUTH_MODE": "token", "BPTT_LEASE_SECONDS": 3}
        env |= install_cell(tmp_path, "dawdling", DAWDLING_CELL)
        env["BPTT_REDIS_URL"] = stack.enter_context(redis_over_tls(tmp_path, hub))

        def start(host, *arguments, more=None, **options):
            command = Command(tmp_path, *arguments, env=env | (more or {}), prefix=host.prefix, **options)
            return stack.enter_context(command)

        start(hub, "gateway")
        head_node = start(hub, "ray-head", "--host", hub.address)
        wait_until(lambda: head_node.find("raylet"), START_SECONDS)
        nodes = [start(host, ray_member.__file__, head, short_folder, program=sys.executable) for host in hosts]
        growing = {"RAY_ADDRESS": head, "BPTT_MAX_WORKERS": 3}
        pool = start(hub, "workers", "--workers", 2, "--ray-address", "auto", more=growing)
        client = Client("http://127.0.0.1:8000")
        await_trainers(client.url, 2)

        client.create("m", shards=2, **LIGHT)
        client.create("backfill", shards=3, horizon=1, network={"cell": "dawdling", "hidden_size": 4})
        sequences = {"stream": sorted("abc" * 1000), "y": wave(3000)}
        client.send("backfill", None, sequences, end_sequence=True, epochs=1000)
        wait_until(lambda: "1 CPUs, where 0 of the cluster's 2 are free" in pool.log, START_SECONDS)
        assert [len(node.find("trainer")) for node in nodes] == [1, 1]
        wait_until(lambda: len(client.status("backfill")["trainers"]) == 2)
        demand = run(sys.executable, "-c", PRINT_DEMAND, head, env=environment(**env))
        assert demand.startswith("1 [('CPU', 1.0), ('memory', ")
        client.delete("backfill")

        def advance():
            mark = client.status("m")["events_accepted"]
            wait_until(lambda: client.status("m")["events_processed"] > mark)

        def mergers():
            return [(merger, node) for node in nodes for merger in node.find("merger")]

        with Load([(client.url, "m", list("abcdef"))]) as load:
            advance()
            ((first, _),) = wait_until(mergers)
            first.kill()
            ((_, node),) = wait_until(lambda: [found for found in mergers() if found[0] != first])
            advance()
            node.kill()
            advance()
        load.assert_consumed_once(client)


def test_the_log_says_why_ray_killed_a_trainer(tmp_path):
    env = {"RAY_AUTH_TOKEN": "ray-secret", "RAY_memory_usage_threshold": 0.001}
    with running_redis() as server, Command(tmp_path, "ray-head", "--port", port := free_port(), env=env):
        workers = "workers", "--workers", 1, "--ray-address", f"127.0.0.1:{port}", "--redis-url", server.url
        with Command(tmp_path, *workers, env=env) as starved:
            wait_until(lambda: "Replacing a trainer" in starved.log, START_SECONDS)
            assert "low on memory" in starved.log and "BPTT_CACHE_BYTES" in starved.log


def test_a_trainer_that_hangs_is_replaced(tmp_path):
    env = install_cell(tmp_path, "hanging", HANGING_CELL) | {"BPTT_STALL_SECONDS": 3}
    with Service(tmp_path, "--workers", 1, env=env) as service, Client(service.url) as client:
        client.create("hanging", network={"cell": "hanging"})
        client.send("hanging", "s", {"y": wave(5)})
        wait_until(lambda: "Replacing a trainer that is stuck" in service.log, START_SECONDS)
        client.delete("hanging")
        assert client.send("sound", "s", {"y": wave(5)}, wait=True).accepted == 5
