"""A slice is bounded in streams, in steps and in time, and a trainer that hangs says so."""

import threading

import numpy as np
import pytest

from bptt_engine.engine import Engine
from bptt_engine.intervals import HOUR, SECOND
from bptt_engine.results import Results
from service.ingest.changes import DeleteStream, DeleteStreams, PatchSpec
from tests.support.processes import wait_until
from tests.workers.harness import SHORT_LEASE_SECONDS, SPEC, training
from tests.workers.recorder import Recorder
from tests.workers.world import START, World, hourly
from workers.pace import Pace
from workers.store.errors import LeaseLostError

SECONDS = {"interval": "1s", "training": {"window_steps": 32}}
NO_TIME = 1e-9


def watched(cache_bytes=2**30):
    """An engine, and the list of the streams and rows that each of its calls was given."""
    calls = []

    class Watched(Engine):
        def __init__(self, spec, storage):
            super().__init__(spec, storage, cache_bytes=cache_bytes)

        def processing(self, slots, events):
            calls.append((len(slots), len(events)))
            yield from super().processing(slots, events)
            assert self._cache.nbytes <= cache_bytes

        def drop(self, slots):
            calls.append((len(slots), 0))
            super().drop(slots)
            assert self._cache.nbytes <= cache_bytes

    return Watched, calls


def minutes(first, stop):
    return [START + 60 * SECOND * minute for minute in range(first, stop)]


def test_a_fleet_comes_and_goes_a_few_streams_at_a_time_and_through_crashes(redis_url):
    engine, calls = watched(cache_bytes=2**22)
    world = World(redis_url, {"interval": "1h"}, engine)
    world.send({f"s{index}": hourly(0, 3) for index in range(100)})
    world.assert_clocks_agree()
    assert world.store.change("m", DeleteStreams([], "s")) == 100
    for turn in range(3):
        world.work()
        world.trainer.commit()
        world.crash()
        world.send({f"new{turn}": hourly(0, 5)})  # It takes a slot that the unfinished deletion has freed.
    world.assert_clocks_agree()
    assert max(streams for streams, _ in calls) < 32
    assert sum(streams for streams, rows in calls if not rows) == 100
    model = world.store.catalog.open("m")
    assert model.slots().tolist() == [0, 1, 2]
    assert [each["steps"] for each in Results(model.spec, model.files).streams(np.arange(100))] == [5] * 3 + [0] * 97


def test_rows_far_apart_count_for_their_steps(redis_url):
    engine, calls = watched()
    world = World(redis_url, SECONDS, engine)
    world.send({"s": minutes(0, 3)})
    world.drain()
    calls.clear()
    world.send({"s": minutes(3, 40)})
    while world.store.client.exists("bptt:pending"):
        world.work(NO_TIME)
        world.trainer.commit()
    assert calls == [(1, 1)] * 37


def test_a_long_row_is_paused_with_the_same_result_and_nothing_is_committed_meanwhile(redis_url):
    def weights_after(seconds):
        world = World(redis_url, SECONDS | {"learning": True})
        world.send({"s": minutes(0, 6)}, awaited=True)
        turns = 0
        while world.store.catalog.state("m").events_processed < 6:
            world.work(seconds)
            turns += 1
            assert not world.trainer.is_paused or not world.store.catalog.state("m").commits
        model = world.store.catalog.open("m")
        weights = model.files.whole("model/weights")
        world.store.catalog.delete("m")
        return turns, weights

    (many, paused), (one, whole) = weights_after(NO_TIME), weights_after(600)
    assert one == 1 and many > 300 // 32 and paused == whole


def test_a_deleted_model_stops_within_its_slice(redis_url):
    world = World(redis_url, SECONDS)
    world.send({"s": [START, START + HOUR, START + 2 * HOUR]}, end=True)
    world.work(NO_TIME)
    assert world.trainer.is_paused
    world.store.catalog.delete("m")
    with pytest.raises(LeaseLostError):
        world.work(NO_TIME)


def test_a_deleted_streams_backfill_does_not_hold_up_a_change(store):
    store.send("m", {"gone": [1.0] * 5000, "kept": [2.0]})
    store.change("m", PatchSpec({"learning": False}))
    store.change("m", DeleteStream("gone"))
    with training(store.url):
        store.drain()
    assert store.catalog.state("m").events_processed == 1 and store.recorded("m", "kept") == [2.0]


def test_a_costly_model_starts_with_less():
    wide = SPEC.model_validate(SPEC.model_dump() | {"network": {"hidden_size": 512, "layers": 2}})
    usual, costly = (Pace(spec).grant(np.full(1000, 1000), 0.1).sum() for spec in (SPEC, wide))
    assert costly < usual / 8 and Pace(wide).rebuilt_steps < Pace(SPEC).rebuilt_steps / 8


def test_a_trainer_that_hangs_says_so_and_loses_its_models(store):
    freed = threading.Event()

    class Hanging(Recorder):
        def process(self, slots, events):
            freed.wait()

    with training(store.url, Hanging, lease_seconds=SHORT_LEASE_SECONDS, stall_seconds=1.5) as (hanging,):
        try:
            assert not hanging.is_stuck
            store.send("m", {"s": [1.0]})
            wait_until(lambda: hanging.is_stuck)
            with training(store.url):
                store.drain()
        finally:
            freed.set()
    assert store.recorded("m", "s") == [1.0]
