"""Carry over what a numeric model had learned, from its weights alone.

The old forecaster makes up series: each value is drawn from its own forecast, so they follow whatever it had learned of
seasons, dynamics and covariates. The new one is trained on them until it foresees them about as well.
"""

from collections.abc import Mapping

import numpy as np
import safetensors.numpy

from bptt_engine.engine import Engine
from bptt_engine.events import Events
from bptt_engine.intervals import parse_interval
from bptt_engine.migrations.format_1.old_forecaster import OldForecaster
from bptt_engine.results import Results
from bptt_engine.spec import ModelSpec, TrainingSpec
from bptt_engine.state.layout import CLOCK, VOCABULARY_FILE, WEIGHTS_FILE, Layout
from bptt_engine.state.storage import MemoryStorage
from bptt_engine.state.vocabulary import FIRST_LABEL, Vocabulary
from bptt_engine.timeline.grid import calendar_seasons

LANES, ROUND_STEPS, MOST_ROUNDS = 16, 128, 40
OPENING_STEPS, SETTLING_STEPS = 32, 128
"""A series opens with noise, and then needs a while to become the old forecaster's own."""
WORTH_TEACHING, TAUGHT = 1.25, 1.08
"""The new forecaster's error over the old one's. Under the first, it knows as much from its pretraining."""
TRAINING = TrainingSpec(replay=2, learning_rate=0.02)
"""The rate falls in a line to nothing at the last round. It was chosen on chaotic maps and lagged covariates."""
BAND_REACH = 1.28
"""From the median to the edge of the 80% band, in standard deviations."""
COVARIATE_MEMORIES = (0.0, 0.0, 0.7, 0.95)
"""How much of a covariate is left a step later. The old weights do not say, so the streams differ."""
FLOORS = (-0.5, 0.1, 0.3, 3.0)
"""Where a series' lowest value lies, in its ranges. The old forecaster never saw where zero lay; the new does."""
UNJUDGED_ROUNDS = 2
"""After these, both forecasters have seen a few seasons."""
MEAN_DEVIATION = 0.8
"""Of a standard normal variable. The old forecaster read covariates in that unit."""
LARGEST_VALUE = 1e6
USUAL_SEASONS = [24, 168]


class Lesson:
    def __init__(
        self, spec: ModelSpec, old: Mapping[str, np.ndarray], vocabulary: bytes, seasons: list[int] | None
    ) -> None:
        self.old, self._layout = old, Layout(spec)
        self._going_on = self._layout.lanes > 0
        if not self._going_on:
            return
        seasons = _guessed_seasons(spec) if seasons is None else seasons
        plain = {"time_column": None, "interval": "event", "aggregate": None, "history_steps": ROUND_STEPS}
        self._spec = spec.model_copy(
            update=plain | {"seasons": [*filter(None, seasons)], "training": TRAINING, "learning": False}
        )
        stats = {name: array for name, array in old.items() if name.startswith("columns/")}
        files = {WEIGHTS_FILE: safetensors.numpy.save(stats), VOCABULARY_FILE: vocabulary}
        self._storage = MemoryStorage({name: bytearray(data) for name, data in files.items()})
        self._engine = Engine(self._spec, self._storage, device="cpu")
        self._labels = Vocabulary(spec, vocabulary).labels
        self._series = _MadeUpSeries(spec, old, seasons)
        self._rounds = 0

    def go_on(self) -> bool:
        """Take one round. False once the lesson is over."""
        if not self._going_on:
            return False
        values, old_errors = self._series.next_steps(ROUND_STEPS)
        slots, counts = np.arange(len(values)), np.full(len(values), ROUND_STEPS)
        events = Events(counts, np.zeros(len(slots), bool), values.reshape(-1, values.shape[2]), None, self._labels)
        self._engine.process(slots, events)
        self._storage.apply(self._engine.export())
        self._rounds += 1
        if self._rounds > UNJUDGED_ROUNDS:
            ratio = np.median(self._errors(slots) / old_errors)
            enough = TAUGHT if self._engine.model.spec.learning else WORTH_TEACHING
            self._going_on = ratio > enough and self._rounds < MOST_ROUNDS
            rate = TRAINING.learning_rate * (1 - (self._rounds - 1) / MOST_ROUNDS)
            self._engine.revise(self._spec.patched({"learning": True, "training": {"learning_rate": rate}}))
        return self._going_on

    def _errors(self, slots: np.ndarray) -> np.ndarray:
        """Of each lane, in the last round."""
        results, layout = Results(self._spec, self._storage), self._layout
        pages = [results.scores(slot, None, ROUND_STEPS)["columns"] for slot in slots.tolist()]
        columns = [page[layout.columns[at]] for page in pages for at in layout.numeric_targets]
        return np.array([np.abs(np.array(each["expected"], float) - each["actual"]).mean() for each in columns])

    def weights(self) -> dict[str, np.ndarray]:
        """The new forecaster's tensors. It counts as having had the old one's updates, and has a fresh optimizer."""
        if not self._layout.lanes:
            return {}
        taught = self._engine.model.export()
        averages = {name: array for name, array in taught.items() if name.startswith("average/series.")}
        same = {name.removeprefix("average/"): array for name, array in averages.items()}
        return averages | same | {"updates/series": self.old["steps"]}


def _guessed_seasons(spec: ModelSpec) -> list[int]:
    """For weights that come without streams."""
    if spec.seasons is not None:
        return spec.seasons
    if not spec.on_grid:
        return [0, 0]
    if spec.interval is None:
        return USUAL_SEASONS
    clock = np.zeros(1, CLOCK)
    clock["unit"], clock["size"] = parse_interval(spec.interval)
    return calendar_seasons(spec, clock)[0, :2].tolist()


class _MadeUpSeries:
    def __init__(self, spec: ModelSpec, old: Mapping[str, np.ndarray], seasons: list[int]) -> None:
        self._layout = layout = Layout(spec)
        self._streams, self._known = -(-LANES // layout.lanes), old["columns/known"][layout.categorical_covariates]
        lanes = self._streams * layout.lanes
        self._forecaster = OldForecaster(spec, old, seasons, lanes, SETTLING_STEPS + MOST_ROUNDS * ROUND_STEPS)
        self._random = np.random.default_rng(spec.seed)
        self._memories = np.resize(COVARIATE_MEMORIES, (self._streams, 1))
        self._numbers = np.zeros((self._streams, len(layout.numeric_covariates)))
        self._ids = np.full((self._streams, len(self._known)), FIRST_LABEL)
        self._median, self._reach, self._step = np.zeros(lanes), np.full(lanes, BAND_REACH), 0
        self._offsets = np.zeros(lanes)
        settling = self.next_steps(SETTLING_STEPS)[0][:, OPENING_STEPS:, layout.numeric_targets]
        low, high = settling.min(axis=1).ravel(), settling.max(axis=1).ravel()
        self._offsets = (high - low) * self._random.choice(FLOORS, lanes) - low

    def next_steps(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """(streams, count, columns) with categories as their places among the labels, and each lane's mean error."""
        layout, errors = self._layout, np.zeros(len(self._median))
        rows = np.full((self._streams, count, len(layout.columns)), np.nan)
        for step in range(count):
            error = self._reach / BAND_REACH * self._random.normal(size=len(errors))
            values = (self._median + error).clip(-LARGEST_VALUE, LARGEST_VALUE)
            errors += np.abs(error) / count
            self._move_covariates()
            rows[:, step, layout.numeric_targets] = (values + self._offsets).reshape(self._streams, -1)
            rows[:, step, layout.numeric_covariates] = self._numbers
            rows[:, step, layout.categorical_covariates] = np.where(
                self._known > FIRST_LABEL, self._ids - FIRST_LABEL, np.nan
            )
            numbers, ids = self._numbers.repeat(layout.lanes, axis=0), self._ids.repeat(layout.lanes, axis=0)
            forecast = self._forecaster.step(values, numbers / MEAN_DEVIATION, ids)
            self._step += 1
            if self._step >= OPENING_STEPS:
                self._median, self._reach = np.nan_to_num(forecast).clip(-LARGEST_VALUE, LARGEST_VALUE)
        return rows, errors + np.finfo(float).tiny

    def _move_covariates(self) -> None:
        random, memories = self._random, self._memories
        self._numbers = memories * self._numbers + np.sqrt(1 - memories**2) * random.normal(size=self._numbers.shape)
        drawn = random.integers(FIRST_LABEL, np.maximum(self._known, FIRST_LABEL + 1), self._ids.shape)
        self._ids = np.where(random.random(self._ids.shape) < memories, self._ids, drawn)
