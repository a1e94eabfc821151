"""Seeded faults under load. For a long run:

BPTT_TEST_FAULTS=1000 BPTT_TEST_SEED=1 pytest -s tests/system/test_faults.py
"""

import os
import random
import time

from bptt_client import Client
from tests.support.faults import FAULTS, LEASE_SECONDS
from tests.support.load import LATE, LIGHT, Load
from tests.support.processes import require, wait_until
from tests.support.series import assert_twins
from tests.support.service import Service, is_running

# Each of these costs a whole start. A short run has the last; other tests kill the supervisor and lose a raylet.
RESTARTING = ["kill_supervisor", "kill_everything", "kill_pool", "kill_raylet", "kill_gcs"]
SHORT_RUN = sorted(set(FAULTS) - set(RESTARTING[:-1]))
CHEAP_FAULT_WEIGHT = 6
HEALING_SECONDS = 120


def plan(rng):
    if count := int(os.environ.get("BPTT_TEST_FAULTS", 0)):
        return rng.choices(list(FAULTS), [1 if name in RESTARTING else CHEAP_FAULT_WEIGHT for name in FAULTS], k=count)
    return rng.sample(SHORT_RUN, len(SHORT_RUN))


def wait_until_healed(service, client, workers):
    """Until the pool is whole, and each model has processed events that it was sent after this call."""
    marks = {model: client.status(model)["events_accepted"] for model in ("lone", "fleet", LATE)}
    for model in marks:
        wait_until(lambda name=model: client.status(name)["events_processed"] > marks[name], HEALING_SECONDS, pause=0.2)
    wait_until(lambda: len(service.find("trainer")) == workers, HEALING_SECONDS)


def test_every_acknowledged_event_is_consumed_once_whatever_fails(tmp_path):
    require("redis-server")
    seed = int(os.environ.get("BPTT_TEST_SEED", 0))
    rng = random.Random(seed)
    workers = 2 if "BPTT_TEST_FAULTS" in os.environ else 1
    with Service(tmp_path, "--workers", workers, env={"BPTT_LEASE_SECONDS": LEASE_SECONDS}) as service:
        client = Client(service.url)
        targets = [
            (service.url, "lone", ["s"]),
            (service.url, "fleet", [f"a{index}" for index in range(8)]),
            (service.url, "fleet", [f"b{index}" for index in range(3)]),
            (service.url, LATE, ["a", "b", "c"]),
        ]
        client.create("lone", **LIGHT)
        client.create("twin", **LIGHT)
        client.create("fleet", shards=2, **LIGHT)
        client.create(LATE, shards=2, interval="1h", **LIGHT)
        with Load(targets, seed) as load:
            for name in plan(rng):
                time.sleep(rng.uniform(0.1, 0.5))
                began = time.monotonic()
                FAULTS[name](service, rng)
                wait_until_healed(service, client, workers)
                print(f"{name}: healed after {time.monotonic() - began:.1f} s", flush=True)
        load.assert_consumed_once(client)
        client.send("twin", "s", {"y": load.sent["lone"]["s"]}, wait=True)
        assert_twins(client, "lone", "twin")

        family = service.family()
        assert service.stop() == 0
        wait_until(lambda: not any(map(is_running, family)), seconds=20)
