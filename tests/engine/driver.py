"""Drive an engine as a trainer does, on files in memory."""

import numpy as np

from bptt_engine import ModelSpec
from bptt_engine.engine import Engine
from bptt_engine.events import Events
from bptt_engine.results import Results
from bptt_engine.state.storage import MemoryStorage

SMALL = {"targets": ["y"], "categorical": [], "interval": "event", "horizon": 2, "network": {"hidden_size": 4}}
HOUR = 3_600_000_000


class Driver:
    def __init__(self, cache_bytes=2**30, **fields):
        self.spec, self.storage, self.cache_bytes = ModelSpec(**SMALL | fields), MemoryStorage(), cache_bytes
        self.results = Results(self.spec, self.storage)
        self.restart()

    def restart(self):
        """What was not committed is lost."""
        self.engine = Engine(self.spec, self.storage, cache_bytes=self.cache_bytes)

    def send(self, slot, values, hours=None, end=False):
        values = np.asarray(values, float).reshape(len(values), len(self.spec.columns))
        times = None if hours is None else np.asarray(hours) * HOUR
        self.engine.process(np.array([slot]), Events(np.array([len(values)]), np.array([end]), values, times))

    def catch_up(self, most_steps=2**16):
        steps = 0
        while self.engine.rebuilding:
            steps += self.engine.catch_up(most_steps)
        return steps

    def commit(self):
        self.storage.apply(self.engine.export())

    def stream_files(self):
        return {name: data for name, data in self.storage.files.items() if any(data) and not name.startswith("model/")}

    def stored_bytes(self, prefix=""):
        return sum(len(data) for name, data in self.storage.files.items() if name.startswith(prefix))
