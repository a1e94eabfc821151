"""What a trainer makes of the real engine's rebuilds and of its device's errors."""

import pytest

from bptt_engine.engine import Engine
from bptt_engine.errors import DeviceError
from bptt_engine.results import Results
from tests.workers.world import World, hourly
from workers.commit_timer import CommitTimer
from workers.pace import REBUILT_STEPS_AT_ONCE
from workers.store.progress import Fate, fates
from workers.suspects import STRIKES

STEPS = 3 * REBUILT_STEPS_AT_ONCE
WRONG = hourly(STEPS - 3, STEPS)


@pytest.fixture
def world(redis_url):
    """A level stream whose last rows are far too high."""
    world = World(redis_url, {"history_steps": STEPS, "training": {"window_steps": 32}})
    world.send({"s": hourly(0, STEPS - 3)}, value=1.0)
    world.send({"s": WRONG}, value=100.0)
    world.drain()
    assert max(anomaly_scores(world)) > 0.5
    return world


def anomaly_scores(world):
    model = world.store.catalog.open("m")
    return Results(model.spec, model.files).scores(0, None, len(WRONG))["anomaly_score"]


def is_rebuilding(world):
    """As far as is committed."""
    model = world.store.catalog.open("m")
    return Engine(model.spec, model.files).rebuilding


def commit_a_short_slice(world):
    world.work(1e-9)
    world.trainer.commit()


def test_a_waited_correction_is_answered_only_after_its_rebuild(world):
    ticket, commits_while_rebuilding = world.send({"s": WRONG}, value=1.0, awaited=True), 0
    while fates(world.store.client, [ticket]) == [Fate.PENDING]:
        commit_a_short_slice(world)
        commits_while_rebuilding += is_rebuilding(world)
    assert commits_while_rebuilding > 1 and not is_rebuilding(world)
    assert max(anomaly_scores(world)) < 0.5


def test_a_rebuild_outlasts_its_trainer(world):
    ticket = world.send({"s": WRONG}, value=1.0, awaited=True)
    for _ in range(2):
        commit_a_short_slice(world)
    assert is_rebuilding(world)
    world.crash()
    world.drain()
    assert not is_rebuilding(world) and max(anomaly_scores(world)) < 0.5
    assert fates(world.store.client, [ticket]) == [Fate.PROCESSED]
    assert world.store.catalog.state("m").events_processed == STEPS + len(WRONG)


def test_a_failing_device_sets_no_entry_aside(redis_url):
    failures = [DeviceError("The device cuda:0 failed.") for _ in range(2 * STRIKES)]

    class OnABadDevice(Engine):
        def processing(self, slots, events):
            if failures:
                raise failures.pop()
            return super().processing(slots, events)

    world = World(redis_url, {}, OnABadDevice)
    world.send({"s": hourly(0, 20)})
    world.drain()
    state = world.store.catalog.state("m")
    assert (failures, state.set_aside, state.events_processed) == ([], [], 20)


@pytest.mark.parametrize("is_worth_exporting", [False, True])
def test_a_wide_request_is_stored_while_it_runs_and_answered_at_its_end(redis_url, monkeypatch, is_worth_exporting):
    monkeypatch.setattr(CommitTimer, "is_due", False)
    monkeypatch.setattr(Engine, "is_worth_exporting", is_worth_exporting)
    world, streams = World(redis_url, {"learning": False}), 200
    ticket, stored = world.send({f"s{n}": hourly(0, 1) for n in range(streams)}, awaited=True), []
    while fates(world.store.client, [ticket]) == [Fate.PENDING]:
        stored.append(world.store.catalog.state("m").events_processed)
        world.work(1e-9)
    assert (max(stored) > 0) == is_worth_exporting
    assert max(stored) < streams == world.store.catalog.state("m").events_processed
