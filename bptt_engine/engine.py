"""What a trainer drives: one model's weights and streams, as a cache of its storage."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import chain

import msgspec
import numpy as np
import safetensors.numpy
import torch

from bptt_engine import remuting, revisions
from bptt_engine.advance import Advance
from bptt_engine.detours import Detours
from bptt_engine.epochs import Epochs
from bptt_engine.errors import DeviceError
from bptt_engine.events import Events, spans
from bptt_engine.network.cores import CoreFactory
from bptt_engine.network.devices import CPU, choose_device, give_up
from bptt_engine.network.threads import kernels_only
from bptt_engine.rebuild import STREAMS_AT_ONCE, Rebuild
from bptt_engine.scoring.alarms import Alarms, Turns
from bptt_engine.scoring.checker import Checker
from bptt_engine.scoring.judge import Listener
from bptt_engine.scoring.scorer import Scorer
from bptt_engine.sizes import POOL_BYTES
from bptt_engine.spec import ModelSpec
from bptt_engine.state import thresholds
from bptt_engine.state.cache import StreamCache, by_lane
from bptt_engine.state.layout import (
    FORECASTER_FILE,
    FORMAT_FILE,
    OUTCOMES_FILE,
    PROGRESS_FILE,
    REPORT_FILE,
    VOCABULARY_FILE,
    WEIGHTS_FILE,
    Layout,
    Progress,
)
from bptt_engine.state.merging import Weights
from bptt_engine.state.mutes import SlotFinder
from bptt_engine.state.pages import Runs
from bptt_engine.state.plans import PlanFiles
from bptt_engine.state.report import Report
from bptt_engine.state.shape import Shape
from bptt_engine.state.snapshot import Snapshot, merged_vocabulary
from bptt_engine.state.storage import Changes, MemoryStorage, Storage
from bptt_engine.state.vocabulary import Vocabulary
from bptt_engine.timeline.aggregation import PlacedRows
from bptt_engine.timeline.feed import Feed, cut_at_moves, place_events, rows_to_feed
from bptt_engine.timeline.labels import label_rows, take_labels, with_labels
from bptt_engine.training.loop import TrainingLoop
from bptt_engine.training.model import Model

DEFAULT_CACHE_BYTES = 2**30
EXPORT_BYTES, LEAST_WORTHWHILE_BYTES = 16 * 2**20, 2 * 2**20
MOST_ROWS_AT_ONCE = 2**18
MOVED_STEPS_AT_ONCE = 2048


class Engine:
    """Streams are known by their slots. Nothing is stored until the caller commits what `export` returns."""

    def __init__(
        self,
        spec: ModelSpec,
        storage: Storage,
        *,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        device: str = "auto",
        core: CoreFactory | None = None,
    ) -> None:
        """The spec must be settled, and the storage migrated."""
        names = WEIGHTS_FILE, VOCABULARY_FILE, REPORT_FILE, OUTCOMES_FILE, PROGRESS_FILE, FORMAT_FILE
        stored = storage.read([(name, 0, None) for name in names])
        weights, labels, self._stored_report, outcomes, self._stored_progress, shape = stored
        self._is_new = not shape
        self.report = Report.decode(self._stored_report)
        self._progress = Progress.decode(self._stored_progress)
        self._progress.first_threshold = self._progress.first_threshold or spec.anomaly_threshold
        self._vocabulary = Vocabulary(spec, labels)

        layout = Layout(spec)
        saved = safetensors.numpy.load(weights) if weights else {}
        self.model = Model(spec, layout, saved, choose_device(device, spec), core)
        if layout.lanes and not storage.read([(FORECASTER_FILE, 0, 1)])[0]:  # Snapshots leave it out.
            self.model.changed = True
        self.report.maturity = self.model.maturity
        beside_streams = self.model.nbytes + POOL_BYTES * len(self.model.branches)
        stream_budget = max(cache_bytes - beside_streams, cache_bytes // 2)
        self._cache = StreamCache(layout, self.model.core_sizes(), storage, stream_budget)
        self.streams_at_once = self._cache.streams_at_once
        self.rows_at_once = min(MOST_ROWS_AT_ONCE, EXPORT_BYTES // layout.step.itemsize)
        """`cache_bytes` holds if no call is given more than these, and `export` follows each that `needs_export`."""
        self._plans = PlanFiles(spec, storage)
        self._ahead = PlanFiles(spec, storage, whole_rows=True)
        self._cache.mutes.load(storage)
        self._alarms = Alarms(self._cache, storage)
        self._training = TrainingLoop(self.model, self._progress, self.report, storage)
        self._checker = Checker(self.model, self._cache, self.report, outcomes)
        scorer = Scorer(
            self.model,
            self._cache,
            self._progress,
            self.report,
            keep=self._keep_new_steps,
            checker=self._checker,
            listener=Listener(self._note_turns),
        )
        self._advance = Advance(self.model, self._cache, self._progress, scorer, self._training)
        self._rebuild: Rebuild | None = None
        self._epochs: Epochs | None = None
        if self._progress.reach not in (0, spec.training.longest_pass):
            self._start_afresh()  # The windows that were kept have another length.
        self._progress.reach = spec.training.longest_pass

    def find_streams_with(self, find_slots: SlotFinder) -> None:
        """Mutes that name streams need this."""
        self._cache.mutes.find_slots = find_slots

    def process(self, slots: np.ndarray, events: Events) -> None:
        """Score these events, and take every update that falls due. Late rows may leave streams `rebuilding`."""
        for _ in self.processing(slots, events):
            pass

    def processing(self, slots: np.ndarray, events: Events, *, keeps_state: bool = False) -> Iterator[None]:
        """The same, with a pause after each batch. The engine is fit for nothing else until the end.

        With `keeps_state`, an end only gives waiting rows their steps.
        """
        self._rebuild = None
        self._cache.mutes.forget_slots()
        streams = self._cache.fetch(slots)
        if not self.model.spec.future_covariates:
            yield from self._take(streams, events, keeps_state)
            return
        for chosen, part in cut_at_moves(self.model.spec, self._cache.clocks(slots), events):
            yield from self._take(streams[chosen], part, keeps_state)

    def _take(self, streams: np.ndarray, events: Events, keeps_state: bool) -> Iterator[None]:
        cache, spec = self._cache, self.model.spec
        rows = yield from self._place(streams, events)
        if keeps_state:
            rows.ends[:] = False
        self._note_threshold(streams)
        feed = Feed(spec, cache, streams, rows)
        yield from self._computed(self._advance.pausing(feed))
        if spec.outcomes and (filled := [value[:3] for value in feed.revised if not value.was_known]):
            self._checker.check_late_labels(*np.array(filled).T)
        due, waiting = revisions.collect(cache, streams, feed.revised, events.ends, merged=spec.aggregate is not None)
        if len(waiting):
            self._progress.stale = sorted({*self._progress.stale, *cache.slots[waiting].tolist()})
        self._queue_rebuilds(due)

    def _note_threshold(self, streams: np.ndarray) -> None:
        """These streams are about to get new steps."""
        known, threshold = self._cache.thresholds, self.model.spec.anomaly_threshold
        changed = thresholds.under_another(known.view, streams, threshold, self._progress.first_threshold)
        for stream in streams[changed].tolist():
            thresholds.hold_from(known.edit(stream), stream, self._cache.position.view.steps[stream], threshold)

    def _scored_under(self, streams: np.ndarray, runs: Runs) -> np.ndarray:
        """The threshold of each of these past steps."""
        owners, steps = streams.repeat(runs.counts), spans(runs.first, runs.counts)
        return thresholds.thresholds_at(self._cache.thresholds.view, owners, steps, self._progress.first_threshold)

    def _place(self, streams: np.ndarray, events: Events) -> Generator[None, None, PlacedRows]:
        cache, spec, values = self._cache, self.model.spec, self._vocabulary.number(events)
        labels = None
        if spec.outcomes and (chosen := label_rows(spec, cache, streams, events)).any():
            labels, events, values = take_labels(events, values, chosen), events.where(~chosen), values[~chosen]
        arrivals = place_events(spec, cache, streams, events, values)
        if arrivals.old.any() or arrivals.moves.any():
            detours = Detours(self.model, cache, self._progress, self._training, self._ahead)
            arrivals = detours.follow(streams, arrivals)
            self.report.steps_trained += detours.added_steps * spec.learning
            yield from self._computed(chain(detours.learn_old_rows(), self._renew_moved(detours.moved)))
        rows, unmatched = rows_to_feed(spec, cache, self._plans, streams, arrivals)
        self.report.plans_unmatched += unmatched
        if labels is not None:
            rows, unmatched = with_labels(spec, cache, streams, rows, labels)
            self.report.labels_unmatched += unmatched
        return rows

    def _renew_moved(self, moved: dict[int, Runs]) -> Iterator[None]:
        """List these streams' alarms under their new steps, and rebuild them at once."""
        if not moved:
            return
        cache = self._cache
        slots = cache.slots[list(moved)]
        self._cancel_rebuilds(slots)
        for stream, kept in moved.items():
            scored_under = self._scored_under(np.full(len(kept.counts), stream), kept)
            self._alarms.renumber(self.model.spec, self._vocabulary, stream, kept, scored_under)
        slots = cache.slots[[stream for stream, kept in moved.items() if len(kept.steps)]]
        for first in range(0, len(slots), STREAMS_AT_ONCE):
            rebuild = self._begin_rebuild(slots[first : first + STREAMS_AT_ONCE])
            while not rebuild.done:
                rebuild.go_on(MOVED_STEPS_AT_ONCE, self._keep_renewed_steps, self._note_turns)
                yield

    def _keep_new_steps(self, streams: np.ndarray, runs: Runs) -> None:
        spec = self.model.spec
        self._cache.history.append(runs)
        self.report.anomalies += self._alarms.note(spec, self._vocabulary, streams, runs, spec.anomaly_threshold)

    def _keep_renewed_steps(self, streams: np.ndarray, runs: Runs) -> None:
        self._cache.history.rewrite(runs)
        self._alarms.note(self.model.spec, self._vocabulary, streams, runs, self._scored_under(streams, runs))

    def _note_turns(self, turns: Turns) -> None:
        self._alarms.turn(self.model.spec, turns)

    def rebuild(self, slots: np.ndarray, from_steps: np.ndarray) -> None:
        """Have `catch_up` run these streams again, as if all their steps from these on had been revised."""
        self._rebuild = None
        streams = self._cache.fetch(slots)
        stops = self._cache.position.view.steps[streams]
        chosen = from_steps < stops
        revisions.mark(self._cache, streams[chosen], from_steps[chosen], stops[chosen])
        self._queue_rebuilds(streams[chosen])

    def _queue_rebuilds(self, streams: np.ndarray) -> None:
        if len(streams):
            progress, slots = self._progress, self._cache.slots[streams].tolist()
            progress.rebuilding = list(dict.fromkeys(progress.rebuilding + slots))
            progress.stale = sorted(set(progress.stale).difference(slots))

    def _cancel_rebuilds(self, slots: np.ndarray) -> None:
        progress, gone = self._progress, set(slots.tolist())
        progress.rebuilding = [slot for slot in progress.rebuilding if slot not in gone]
        progress.stale = [slot for slot in progress.stale if slot not in gone]

    @property
    def has_stale_streams(self) -> bool:
        """Whether any have revisions that are yet to earn their rebuild."""
        return bool(self._progress.stale)

    def rebuild_stale_streams(self) -> None:
        """Have `catch_up` run some of those anyway, when there is time to spare."""
        slots = np.array(self._progress.stale[: min(STREAMS_AT_ONCE, self.streams_at_once)], np.int64)
        self._queue_rebuilds(self._cache.fetch(slots))

    @property
    def rebuilding(self) -> bool:
        """Whether `catch_up` has work to do. That outlasts a restart."""
        return bool(self._progress.rebuilding or self._progress.remuting)

    def catch_up(self, most_steps: int) -> int:
        """Do about so many steps of the rebuilds that are due, and return how many."""
        progress = self._progress
        at_once = min(STREAMS_AT_ONCE, self.streams_at_once)
        if progress.remuting:
            job = progress.remuting[0]
            self._queue_rebuilds(remuting.carry_out(self.model.spec, self._cache, self._alarms, job, at_once))
            del progress.remuting[: not job.slots]
            return 0
        if self._rebuild is None:
            slots = np.array(progress.rebuilding[:at_once], np.int64)
            self._rebuild = self._begin_rebuild(slots)
        with self._computing():
            steps = self._rebuild.go_on(most_steps, self._keep_renewed_steps, self._note_turns)
        if self._rebuild.done:
            del progress.rebuilding[: len(self._rebuild.slots)]
            self._rebuild = None
        return steps

    def _begin_rebuild(self, slots: np.ndarray) -> Rebuild:
        rebuild = Rebuild(self.model, self._cache, self._progress, self._training, self._checker, slots)
        self._alarms.withdraw(slots, rebuild.first_rescored)
        return rebuild

    def repeat(
        self, request: int, slots: np.ndarray, passes: int, most_steps: int, deleted: np.ndarray | None = None
    ) -> bool:
        """Do about so many steps of further passes over these streams' last sequences. False once all are done.

        Call it with the same `request` until then, also after a restart. The `deleted` slots are passed over.
        """
        if self._progress.repeating != request:
            self._progress.repeating, self._progress.repeated_sequences, self._epochs = request, 0, None
        self._epochs = self._epochs or Epochs(
            self.model, self._cache, self._progress, self._training, self._checker, slots, passes
        )
        if deleted is not None:
            self._epochs.deleted = deleted
        if self._epochs.done:
            self._progress.repeating, self._epochs = 0, None
            return False
        with self._computing():
            while most_steps > 0 and not self._epochs.done:
                most_steps -= max(1, self._epochs.go_on())
                if self._cache.over_budget:
                    break
        return True

    def drop(self, slots: np.ndarray) -> None:
        """Delete streams, and all that is stored of their values. What the weights learned from them stays."""
        streams = self._cache.fetch(slots, to_clear=True)
        self._progress.open_sequences -= self._cache.count_open(streams)
        self._cancel_rebuilds(slots)
        self._rebuild = None
        self._cache.clear(streams)
        self._plans.forget(slots)
        self._ahead.forget(slots)
        self._alarms.drop(slots)
        self._training.forget(slots, after=np.zeros_like(slots))

    def revise(self, spec: ModelSpec) -> None:
        """Go on under a spec whose live fields were changed, unless that `needs_new_engine`. Mutes need `remute`."""
        self.model.revise(spec)

    def remute(self, spec: ModelSpec, slot_count: int) -> None:
        """Take up a spec's mutes, also in a new engine. `catch_up` applies those that came or went to past steps."""
        if spec.mutes != (before := self._cache.mutes.listed):
            self._progress.remuting += remuting.plan(before, spec, self._cache, slot_count)
            self._cache.mutes.take_up(spec.mutes)
            self._rebuild = None

    def restore(self, snapshot: Snapshot) -> None:
        """Roll the weights and the optimizer back to a snapshot that was `fitted`. Streams keep their place."""
        vocabulary = merged_vocabulary(snapshot, self.model.spec, self._vocabulary)
        self.model.load(safetensors.numpy.load(bytes(snapshot.files[WEIGHTS_FILE])))
        self._vocabulary, vocabulary.changed = vocabulary, True
        self._checker.restore(bytes(snapshot.files.get(OUTCOMES_FILE, b"")))
        self._start_afresh()  # The windows that were kept may be what the weights were rolled back from.

    def _start_afresh(self) -> None:
        """Replay nothing from before, and judge the gradients anew."""
        self._training.forget_all()
        self._progress.by_lag, self._progress.profiled_at = [], 0
        self.report.start_afresh(self.model.maturity)

    def adopt(self, merged: Weights) -> None:
        """Go on from the merged weights of a model's shards."""
        with self._computing():
            self.model.adopt(merged)
        self.report.maturity = self.model.maturity

    def extend_vocabulary(self, stored: bytes) -> None:
        """Take up the numbering of categories that a model's shards share."""
        self._vocabulary.merged(Vocabulary(self.model.spec, stored))

    def clocks(self, slots: np.ndarray) -> np.ndarray:
        """Each stream's `CLOCK`, after the rows that it has been given."""
        return self._cache.clocks(slots)

    def _computed(self, work: Iterator[None]) -> Iterator[None]:
        """Other engines may run during a pause, so each part of the work sets up the threads anew."""
        while True:
            with self._computing():
                try:
                    next(work)
                except StopIteration:
                    return
            yield

    def hidden_states(self, slots: np.ndarray) -> np.ndarray:
        """(streams, floats): the top layer's output in each lane, the numeric targets' first."""
        streams, parts = self._cache.fetch(slots), []
        for task, optimizer in self.model.branches:
            state = torch.from_numpy(by_lane(self._cache.networks[task.name].serving.view.packed[streams]))
            parts.append(optimizer.average.core.hidden(state).numpy(force=True).reshape(len(slots), -1))
        return np.concatenate(parts, axis=1)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        try:
            with kernels_only():
                yield
        except RuntimeError as error:
            if (device := self.model.device) == CPU:
                raise
            give_up(device)
            raise DeviceError(f"The device {device} failed: {error}") from error

    @property
    def _unexported_bytes(self) -> int:
        """Beside the weights."""
        return self._cache.unexported_bytes + self._plans.unexported_bytes + self._training.unexported_bytes

    @property
    def needs_export(self) -> bool:
        return self._cache.over_budget or self._unexported_bytes > EXPORT_BYTES

    @property
    def is_worth_exporting(self) -> bool:
        """Whether enough has changed to make up for writing the weights once more."""
        return self._unexported_bytes > max(LEAST_WORTHWHILE_BYTES, self.model.nbytes)

    @property
    def cached_bytes(self) -> int:
        return self._cache.nbytes + self.model.nbytes + self._training.nbytes

    def export(self) -> Changes:
        """All that changed since the last export. Storage must hold it before the engine next reads."""
        changes = Changes()
        self._alarms.export(changes)
        self._cache.export(changes)
        self._plans.export(changes)
        self._ahead.export(changes)
        self._training.export(changes)
        self._checker.export(changes)
        report, progress = self.report.encode(), msgspec.msgpack.encode(self._progress)
        changes.update(REPORT_FILE, self._stored_report, report)
        changes.update(PROGRESS_FILE, self._stored_progress, progress)
        if self.model.changed:
            with self._computing():
                self.model.store(changes)
        if self._vocabulary.changed:
            changes.replace(VOCABULARY_FILE, self._vocabulary.encode())
        if self._is_new:
            changes.replace(FORMAT_FILE, Shape.of(self.model.spec).encode())
        self._stored_report, self._stored_progress = report, progress
        self.model.changed = self._vocabulary.changed = self._is_new = False
        return changes


def warm_up() -> None:
    """Load or compile the default model's kernels, so that no event waits for that.

    The first stream is too short for a forecast, whose kernels a gateway is meanwhile compiling.
    """
    for steps, horizon in ((4, 1), (200, 24)):
        spec = ModelSpec(targets=["y"], categorical=[], time_column="time", horizon=horizon)
        engine = Engine(spec, MemoryStorage(), device="cpu")
        values, times = np.sin(np.arange(steps))[:, None], np.arange(steps) * 3_600_000_000
        engine.process(np.array([0]), Events(np.array([steps]), np.array([True]), values, times))
        engine.export()
