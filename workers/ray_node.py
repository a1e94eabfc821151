"""Start a Ray node that talks to its own cluster and to nobody else.

`ray.init` and `ray start` both run an API server that probes cloud metadata addresses, even with the
dashboard and usage reports off, and no option stops it. So nodes are built here from Ray's own `Node`
class, less that server; this is why Ray is held to one minor version.

Ray reads its settings as it is imported: call one `prepare_*` function first, then `start`.
"""

import logging
import os
import secrets
import shutil
import socket
import threading
import time
from pathlib import Path
from typing import Any

import psutil

log = logging.getLogger(__name__)

OBJECT_STORE_BYTES = 80 * 2**20
"""Ray's minimum: only weights travel through Ray, and what does not fit goes by the disk."""


def prepare_driver() -> None:
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    # Trainers are imported by name on each node, so no bytecode travels.
    os.environ.setdefault("RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL", "minor")
    os.environ.update(
        # On Linux too, this keeps Ray from guessing its own address by looking up the route to a public one.
        # A node that is given its address still joins a cluster.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO="0",  # Trainers choose their device; Ray must not hide GPUs from them.
        RAY_DISABLE_DOCKER_CPU_WARNING="1",
        RAY_ROTATION_MAX_BYTES=str(16 * 2**20),
        RAY_raylet_liveness_self_check_interval_ms="2000",  # How soon a node that was given up notices, and rejoins.
        RAY_worker_niceness="0",  # At Ray's 15, any other busy program starves the trainers.
        RAY_process_group_cleanup_enabled="0",  # Workers stay in the supervisor's process group, and end with it.
    )


def prepare_private() -> dict[str, Any]:
    """A cluster of one node, on loopback and under a token that nobody else has."""
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]  # They describe some other cluster.
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    prepare_driver()
    return {"node_ip_address": "127.0.0.1"}


def prepare_head(address: str, port: int) -> dict[str, Any]:
    prepare_driver()
    return {"node_ip_address": address, "gcs_server_port": port}


def prepare_member(head_address: str) -> dict[str, Any]:
    """One more node for the cluster whose head is at `host:port`."""
    host, _, port = head_address.rpartition(":")
    with socket.socket() as connection:
        connection.settimeout(5)
        connection.connect((host, int(port)))
        own, head = connection.getsockname()[0], connection.getpeername()[0]
    prepare_driver()
    return {"node_ip_address": own, "gcs_address": f"{head}:{port}"}


def count_cores() -> int:
    """The cores that this process may use, within a container's quota."""
    from ray._private.utils import get_num_cpus

    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    return max(1, min(int(get_num_cpus()), allowed))


def start(addresses: dict[str, Any], cpus: int, memory_bytes: int = 0) -> Any:
    """Start the node in the working directory. If any process of it ends, so does this one."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class QuietNode(Node):
        def start_api_server(self, **_: Any) -> None:
            pass

    folder = Path("ray").absolute()
    shutil.rmtree(folder, ignore_errors=True)
    parameters = RayParams(
        num_cpus=cpus,
        memory=memory_bytes or None,
        num_gpus=0,
        resources={"TPU": 0},  # Counting TPUs would ask a metadata address about them.
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        temp_dir=str(folder),
        **addresses,
    )
    logging.getLogger("ray").setLevel(logging.ERROR)
    node = QuietNode(parameters, head="gcs_address" not in addresses, shutdown_at_exit=False, spawn_reaper=False)
    threading.Thread(target=_share_fate, args=(node,), daemon=True).start()
    return node


def _share_fate(node: Any) -> None:
    while not (dead := node.dead_processes()):
        time.sleep(0.2)
    log.error("Ray's %s has ended.", dead[0][0])
    os._exit(1)  # The main thread may be waiting on what has ended, and so would Ray's exit hooks.
