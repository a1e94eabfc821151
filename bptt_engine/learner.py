"""The one entry to learning, for trainers, backtests and library users."""

from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from bptt_engine.errors import ConflictError, NotFoundError
from bptt_engine.events import Events
from bptt_engine.model import Model
from bptt_engine.network.threads import beside, kernels_only
from bptt_engine.serving import Server
from bptt_engine.spec import ModelSpec
from bptt_engine.state import snapshot
from bptt_engine.state.layout import VOCABULARY_FILE, WEIGHTS_FILE, Layout
from bptt_engine.state.report import REPORT_FILE, Report
from bptt_engine.state.results import Results
from bptt_engine.state.storage import Changes, MemoryStorage, RecordFile, Storage
from bptt_engine.state.vocabulary import Vocabulary
from bptt_engine.streams.cache import StreamCache
from bptt_engine.streams.feed import GAP, GOES_ON, Feed
from bptt_engine.streams.state import private_files
from bptt_engine.timeline.admission import LEDGER, admit
from bptt_engine.training.coach import Coach

DEFAULT_CACHE_BYTES = 2**30
EXPORT_BYTES = 16 * 2**20
MOST_STEPS_AT_ONCE = 1024
CROWD_STREAMS = 32
"""From this many, streams run on past a due update, by less than a window, so that more is scored beside it."""
THREAD_STEPS = 2048
"""Steps from which scoring them is worth a thread beside the learning. Results are the same either way."""
NAMES_FILE = "library/names"
LEDGERS = RecordFile("library/ledgers", LEDGER)


class Export(NamedTuple):
    changes: Changes
    anomalies: list[dict[str, Any]]


class _Parts:
    """Everything that needs a settled spec."""

    def __init__(self, spec: ModelSpec, storage: Storage, cache_bytes: int, device: str) -> None:
        weights, labels, report = storage.read(
            [(name, 0, None) for name in (WEIGHTS_FILE, VOCABULARY_FILE, REPORT_FILE)]
        )
        layout = Layout(spec)
        self.report, self.vocabulary = Report.decode(report), Vocabulary(spec, labels)
        self.model = Model(spec, layout, weights, device)
        self.cache = StreamCache(layout, private_files(self.model, layout), storage, cache_bytes)
        self.server = Server(self.model, self.cache, self.report)
        self.coach = Coach(self.model, self.cache, self.report, storage)


class Learner:
    """A model and its streams.

    >>> learner = Learner(ModelSpec(horizon=2))
    >>> learner.observe("north", {"load": [30.0, 31.0]})
    >>> learner.forecast("north")["columns"]["load"]["median"]
    [31.0, 31.0]

    A trainer instead passes its own `storage`, numbers the streams itself, calls `process`, and commits what
    `export` returns.
    """

    def __init__(
        self,
        spec: ModelSpec | None = None,
        storage: Storage | None = None,
        *,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        device: str = "auto",
    ) -> None:
        self.spec = ModelSpec.parse(spec or {})
        self._memory = MemoryStorage()
        self._storage = storage or self._memory
        self._cache_bytes, self._device = cache_bytes, device
        self._slots: dict[str, int] = {}

    @cached_property
    def _parts(self) -> _Parts:
        return _Parts(self.spec, self._storage, self._cache_bytes, self._device)

    @kernels_only()
    def process(self, slots: np.ndarray, events: Events) -> None:
        """Score these events, forecast from them, and take every update that falls due on the way."""
        cache, coach = self._parts.cache, self._parts.coach
        every_row = cache.rows(slots)
        cache.touch_serving(every_row)
        feed = Feed(self.spec, cache, every_row, events, self._parts.vocabulary.number(events))
        while len(streams := feed.waiting()):
            rows = every_row[streams]
            overshoot = self.spec.training.window_steps - 1 if len(rows) >= CROWD_STREAMS else 0
            limits = np.minimum(coach.due_at(rows) + overshoot, cache["steps"][rows] + MOST_STEPS_AT_ONCE)
            counts, outcomes = feed.fill(streams, limits)
            self._step(rows, counts, closing := outcomes != GOES_ON)
            if closing.any():
                starts = cache["steps"][rows]
                starts[outcomes == GAP] = feed.next_steps(streams[outcomes == GAP])
                self._start_sequences(rows[closing], starts[closing])

    def _step(self, rows: np.ndarray, counts: np.ndarray, closing: np.ndarray) -> None:
        """Score the new steps with the weights as they are, and learn the windows that they complete."""
        cache, model, coach = self._parts.cache, self._parts.model, self._parts.coach
        advance = self._parts.server.claim(rows[counts > 0], counts[counts > 0])
        due = cache["steps"][rows] >= coach.due_at(rows)
        if not (due | closing).any():
            advance()
            return
        if model.can_serve_while_learning and counts.sum() >= THREAD_STEPS:
            with model.updater.steady_average(), beside(advance):
                coach.learn(rows, due, closing)
        else:
            advance()
            coach.learn(rows, due, closing)
        for tower in model.towers:
            tower.review(cache, rows[due | closing])

    def _start_sequences(self, rows: np.ndarray, starts: np.ndarray) -> None:
        cache = self._parts.cache
        self._close(rows)
        outlived = starts - cache["steps"][rows] >= cache.layout.kept_steps
        cache["kept_from"][rows[outlived]] = starts[outlived]
        for name in ("steps", "sequence_start", "trained", "cursor"):
            cache[name][rows] = starts
        cache.reset_states(rows)

    def _close(self, rows: np.ndarray) -> None:
        cache = self._parts.cache
        self._parts.report.open_sequences -= int(np.count_nonzero(cache["steps"][rows] > cache["sequence_start"][rows]))

    def drop(self, slots: np.ndarray) -> None:
        """Delete streams. What the weights learned from them stays."""
        rows = self._parts.cache.rows(slots)
        self._close(rows)
        self._parts.cache.clear(rows)
        self._parts.server.forget(slots)

    def revise(self, spec: ModelSpec) -> None:
        """Go on under `self.spec.patched(changes)`."""
        self.spec = spec
        if spec.settled:
            self._parts.model.revise(spec)

    def restore(self, data: bytes) -> None:
        """Roll the weights and the optimizer back to a snapshot. Streams keep their place."""
        if not self.spec.settled:
            raise ConflictError("This learner has had no events, so it has no weights to replace. Use Learner.load.")
        parts = self._parts
        weights, parts.vocabulary = snapshot.fit_snapshot(data, self.spec, parts.vocabulary)
        parts.vocabulary.changed = True
        parts.model.load(weights)
        parts.report.note_restore(parts.model.updater.steps)

    @property
    def needs_export(self) -> bool:
        cache = self._parts.cache
        return cache.over_budget or cache.unexported_bytes + self._parts.coach.unexported_bytes > EXPORT_BYTES

    @property
    def cached_bytes(self) -> int:
        return self._parts.cache.nbytes + self._parts.model.nbytes + self._parts.coach.nbytes

    def export(self) -> Export:
        """All that changed since the last export. Storage must hold it before the learner next reads."""
        parts, changes = self._parts, Changes()
        parts.cache.export(changes)
        parts.coach.export(changes)
        changes.replace(REPORT_FILE, parts.report.encode())
        if parts.model.changed:
            changes.replace(WEIGHTS_FILE, parts.model.export())
        if parts.vocabulary.changed:
            changes.replace(VOCABULARY_FILE, parts.vocabulary.encode())
        parts.model.changed = parts.vocabulary.changed = False
        return Export(changes, parts.server.take_anomalies(parts.vocabulary))

    def observe(self, stream: str | None, data: Any, *, end_sequence: bool = False) -> None:
        """Learn from columns, rows or a data frame. With `stream=None`, the spec's `stream_column` names each row's."""
        from bptt_engine.tables.columns import as_frame, read_events  # Trainers never read tables.

        reading = read_events(as_frame(data), self.spec, stream=stream, end_sequence=end_sequence)
        newcomers = [name for name in reading.names if name not in self._slots]
        added = {name: len(self._slots) + index for index, name in enumerate(newcomers)}
        slots = np.array([self._slots.get(name, added.get(name)) for name in reading.names], np.int64)
        admitted = admit(reading.spec, LEDGERS.read(self._memory, slots), reading.names, reading.events)
        self.spec = reading.spec
        self._slots |= added
        self._memory.apply(Changes(writes=LEDGERS.writes(slots, admitted.ledgers)))
        for streams, part in admitted.events.in_turns(self.spec.training.window_steps):
            self.process(slots[streams], part)
            if self.needs_export:
                self._flush()

    def _flush(self) -> None:
        if self.spec.settled:
            self._memory.apply(self.export().changes)

    def _results(self, stream: str) -> tuple[Results, int]:
        if stream not in self._slots:
            raise NotFoundError(f"Stream {stream!r} has had no events. Call observe({stream!r}, ...) first.")
        self._flush()
        return Results(self.spec, self._memory), self._slots[stream]

    def forecast(self, stream: str) -> dict[str, Any]:
        """The newest forecast, as the service answers it."""
        results, slot = self._results(stream)
        if (forecast := results.forecast(slot)) is None:
            raise NotFoundError(f"Stream {stream!r} has no steps yet. Observe at least one event.")
        return forecast

    def scores(self, stream: str, from_step: int = 0, limit: int = 1000) -> dict[str, Any]:
        """Per-step results still in the history, oldest first."""
        results, slot = self._results(stream)
        return results.scores(slot, from_step, limit)

    def status(self, stream: str | None = None) -> dict[str, Any]:
        """Progress, skill and coverage of the model, or of one stream."""
        if stream is None:
            return self._report.summary()
        results, slot = self._results(stream)
        return results.streams(np.array([slot]))[0]

    def gradients(self) -> dict[str, Any]:
        """Gradient norms by layer and by lag, with a diagnosis."""
        return self._report.gradients(self.spec)

    @property
    def _report(self) -> Report:
        return self._parts.report if self.spec.settled else Report()

    def save(self, path: str | Path) -> None:
        """Write the model with all its streams; `load` goes on exactly from here."""
        self._flush()
        files = {**self._memory.files, NAMES_FILE: bytearray(msgspec.json.encode(self._slots))}
        partial = Path(f"{path}.partial")  # A crash must not cost the file that was there.
        partial.write_bytes(snapshot.pack(self.spec, files))
        partial.replace(path)

    @classmethod
    def load(cls, path: str | Path, *, cache_bytes: int = DEFAULT_CACHE_BYTES, device: str = "auto") -> Self:
        """Open what `save` wrote, or a snapshot downloaded from the service."""
        spec, files = snapshot.unpack(Path(path).read_bytes())
        learner = cls(spec, cache_bytes=cache_bytes, device=device)
        learner._slots = msgspec.json.decode(files.pop(NAMES_FILE, b"{}"), type=dict[str, int])
        learner._memory.files = {name: bytearray(data) for name, data in files.items()}
        if REPORT_FILE not in files and spec.settled:
            learner._parts.report.note_restore(learner._parts.model.updater.steps)
        return learner


def warm_up() -> None:
    """Load or compile the default model's kernels, so that no event waits for that."""
    steps = 200
    learner = Learner(ModelSpec(targets=["y"], categorical=[], time_column="time"))
    values, times = np.sin(np.arange(steps))[:, None], np.arange(steps) * 3_600_000_000
    learner.process(np.array([0]), Events(np.array([steps]), np.array([False]), values, times))
    learner.export()
