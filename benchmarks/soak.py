"""Feed a fleet of streams for a long time, and show whether memory levels off in every process.

python benchmarks/soak.py [--minutes 20] [--streams 10000]
"""

import argparse
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

from bptt_client import Client, UnavailableError

ROLES = {
    "redis": "unixsocket:",
    "gateway": "service.cli.gateway",
    "trainers": "ray::TrainerActor",
    "pool": "workers.pool",
}
COLUMNS = ["supervisor", *ROLES, "ray", "disk"]
MIB = 2**20


def memory_by_role(server: psutil.Process, data_dir: Path) -> Counter[str]:
    used = Counter(supervisor=server.memory_info().rss)
    with contextlib.suppress(FileNotFoundError):  # Redis is swapping its journal.
        used["disk"] = sum(file.stat().st_size for file in data_dir.rglob("*"))
    for process in server.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            title = " ".join(process.cmdline()[:4])
            if "aof-rewrite" not in title:  # A fork of Redis, which shares its pages.
                used[next((role for role, mark in ROLES.items() if mark in title), "ray")] += process.memory_info().rss
    return used


def soak(client: Client, server: psutil.Process, data_dir: Path, options: argparse.Namespace) -> None:
    rng = np.random.default_rng(0)
    names = np.repeat([f"s{index}" for index in range(options.streams)], options.steps)
    phases, levels = rng.uniform(0, 2 * np.pi, (options.streams, 1)), rng.uniform(1, 100, (options.streams, 1))
    print(f"{'minute':>7}{'steps':>9}{'events/s':>10}", *(f"{name:>10}" for name in COLUMNS), " (resident MiB)")
    samples, step, step_before = [], 0, 0
    began = before = time.monotonic()
    while len(samples) < options.samples:
        angles = 2 * np.pi * (step + np.arange(options.steps)) / 24 + phases
        values = levels * (3 + np.sin(angles) + 0.1 * rng.normal(size=angles.shape))
        client.send("soak", None, {"stream": names, "y": values.ravel()}, wait=True)
        client.forecast("soak", str(rng.choice(names)))
        step, now = step + options.steps, time.monotonic()
        if now - began >= 60 * options.minutes * (len(samples) + 1) / options.samples:
            samples.append(memory_by_role(server, data_dir))
            rate = (step - step_before) * options.streams / (now - before)
            sizes = (f"{samples[-1][name] / MIB:>10,.0f}" for name in COLUMNS)
            print(f"{(now - began) / 60:>7.1f}{step:>9,}{rate:>10,.0f}", *sizes, flush=True)
            step_before, before = step, now

    status = client.status("soak")
    assert status["events_processed"] == step * options.streams, status
    quarter = max(1, len(samples) // 4)
    earlier, later = samples[-2 * quarter : -quarter], samples[-quarter:]
    growth = (max(each[name] for each in later) / max(each[name] for each in earlier) for name in COLUMNS)
    print(f"{'last quarter over third':>26}", *(f"{ratio:>10.2f}" for ratio in growth))
    print(f"{status['events_processed']:,} events, skill {status['skill']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--streams", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=16, help="events of each stream in one request")
    parser.add_argument("--samples", type=int, default=20)
    options = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {name: value for name, value in os.environ.items() if not name.startswith("BPTT_")}
    with tempfile.TemporaryDirectory() as folder, Client(f"http://127.0.0.1:{port}") as client:
        command = [Path(sys.executable).with_name("bptt"), "serve", "--port", str(port), "--data-dir", folder]
        with subprocess.Popen(command, env=env) as server:
            try:
                while server.poll() is None:
                    with contextlib.suppress(UnavailableError):
                        client.send("warm-up", "s", {"y": np.arange(100.0)}, wait=True)
                        break
                soak(client, psutil.Process(server.pid), Path(folder), options)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
