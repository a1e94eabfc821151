"""A stand-in for the engine that writes down all it is given, so that tests can see what was consumed, and when."""

import json
import time

import numpy as np

from bptt_engine.state.layout import CLOCK
from bptt_engine.state.storage import Changes, RecordFile
from bptt_engine.timeline.grid import place
from workers.store.catalog import Catalog

RAISES, KILLS, SLOW = 666.0, 667.0, 0.25
"""Values with an effect: an exception, the end of the thread or process, and a millisecond's work."""
CLOCKS = RecordFile("clocks", CLOCK)


class Recorder:
    needs_export = is_worth_exporting = rebuilding = has_stale_streams = False
    cached_bytes, streams_at_once = 0, 10_000

    def __init__(self, spec, storage):
        self.spec, self.storage, self.changes, self.sizes = spec, storage, Changes(), {}
        self.clocks_by_slot = {}

    def processing(self, slots, events):
        self.process(slots, events)
        yield

    def process(self, slots, events):
        assert len(set(slots.tolist())) == len(slots) == len(events.counts)
        first = events.values[:, 0]
        if RAISES in first:
            raise ArithmeticError("poison")
        if KILLS in first:
            raise SystemExit
        time.sleep(np.count_nonzero(first == SLOW) / 1000)
        if self.spec.on_grid:
            clocks = self.clocks(slots)
            place(self.spec, clocks, events)
            self._keep_clocks(slots, clocks)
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

    def clocks(self, slots):
        stored = CLOCKS.read(self.storage, slots)
        return np.array(
            [self.clocks_by_slot.get(slot, clock) for slot, clock in zip(slots, stored, strict=True)], CLOCK
        )

    def _keep_clocks(self, slots, clocks):
        self.clocks_by_slot.update(zip(slots, clocks, strict=True))
        self.changes.writes += CLOCKS.writes(slots, clocks)

    def drop(self, slots):
        self._keep_clocks(slots, np.zeros(len(slots), CLOCK))
        names = [f"history/{slot}" for slot in slots.tolist()]
        self.changes.writes = [write for write in self.changes.writes if write[0] not in names]
        self.changes.deletes += names
        self.sizes |= dict.fromkeys(names, 0)

    def revise(self, spec):
        self.spec = spec

    def find_streams_with(self, find_slots):
        pass

    def remute(self, spec, slot_count):
        pass

    def export(self):
        changes, self.changes = self.changes, Changes()
        return changes


def recorded(client, model, stream):
    files = Catalog(client).open(model, stream).files
    return json.loads(b"[" + files.whole(f"history/{files.slot}").rstrip(b",") + b"]")
