"""A stand-in for the engine that writes down all it is given, so that tests can see what was consumed, and when."""

import json
import time

import numpy as np

from bptt_engine.state.storage import Changes
from workers.store.catalog import Catalog

RAISES, KILLS, SLOW = 666.0, 667.0, 0.25
"""Values with an effect: an exception, the end of the thread or process, and a millisecond's work."""


class Recorder:
    needs_export = rebuilding = False
    cached_bytes = 0

    def __init__(self, spec, storage):
        self.spec, self.storage, self.changes, self.sizes = spec, storage, Changes(), {}

    def process(self, slots, events):
        assert len(set(slots.tolist())) == len(slots) == len(events.counts)
        first = events.values[:, 0]
        if RAISES in first:
            raise ArithmeticError("poison")
        if KILLS in first:
            raise SystemExit
        time.sleep(np.count_nonzero(first == SLOW) / 1000)
        labels = events.labels.get(self.spec.columns[0])
        cells = iter([labels[int(code)] for code in first] if labels else first.tolist())
        for slot, count, end in zip(slots.tolist(), events.counts.tolist(), events.ends.tolist(), strict=True):
            rows = [next(cells) for _ in range(count)]
            rows = rows if self.spec.learning else [["frozen", row] for row in rows]
            self._append(f"history/{slot}", rows + ["end"] * end)

    def _append(self, name, rows):
        if name not in self.sizes:
            self.sizes[name] = len(self.storage.read([(name, 0, None)])[0])
        data = "".join(json.dumps(row) + "," for row in rows).encode()
        self.changes.writes.append((name, self.sizes[name], data))
        self.sizes[name] += len(data)

    def drop(self, slots):
        names = [f"history/{slot}" for slot in slots.tolist()]
        self.changes.writes = [write for write in self.changes.writes if write[0] not in names]
        self.changes.deletes += names
        self.sizes |= dict.fromkeys(names, 0)

    def revise(self, spec):
        self.spec = spec

    def export(self):
        changes, self.changes = self.changes, Changes()
        return changes


def recorded(client, model, stream):
    files = Catalog(client).open(model, stream).files
    return json.loads(b"[" + files.whole(f"history/{files.slot}").rstrip(b",") + b"]")
