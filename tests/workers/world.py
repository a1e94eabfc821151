"""A model with the real engine, whose trainer takes one step at a time in the test's own thread."""

import numpy as np

from bptt_engine.engine import Engine
from bptt_engine.errors import DeviceError
from bptt_engine.events import Events
from bptt_engine.intervals import HOUR
from bptt_engine.spec import ModelSpec
from tests.workers.harness import AddEvents, Store
from tests.workers.recorder import RAISES
from workers.leased_shard import LeasedShard
from workers.merger import Merger
from workers.store.files import ledger_file
from workers.store.leases import Load, Membership

START = 1_711_600_000_000_000
"""A few days before Berlin's clocks go forward."""
SMALL = {"window_steps": 2, "batch_size": 2, "replay": 0}
BASE = {"targets": ["y"], "categorical": [], "time_column": "time", "horizon": 1, "history_steps": 64}
BASE |= {"learning": False, "network": {"hidden_size": 2}, "training": SMALL}


class Poisonable(Engine):
    def processing(self, slots, events):
        labels = events.labels.get("y")
        values = [float(labels[int(code)]) for code in events.values[:, 0]] if labels else events.values
        if RAISES in values:
            raise ArithmeticError("poison")
        return super().processing(slots, events)


class World:
    """One model with two gateways, and a trainer that works only when it is told to."""

    def __init__(self, url, fields, engine=Poisonable):
        self.spec = ModelSpec.parse(BASE | fields)
        self.gateways = [Store(url), Store(url)]
        self.store = self.gateways[0]
        self.membership = Membership(self.store.client, 600)
        self.membership.beat(Load(0, 0))
        self.engine, self.trainer = engine, None

    def send(self, streams, *, end=False, value=1.0, gateway=0, awaited=False):
        """`streams` has each one's times."""
        times = np.array([time for rows in streams.values() for time in sorted(rows)], np.int64)
        labels = {"y": [str(value)]} if self.spec.categorical else {}
        values = np.full((len(times), 1), 0.0 if labels else value)
        counts = np.array([len(rows) for rows in streams.values()])
        events = Events(counts, np.full(len(streams), end), values, times, labels)
        return self.gateways[gateway].change("m", AddEvents(self.spec, list(streams), events, awaited=awaited))

    def crash(self):
        """All that was not committed is lost."""
        self.trainer = None

    def work(self, seconds=1.0):
        if self.trainer is None:
            lease = self.membership.claim(self.store.catalog.open("m").keys.incarnation)
            self.trainer = LeasedShard(self.store.client, lease, self.engine, Merger(self.store.url))
        self.trainer.has_news = True
        try:
            self.trainer.work(seconds, lambda *_: True)
        except (ArithmeticError, DeviceError) as error:
            self.trainer.blame(error)
            self.trainer = None

    def drain(self):
        while self.store.client.exists("bptt:pending"):
            self.work()
            if self.trainer:
                self.trainer.commit()

    def clocks(self):
        """As they are stored, for every slot that has ever been used: the ledgers' and the engine's."""
        model, slots = self.store.catalog.open("m"), np.arange(32)
        ledgers = ledger_file(model.spec).read(model.files, slots)
        return ledgers["clock"], Engine(model.spec, model.files).clocks(slots)

    def assert_clocks_agree(self):
        self.drain()
        in_ledgers, in_engine = self.clocks()
        assert in_ledgers.tobytes() == in_engine.tobytes()


def hourly(first, stop):
    return [START + HOUR * hour for hour in range(first, stop)]
