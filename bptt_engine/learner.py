"""The library: a model and its named streams, in this process."""

import time
from collections.abc import Iterable
from datetime import datetime
from functools import cached_property, partial
from itertools import chain, count
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import polars as pl
from torch import nn

from bptt_engine import diagnosis, migrations
from bptt_engine.engine import DEFAULT_CACHE_BYTES, Engine
from bptt_engine.errors import ConflictError, NotFoundError
from bptt_engine.forecast_table import forecast_table, streams_at_once
from bptt_engine.mutes import describe_mute, with_mute, without_mute
from bptt_engine.network.cores import CoreFactory
from bptt_engine.network.devices import check_device
from bptt_engine.prediction import predict
from bptt_engine.receipts import write_receipt
from bptt_engine.results import Results
from bptt_engine.spec import ModelSpec
from bptt_engine.state.anomaly_lists import read_anomalies
from bptt_engine.state.layout import LIBRARY_LEDGERS, NAMES_FILE, PREDICTION_FILES
from bptt_engine.state.report import Report
from bptt_engine.state.snapshot import Snapshot, take_snapshot
from bptt_engine.state.storage import Changes, MemoryStorage
from bptt_engine.tables.columns import as_frame, read_events, read_for_prediction
from bptt_engine.timeline.admission import Admission, admit, admit_for_prediction, check_epochs, note_dropped

REBUILT_STEPS_AT_ONCE = 2**16


def _slots_of(slots: dict[str, int], names: list[str]) -> list[int]:
    return [slots[name] for name in names if name in slots]


def _changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """As a `PATCH` gives them."""
    changes = {name: value for name, value in after.items() if value != before[name]}
    if "training" in changes:
        changes["training"] = _changes(before["training"], after["training"])
    return changes


class Learner:
    """A model and its streams.

    >>> learner = Learner(ModelSpec(horizon=2))
    >>> learner.observe("north", {"load": [30.0, 30.0]})["accepted"]
    2
    >>> learner.forecast("north")["columns"]["load"]["median"]
    [30.0, 30.0]

    `core(input_size, hidden_size)` makes a recurrent layer of your own, in place of the spec's cell. It is called as
    torch's layers are, so `core=torch.nn.GRU` is one.
    """

    def __init__(
        self,
        spec: ModelSpec | None = None,
        *,
        core: CoreFactory | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        device: str = "auto",
    ) -> None:
        check_device(device)
        self.spec = ModelSpec.parse(spec or {}).model_copy(update={"shards": 1})  # It has all the streams.
        self._options: dict[str, Any] = {"core": core, "cache_bytes": cache_bytes, "device": device}
        self._storage = MemoryStorage()
        self._slots: dict[str, int] = {}
        self._free_slots: list[int] = []

    @cached_property
    def _engine(self) -> Engine:
        if not self.spec.settled:
            raise ConflictError("This learner has had no events, so it has no weights. Use observe or Learner.load.")
        return self._new_engine(self.spec)

    def _new_engine(self, spec: ModelSpec) -> Engine:
        engine = Engine(spec, self._storage, **self._options)
        engine.find_streams_with(partial(_slots_of, self._slots))
        engine.remute(spec, self._slot_count)
        return engine

    @property
    def _slot_count(self) -> int:
        return len(self._slots) + len(self._free_slots)

    @property
    def network(self) -> nn.ModuleDict:
        """The modules in training: `series` for numeric targets, `events` for categories and outcomes."""
        return self._engine.model.network

    def observe(self, stream: str | None, data: Any, *, end_sequence: bool = False, epochs: int = 1) -> dict[str, Any]:
        """Learn from columns, rows or a data frame, and return the receipt.

        With `stream=None`, the spec's `stream_column` names each row's stream. Complete sequences can be learned for
        several `epochs`.
        """
        reading = read_events(as_frame(data), self.spec, stream=stream, end_sequence=end_sequence)
        check_epochs(reading.spec, reading.names, reading.events, epochs, end_sequence=end_sequence)
        newcomers = [name for name in reading.names if name not in self._slots]
        unused = chain(reversed(self._free_slots), count(self._slot_count))
        added = dict(zip(newcomers, unused, strict=False))
        slots = np.array([self._slots.get(name, added.get(name)) for name in reading.names], np.int64)
        ledgers = LIBRARY_LEDGERS.read(self._storage, slots)
        admitted = admit(reading.spec, ledgers, reading.names, reading.events)
        receipt = write_receipt(
            reading, admitted, one_stream=stream is not None, shows_reading=not self.spec.settled, epochs=epochs
        )
        if "_engine" not in vars(self):  # A core that cannot be used must leave the learner as it was.
            self._engine = self._new_engine(reading.spec)
        self.spec = reading.spec
        self._slots |= added
        del self._free_slots[max(0, len(self._free_slots) - len(added)) :]
        unmatched = self._report.rows_unmatched
        self._process(slots, ledgers, admitted)
        if unmatched := self._report.rows_unmatched - unmatched:  # Unlike a gateway, the library has seen the outcome.
            receipt["dropped"] += unmatched
            receipt.setdefault("notes", []).append(note_dropped("no_step", unmatched))
        if epochs > 1:
            self._repeat(slots[admitted.repeated(self.spec)], epochs - 1)
        return receipt

    def _process(self, slots: np.ndarray, ledgers: np.ndarray, admitted: Admission) -> None:
        window, engine = self.spec.training.window_steps, self._engine
        try:
            for streams, part in admitted.events.in_turns(window, engine.rows_at_once, engine.streams_at_once):
                engine.process(slots[streams], part)
                self._commit_if_full()
        except BaseException:  # Such as Ctrl-C. The ledgers must not vouch for rows that the engine never got.
            ledgers["clock"] = engine.clocks(slots)
            raise
        else:
            ledgers = admitted.ledgers
        finally:
            self._storage.apply(Changes(writes=LIBRARY_LEDGERS.writes(slots, ledgers)))
        self._finish_rebuilds()

    def _repeat(self, slots: np.ndarray, passes: int) -> None:
        request = time.time_ns()  # Epochs that were interrupted must not go on in place of these.
        while self._engine.repeat(request, slots, passes, REBUILT_STEPS_AT_ONCE):
            self._commit_if_full()

    def catch_up(self) -> None:
        """Rebuild the streams whose late rows are still being collected, as the service does when it is idle."""
        while self.spec.settled and self._engine.has_stale_streams:
            self._engine.rebuild_stale_streams()
            self._finish_rebuilds()

    def _finish_rebuilds(self) -> None:
        while self._engine.rebuilding:
            self._engine.catch_up(REBUILT_STEPS_AT_ONCE)
            self._commit_if_full()

    def predict(self, data: Any) -> dict[str, Any]:
        """Each stream's forecast from a fresh state, with its `hidden` state. Nothing is stored or learned."""
        self._commit_with_weights()
        reading = read_for_prediction(data, self.spec)
        files = {name: bytes(self._storage.files.get(name, b"")) for name in PREDICTION_FILES}
        events = admit_for_prediction(self.spec, reading.names, reading.events)
        return predict(self.spec, files, reading.names, events, self._options["core"])

    def delete(self, stream: str) -> None:
        """Forget a stream and all its values. What the weights learned from it stays."""
        slots = np.array([self._slot(stream)])
        self._engine.drop(slots)
        self._commit_if_full()
        self._storage.apply(Changes(writes=LIBRARY_LEDGERS.writes(slots, np.zeros(1, LIBRARY_LEDGERS.dtype))))
        self._free_slots = sorted([*self._free_slots, self._slots.pop(stream)], reverse=True)

    def revise(self, spec: ModelSpec) -> None:
        """Go on under `self.spec.patched(changes)`. A spec that differs in any other way is refused."""
        spec = self.spec.patched(_changes(self.spec.model_dump(), spec.model_dump()))
        if self.spec.settled:
            self._engine.remute(spec, self._slot_count)
            self._finish_rebuilds()
            if self.spec.needs_new_engine(spec):
                self._commit()
                self._open(spec)
            else:
                self._engine.revise(spec)
        self.spec = spec

    def mute(self, start: datetime | str, stop: datetime | str, streams: list[str] | None = None) -> dict[str, Any]:
        """Have these times neither alarm nor teach, even if they have passed. Returns the mute, with its `id`."""
        spec, mute = with_mute(self.spec, {"from": start, "to": stop, "streams": streams})
        self.revise(spec)
        return describe_mute(spec, mute)

    def mutes(self) -> list[dict[str, Any]]:
        return [describe_mute(self.spec, mute) for mute in self.spec.mutes]

    def unmute(self, mute_id: str) -> None:
        self.revise(without_mute(self.spec, mute_id))

    def _open(self, spec: ModelSpec) -> None:
        for changes in migrations.migrate(spec, self._storage, self._slot_count, self._options["core"]):
            self._storage.apply(changes)
        self._engine = self._new_engine(spec)

    def snapshot(self) -> bytes:
        """The weights, the optimizer and the categories, without streams: what `restore` and the service take."""
        self._commit_with_weights()
        return take_snapshot(self.spec, self._storage)

    def restore(self, snapshot: bytes) -> None:
        """Roll the weights and the optimizer back. Streams keep their place."""
        self._engine.restore(migrations.fitted(snapshot, self.spec, self._options["core"]))

    def _commit_if_full(self) -> None:
        if self._engine.needs_export:
            self._commit()

    def _commit(self) -> None:
        self._storage.apply(self._engine.export())

    def _commit_with_weights(self) -> None:
        self._engine.model.changed = True  # They may have been edited through `network`.
        self._commit()

    def _slot(self, stream: str) -> int:
        if stream not in self._slots:
            raise NotFoundError(f"Stream {stream!r} has had no events. Call observe({stream!r}, ...) first.")
        return self._slots[stream]

    def _results(self) -> Results:
        self._commit()
        return Results(self.spec, self._storage)

    def forecast(self, stream: str) -> dict[str, Any]:
        """The newest forecast, as the service answers it."""
        slot = self._slot(stream)
        if (forecast := self._results().forecast(slot)) is None:
            raise NotFoundError(f"Stream {stream!r} has no steps yet. Observe at least one event that is no plan.")
        return forecast

    def forecast_each(self, streams: Iterable[str]) -> dict[str, dict[str, Any]]:
        """What `forecast` gives for each of these streams that has steps, at a fraction of the cost."""
        names = {self._slot(stream): stream for stream in streams}
        forecasts = self._results().forecast_each(np.array(list(names), np.int64)) if names else {}
        return {names[slot]: forecast for slot, forecast in forecasts.items()}

    def forecasts(self) -> pl.DataFrame:
        """Every stream's forecast, with one row for each stream and step."""
        results = self._results() if self.spec.settled else Results(self.spec, self._storage)
        names, size = sorted(self._slots, key=self._slots.__getitem__), streams_at_once(self.spec)
        slots = np.array([self._slots[name] for name in names], np.int64)
        parts = (np.s_[first : first + size] for first in range(0, max(1, len(names)), size))
        return pl.concat(forecast_table(results, names[part], slots[part]) for part in parts)

    def scores(self, stream: str, from_step: int = 0, limit: int = 1000) -> dict[str, Any]:
        """Per-step results still in the history, oldest first."""
        slot = self._slot(stream)
        return self._results().scores(slot, from_step, limit)

    def anomalies(self, stream: str | None = None) -> list[dict[str, Any]]:
        """The model's or one stream's recent anomalies, newest first, each with whether its incident is `open`."""
        slot, names = None if stream is None else self._slot(stream), {slot: name for name, slot in self._slots.items()}
        found = read_anomalies(self._results().storage, slot) if names else []
        return [{"stream": names[anomaly.pop("slot")], **anomaly} for anomaly in found]

    def status(self, stream: str | None = None) -> dict[str, Any]:
        """Progress, skill and coverage of the model, or of one stream."""
        if stream is None:
            return self._report.summary(self.spec)
        slots = np.array([self._slot(stream)])
        return self._results().streams(slots)[0]

    def gradients(self) -> dict[str, Any]:
        """Gradient norms by layer and by lag, with a diagnosis."""
        return diagnosis.gradients(self._report, self.spec)

    @property
    def _report(self) -> Report:
        return self._engine.report if self.spec.settled else Report()

    def save(self, path: str | Path) -> None:
        """Write the model with all its streams; `load` goes on exactly from here."""
        if self.spec.settled:
            self._commit_with_weights()
        files: dict[str, bytes | bytearray] = {**self._storage.files, NAMES_FILE: msgspec.json.encode(self._slots)}
        unfinished = Path(f"{path}.partial")  # A crash must not cost the file that was there.
        unfinished.write_bytes(Snapshot(self.spec, files).pack())
        unfinished.replace(path)

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        core: CoreFactory | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        device: str = "auto",
    ) -> Self:
        """Open what `save` wrote, or a snapshot downloaded from the service. Code is not saved: pass `core` again."""
        snapshot = Snapshot.unpack(Path(path).read_bytes())
        learner = cls(snapshot.spec, core=core, cache_bytes=cache_bytes, device=device)
        files = migrations.stored_files(snapshot)
        learner._slots = msgspec.json.decode(files.pop(NAMES_FILE, b"{}"), type=dict[str, int])
        taken = set(learner._slots.values())
        learner._free_slots = [slot for slot in range(max(taken, default=-1), -1, -1) if slot not in taken]
        learner._storage.files = {name: bytearray(data) for name, data in files.items()}
        if snapshot.spec.settled:
            learner._open(learner.spec)
        return learner
