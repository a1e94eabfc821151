"""Each stream's plans: values for times whose steps are still to come."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from bptt_engine.events import starts
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import StoredPlans, ahead_file, plans_file
from bptt_engine.state.storage import Changes, Range, Storage

_decoder = msgspec.msgpack.Decoder(StoredPlans)


class Plans(NamedTuple):
    """Grouped by stream, and in time order within each."""

    counts: np.ndarray
    times: np.ndarray
    values: np.ndarray
    """(plans, the spec's columns), with categories as ids. The targets are NaN."""


def plan_ranges(slots: np.ndarray) -> list[Range]:
    """What to read for these streams; `decode_plans` takes the answers."""
    return [(plans_file(slot), 0, None) for slot in slots.tolist()]


def decode_plans(spec: ModelSpec, files: Sequence[bytes]) -> Plans:
    stored = [_decoder.decode(file) if file else StoredPlans() for file in files]
    counts = np.array([len(each.times) for each in stored], np.int64) // np.dtype(np.int64).itemsize
    times = np.frombuffer(bytearray().join(each.times for each in stored), np.int64)
    values = np.full((len(times), len(spec.columns)), np.nan)
    for column, name in enumerate(spec.columns):
        has_column = np.array([name in each.values for each in stored], bool).repeat(counts)
        values[has_column, column] = np.frombuffer(b"".join(each.values.get(name, b"") for each in stored))
    return Plans(counts, times, values)


class PlanFiles:
    """The plans of a model's streams, with what has not been exported yet."""

    def __init__(self, spec: ModelSpec, storage: Storage, *, whole_rows: bool = False) -> None:
        """With `whole_rows`, these are the rows that wait ahead of their streams, targets and all."""
        self._spec, self._storage = spec, storage
        self._file: Callable[[int], str] = ahead_file if whole_rows else plans_file
        self._left_out = [] if whole_rows else spec.targets or []
        self._in_use = spec.on_grid if whole_rows else bool(spec.future_covariates)
        self._changed: dict[str, bytes] = {}
        self.unexported_bytes = 0

    def read(self, slots: np.ndarray) -> Plans:
        ranges: list[Range] = [(self._file(slot), 0, None) for slot in slots.tolist()]
        unchanged = [each for each in ranges if each[0] not in self._changed]
        stored = iter(self._storage.read(unchanged) if unchanged else [])
        files = [self._changed[name] if name in self._changed else next(stored) for name, _, _ in ranges]
        return decode_plans(self._spec, files)

    def write(self, slots: np.ndarray, plans: Plans, changed: np.ndarray) -> None:
        """Replace the plans of those streams that have `changed`."""
        columns = {
            name: np.ascontiguousarray(values).data
            for name, values in zip(self._spec.columns, plans.values.T, strict=True)
            if name not in self._left_out
        }
        times, spans = plans.times.data, np.stack([slots, starts(plans.counts), np.cumsum(plans.counts)], axis=1)
        for slot, first, stop in spans[changed].tolist():
            stored = StoredPlans(times[first:stop], {name: values[first:stop] for name, values in columns.items()})
            file = self._changed[self._file(slot)] = msgspec.msgpack.encode(stored) if stop > first else b""
            self.unexported_bytes += len(file)

    def forget(self, slots: np.ndarray) -> None:
        if self._in_use:
            self._changed |= dict.fromkeys(map(self._file, slots.tolist()), b"")

    def export(self, changes: Changes) -> None:
        changes.deletes += self._changed
        changes.writes += [(name, 0, file) for name, file in self._changed.items() if file]
        self._changed, self.unexported_bytes = {}, 0
