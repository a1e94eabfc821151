"""One model on several trainers: its speed, what each part of the service spends on an event, and its error.

python -m benchmarks.shards speed
python -m benchmarks.shards error --data FOLDER
"""

import argparse
import csv
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.throughput import arrow_bodies, daily_cycles, upload_seconds
from bptt_client import Client
from tests.support.service import Service, await_trainers

ROLES = "trainer", "merger", "gateway", "redis", "raylet"
ROUNDS = 3
M4_HORIZON, M4_LONGEST = 48, 960


def pool(folder: str, trainers: int) -> Service:
    return Service(folder, "--workers", trainers, env={"BPTT_WORKER_CPUS": 1})


def cpu_seconds(service: Service) -> Counter[str]:
    return Counter({role: sum(sum(each.cpu_times()[:2]) for each in service.find(role)) for role in ROLES})


def events_a_second(shards: int, streams: int, steps: int, steps_a_body: int) -> float:
    """Default streams. Each trainer computes on one thread. Live events are waited for, so that each is committed."""
    values, rates = daily_cycles(streams, steps), []
    bodies = arrow_bodies(values, steps_a_body)
    with tempfile.TemporaryDirectory() as folder, pool(folder, shards) as service, Client(service.url) as client:
        await_trainers(service.url, shards)
        client.create("m", shards=shards)
        upload_seconds(service, "m", bodies[:1])
        before = cpu_seconds(service)
        for part in np.array_split(np.arange(1, len(bodies)), ROUNDS):
            seconds = upload_seconds(service, "m", [bodies[index] for index in part], wait_for_each=steps_a_body == 1)
            rates.append(len(part) * streams * steps_a_body / seconds)
        spent = cpu_seconds(service) - before
    events = (len(bodies) - 1) * streams * steps_a_body
    costs = ", ".join(f"{role} {spent[role] / events * 1e6:.2f}" for role in ROLES)
    print(f"  {shards} shards: {median(rates):,.0f} events/s; us of CPU an event: {costs}")
    return median(rates)


def speed() -> None:
    for name, shape in {"backfill": (2048, 1280, 128), "live": (16_000, 100, 1)}.items():
        print(f"{name}, {shape[0]:,} streams:")
        one, two = (events_a_second(shards, *shape) for shards in (1, 2))
        print(f"  two shards over one: {two / one:.2f}")


def error(data: Path) -> None:
    """M4 Hourly, with a trainer for each shard, so that all learn at once."""

    def panel(part: str) -> dict[str, np.ndarray]:
        with (data / f"forecast/M4-Hourly-{part}.csv").open() as file:
            return {row[0]: np.array([float(cell) for cell in row[1:] if cell]) for row in list(csv.reader(file))[1:]}

    past, future = panel("train"), panel("test")
    for shards in (1, 2, 8):
        with tempfile.TemporaryDirectory() as folder, pool(folder, shards) as service, Client(service.url) as client:
            await_trainers(service.url, shards)
            client.create("m4", horizon=M4_HORIZON, seasons=[24, 168], shards=shards)
            for back in range(M4_LONGEST, 0, -M4_HORIZON):
                parts = [y[max(0, len(y) - back) : max(0, len(y) - back + M4_HORIZON)] for y in past.values()]
                names = np.repeat(list(past), list(map(len, parts)))
                client.send("m4", None, {"stream": names.tolist(), "y": np.concatenate(parts).tolist()}, wait=True)
            guesses = np.array([client.forecast("m4", name)["columns"]["y"]["median"] for name in future])
            trainers = len(client.status("m4")["trainers"])
        truth = np.array(list(future.values()))
        smape = np.mean(200 * np.abs(guesses - truth) / (np.abs(guesses) + np.abs(truth)))
        print(f"{shards} shards on {trainers} trainers: sMAPE {smape:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["speed", "error"])
    parser.add_argument("--data", type=Path)
    arguments = parser.parse_args()
    if arguments.name == "speed":
        speed()
    else:
        error(arguments.data)
