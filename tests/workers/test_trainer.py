"""Trainers against a real Redis, with a learner that only takes notes."""

import os
import threading
import time
from typing import ClassVar

import numpy as np
import pytest
import redis

from service.ingest.changes import DeleteStream, PatchSpec
from tests.support.processes import wait_until
from tests.workers.harness import SHORT_LEASE_SECONDS, SPEC, training
from tests.workers.recorder import KILLS, RAISES, SLOW, Recorder
from workers.store import commits, leases, release_all_leases
from workers.store.progress import Fate, fates


def held_up():
    """A learner whose first export waits to be let go, and the two events: reached, and let go."""
    reached, go = threading.Event(), threading.Event()

    class HeldUp(Recorder):
        def export(self):
            if not reached.is_set():
                reached.set()
                go.wait(120)
            return super().export()

    return HeldUp, reached, go


def test_events_are_consumed_once_and_leave_only_their_results(store):
    with training(store.url):
        for start in range(0, 300, 3):
            store.send("m", {"a": [start + 0.0, start + 1.0], "b": [start + 2.0]})
        store.drain()
    assert sorted(store.recorded("m", "a") + store.recorded("m", "b")) == list(range(300))
    state, keys = store.catalog.state("m"), store.catalog.open("m").keys
    assert (state.events_processed, state.backlog, state.backlog_bytes) == (300, 0, 0)
    assert not store.client.exists(keys.bodies, keys.progress) and not store.client.xlen(keys.log)


@pytest.mark.parametrize("in_background", [True, False])
@pytest.mark.parametrize("lands", [True, False])
def test_a_commit_whose_reply_is_lost_counts_once(store, monkeypatch, lands, in_background):
    monkeypatch.setattr(Recorder, "needs_export", in_background)
    real, calls = commits.run_script, []

    def lossy(client, name, *arguments):
        calls.append(name)
        if name == "commit" and calls.count("commit") in (1, 3):
            if lands:
                real(client, name, *arguments)
            raise redis.TimeoutError("no reply")
        return real(client, name, *arguments)

    monkeypatch.setattr(commits, "run_script", lossy)
    with training(store.url):
        for part in range(4):
            store.send("m", {"s": [float(part)] * 100})
            store.drain()
    assert store.recorded("m", "s") == [part for part in range(4) for _ in range(100)]
    assert store.catalog.state("m").events_processed == 400


def test_a_frozen_trainer_loses_its_model_and_cannot_commit_when_it_thaws(store, monkeypatch):
    learner, reached, go = held_up()
    real = leases.Membership.beat
    store.send("m", {"s": [1.0, 2.0]})
    with training(store.url, learner, lease_seconds=SHORT_LEASE_SECONDS) as frozen:
        assert reached.wait(60)
        monkeypatch.setattr(
            leases.Membership,
            "beat",
            lambda self, load: (self.trainer != frozen[0].name or go.wait()) and real(self, load),
        )
        with training(store.url):
            store.drain()
            store.send("m", {"s": [3.0]})
            store.drain()
            go.set()
        store.send("m", {"s": [4.0]})
        store.drain()
    assert store.recorded("m", "s") == [1, 2, 3, 4] and store.catalog.state("m").events_processed == 4


def test_a_long_call_keeps_its_lease(store):
    learner, reached, go = held_up()
    store.send("m", {"s": [1.0]})
    with training(store.url, learner, lease_seconds=3) as slow:
        assert reached.wait(60)
        with training(store.url):
            time.sleep(3.5)
            assert store.catalog.state("m").trainers == [slow[0].name]
            go.set()


def test_a_model_deleted_and_made_again_during_a_commit_gets_nothing_of_the_old_one(store):
    learner, reached, go = held_up()
    store.send("m", {"s": [1.0] * 10})
    with training(store.url, learner):
        assert reached.wait(60)
        store.catalog.delete("m")
        store.send("m", {"s": [2.0]}, offset=0)
        go.set()
        store.drain()
        assert store.recorded("m", "s") == [2] and store.catalog.state("m").events_processed == 1
        store.catalog.delete("m")
    assert store.model_keys() == set()


def test_a_new_run_retires_the_old_trainers_at_once(store):
    learner, reached, go = held_up()
    store.send("m", {"s": [1.0]})
    with training(store.url, learner):
        assert reached.wait(60)
        release_all_leases(store.url)
        with training(store.url):
            store.drain()
        go.set()
    assert store.recorded("m", "s") == [1] and store.catalog.live_trainers() == 0


def test_a_patch_applies_between_the_events_around_it_even_after_a_restart(store):
    store.send("m", {"a": [1.0] * 500, "b": [1.0]})
    store.change("m", PatchSpec({"learning": False}))
    for value in (2.0, 3.0):
        store.send("m", {"b": [value]})
        with training(store.url):
            store.drain()
    assert store.recorded("m", "a") == [1] * 500
    assert store.recorded("m", "b") == [1, ["frozen", 2], ["frozen", 3]]


@pytest.mark.parametrize(
    ("change", "overtakes"), [({"anomaly_threshold": 0.9}, True), ({"horizon": 2}, True), ({"learning": False}, False)]
)
def test_a_patch_and_the_events_after_it_overtake_a_backfill_unless_it_freezes_the_model(store, change, overtakes):
    was_answered_first = []

    class Watching(Recorder):
        def process(self, slots, events):
            if SLOW in events.values:
                was_answered_first.append(fates(store.client, [ticket]) == [Fate.PROCESSED])
            super().process(slots, events)

    store.send("m", {f"old{index}": [SLOW] * 250 for index in range(4)})
    store.change("m", PatchSpec(change))
    ticket = store.send("m", {"live": [3.0]}, awaited=True)
    with training(store.url, Watching):
        store.drain()
    assert any(was_answered_first) == overtakes
    assert store.recorded("m", "old3") == [SLOW] * 250 and len(store.recorded("m", "live")) == 1
    model = store.catalog.open("m")
    assert store.client.hget(model.keys.meta, "trained_spec").decode() == model.spec.model_dump_json()


def test_deleting_a_stream_drops_its_backlog_and_its_files(store):
    store.send("m", {"gone": [1.0] * 50, "kept": [2.0]})
    store.change("m", DeleteStream("gone"))
    store.send("m", {"gone": [3.0]}, offset=0)
    with training(store.url):
        store.drain()
        assert store.recorded("m", "gone") == [3] and store.catalog.state("m").backlog == 0
        store.change("m", DeleteStream("gone"))
        store.drain()
    assert len(store.client.keys("*history*")) == 1 and store.recorded("m", "kept") == [2]


@pytest.mark.parametrize("backfilled", ["m", "other"])
def test_a_waiting_request_is_answered_beside_a_backfill(store, backfilled):
    store.send(backfilled, {f"s{index}": [SLOW] * 10_000 for index in range(3)})
    with training(store.url):
        ticket = store.send("m", {"live": [1.0]}, awaited=True)
        wait_until(lambda: fates(store.client, [ticket]) == [Fate.PROCESSED], pause=0.005)
        assert store.catalog.state(backfilled).backlog > 20_000


@pytest.mark.parametrize(("poison", "error"), [(RAISES, "ArithmeticError: poison"), (KILLS, "process died")])
def test_an_entry_that_keeps_crashing_its_trainer_is_set_aside_and_the_rest_trains(store, poison, error):
    store.send("m", {"a": [1.0], "b": [1.0]})
    ticket = store.send("m", {"a": [2.0, poison]})
    store.send("m", {"a": [3.0], "b": [3.0]})
    store.send("other", {"a": [1.0]})
    with training(store.url):
        store.drain()
    state = store.catalog.state("m")
    assert (store.recorded("m", "a"), store.recorded("m", "b"), store.recorded("other", "a")) == ([1, 3], [1, 3], [1])
    assert [(report.entry, report.events) for report in state.set_aside] == [(2, 2)]
    assert error in state.set_aside[0].error and (state.backlog, state.backlog_bytes) == (0, 0)
    assert fates(store.client, [ticket]) == [Fate.SET_ASIDE]
    assert np.float64(poison).tobytes() in store.client.hget(store.catalog.open("m").keys.bodies, "2")
    store.catalog.delete("m")
    store.catalog.delete("other")
    assert store.model_keys() == set()


def test_an_entry_too_damaged_to_unpack_is_set_aside(store):
    for value in (1.0, 2.0, 3.0):
        store.send("m", {"s": [value]})
    store.client.hset(store.catalog.open("m").keys.bodies, "2", b"garbage")
    with training(store.url):
        store.drain()
    assert store.recorded("m", "s") == [1, 3] and [report.entry for report in store.catalog.state("m").set_aside] == [2]


class Unlucky(Recorder):
    """Killed from outside, as it were, the first times that this process gives it anything."""

    deaths_left: ClassVar[dict[int, int]] = {}

    def process(self, slots, events):
        if self.deaths_left.get(os.getpid()):
            self.deaths_left[os.getpid()] -= 1
            raise SystemExit
        super().process(slots, events)


def test_deaths_from_outside_never_set_an_entry_aside(store):
    Unlucky.deaths_left[os.getpid()] = 5
    store.send("m", {"s": [1.0]})
    with training(store.url, Unlucky) as trainers:
        store.drain()
    assert len(trainers) == 6 and store.recorded("m", "s") == [1] and not store.catalog.state("m").set_aside


class Unloadable(Recorder):
    @property
    def cached_bytes(self):
        raise ValueError("damaged weights")


class OnAFullDisk(Recorder):
    def process(self, slots, events):
        raise OSError("no space left for compiled kernels")


@pytest.mark.parametrize("broken", [Unloadable, OnAFullDisk])
def test_a_broken_model_keeps_its_events_and_holds_up_no_other(store, broken):
    def picky(spec, storage):
        return (broken if spec.horizon == 7 else Recorder)(spec, storage)

    store.send("broken", {"s": [1.0]}, spec=SPEC.model_copy(update={"horizon": 7}))
    store.send("m", {"s": [1.0]})
    with training(store.url, picky):
        wait_until(lambda: store.catalog.state("m").events_processed)
        time.sleep(0.3)
    with training(store.url):
        store.drain()
    assert store.recorded("broken", "s") == [1]


def test_many_models_share_a_trainer_within_its_memory(store):
    with training(store.url, cache_bytes=2**23):
        for value in (1.0, 2.0):
            for index in range(100):
                store.send(f"m{index}", {"s": [value]})
            store.drain()
        assert 0 < sum(len(model.trainers) for model in store.catalog.survey().models) <= 16
    assert all(store.recorded(f"m{index}", "s") == [1, 2] for index in range(100))


def test_a_crowd_of_new_models_and_a_backfill_both_make_progress(store):
    begun, has_crowd, backfilled_at_each_turn = threading.Event(), threading.Event(), []

    class Watching(Recorder):
        def process(self, slots, events):
            begun.set()
            has_crowd.wait(60)
            if 1.0 in events.values:
                backfilled_at_each_turn.append(store.catalog.state("backfill").events_processed)
            super().process(slots, events)

    store.send("backfill", {"s": [SLOW] * 30_000})
    with training(store.url, Watching):
        assert begun.wait(60)
        for index in range(150):
            store.send(f"m{index}", {"s": [1.0, *[SLOW] * 10]})
        has_crowd.set()
        wait_until(lambda: len(backfilled_at_each_turn) == 150)
    assert backfilled_at_each_turn[30] < backfilled_at_each_turn[140] < 15_000


def test_busy_models_move_apart_when_a_trainer_joins_and_back_when_it_leaves(store):
    def holders():
        return {next(iter(model.trainers), None) for model in store.catalog.survey().models}

    for model in "ab":
        store.send(model, {"s": [SLOW] * 30_000})
    with training(store.url) as first:
        wait_until(lambda: holders() == {first[0].name})
        with training(store.url) as second:
            wait_until(lambda: holders() == {first[0].name, second[0].name})
        wait_until(lambda: holders() == {first[0].name})
    assert all(len(store.recorded(model, "s")) == store.catalog.state(model).events_processed > 0 for model in "ab")


def test_a_trainer_rides_out_the_loss_of_its_connections(store):
    with training(store.url):
        for value in range(5):
            store.send("m", {"s": [float(value)]})
            store.client.client_kill_filter(_type="pubsub")
            store.client.client_kill_filter(_type="normal", skipme=True)
        store.drain()
    assert store.recorded("m", "s") == [0, 1, 2, 3, 4]
