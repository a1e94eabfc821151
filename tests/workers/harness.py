"""Writing to a store and running trainers on it, without HTTP."""

import contextlib
import threading
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bptt_engine.events import Events
from bptt_engine.spec import ModelSpec
from service.ingest.appending import admit_events, append_events
from service.ingest.changes import store_change
from tests.support.processes import wait_until
from tests.workers.recorder import Recorder, recorded
from workers.store import connect
from workers.store.catalog import Catalog
from workers.store.draft import Limits
from workers.store.writer import Writer
from workers.trainer import Trainer

SPEC = ModelSpec(targets=["y"], categorical=[], interval="event")
LIMITS = Limits(2**28, 100_000, 10_000, 0.7, 1000, 3600)
QUICK_TICK_SECONDS = 0.1
SHORT_LEASE_SECONDS = 0.4
"""For a trainer whose lease is meant to lapse."""
POOL_KEYS = {b"bptt:format", b"bptt:trainers", b"bptt:loads"}


def events_of(streams, end=False):
    """Events from {name: values}; text values become categories."""
    cells = [cell for values in streams.values() for cell in values]
    labels = {"y": sorted(set(cells))} if cells and isinstance(cells[0], str) else {}
    codes = {label: code for code, label in enumerate(labels.get("y", []))}
    values = np.array([codes.get(cell, cell) for cell in cells], float).reshape(-1, 1)
    return Events(np.array([len(rows) for rows in streams.values()]), np.full(len(streams), end), values, None, labels)


class AddEvents(NamedTuple):
    """Events that need no reading. The spec is for a model that is new."""

    spec: ModelSpec
    names: list[str]
    events: Events
    offset: int | None = None
    awaited: bool = False

    def apply(self, draft):
        admitted = admit_events(draft, draft.spec or self.spec, self.names, self.events, self.offset)
        return append_events(draft, admitted, awaited=self.awaited)


class Store:
    def __init__(self, url, **limits):
        self.url, self.client = url, connect(url)
        self.catalog, self.writer = Catalog(self.client), Writer(self.client, replace(LIMITS, **limits))

    def send(self, model, streams, *, spec=SPEC, end=False, awaited=False, offset=None):
        return self.change(model, AddEvents(spec, list(streams), events_of(streams, end), offset, awaited))

    def change(self, model, change):
        return store_change(self.writer, model, change)

    def drain(self):
        wait_until(lambda: not self.client.exists("bptt:pending"), pause=0.005)

    def recorded(self, model, stream):
        return recorded(self.client, model, stream)

    def model_keys(self):
        return {key for key in self.client.scan_iter(count=10_000) if not key.startswith(b"bptt:traffic")} - POOL_KEYS

    def contents(self):
        read = {b"hash": self.client.hgetall, b"set": self.client.smembers}
        return {key: read.get(self.client.type(key), self.client.dump)(key) for key in self.model_keys()}


@contextlib.contextmanager
def training(url, make_engine=Recorder, cache_bytes=2**28, lease_seconds=600, **more):
    """A trainer in a thread, replaced whenever it dies. Yields the list of all that there have been.

    Its lease outlasts any pause of a busy machine. With a stand-in for the engine, it still looks around often.
    """
    stop, trainers = threading.Event(), []

    def supervise():
        while not stop.is_set():
            options = {"cache_bytes": cache_bytes, "lease_seconds": lease_seconds, "make_engine": make_engine}
            trainer = Trainer(url, **options, **more)
            if make_engine:
                trainer._tick_seconds = QUICK_TICK_SECONDS
            trainers.append(trainer)
            try:
                trainer.run(stop)
                return
            except SystemExit:
                pass

    thread = threading.Thread(target=supervise)
    thread.start()
    try:
        wait_until(lambda: trainers, pause=0.001)
        yield trainers
    finally:
        stop.set()
        thread.join()
