"""A model's running account of its training and of how good its answers were. Nothing is steered by it."""

import math
from bisect import bisect_left
from typing import Any, Literal

import msgspec
import numpy as np

from bptt_engine.spec import ModelSpec
from bptt_engine.state.measures import describe_measures
from bptt_engine.state.tallies import quality

NORM_BOUNDS = (1e-6, 1e-4, 1e-3, 0.003, 0.01, 0.03, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 100.0, 1e4)
HISTORY_POINTS = 128
SMOOTHING = 0.02
READY_AFTER_UPDATES = 16
OVERFLOW_LOG_NORM = 88.0

Diagnosis = Literal["healthy", "vanishing", "exploding", "window_too_short"]
ADVICE: dict[Diagnosis, str] = {
    "healthy": "Gradients stay a usable size, and nothing shows that they are cut short. Nothing to change.",
    "vanishing": "Almost no gradient reaches earlier steps, so the network cannot learn from the past. "
    "Use cell 'lru' for long memories (lstm and gru keep more than elman), or fewer layers. "
    "If you raised training.learning_rate, lower it: the state may have saturated.",
    "exploding": "Gradients grow as they travel back or far exceed clip_norm, or training has made the model worse "
    "than a new one. Lower training.learning_rate and restore a snapshot, or use cell lstm, gru or lru.",
    "window_too_short": "Gradient is still travelling where backpropagation stops, so older causes get no credit. "
    "Raise training.backprop_steps (under 'auto', window_steps), or use method 'rtrl' with cell 'lru'.",
}
PATIENCE_UPDATES = 400
"""How long a model may learn nothing before that counts against it."""
LEAST_USUAL_LOSS = 0.5
"""Of an untrained model, as losses are scaled. A flat stretch of a series costs less, and is no yardstick."""


def smoothed(average: float | None, value: float, rate: float = SMOOTHING) -> float:
    return value if average is None else average + rate * (value - average)


class Point(msgspec.Struct):
    update: int
    norm: float
    loss: float


class Report(msgspec.Struct):
    updates: int = 0
    maturity: int = 0
    """Updates that the present weights have had, here or before a snapshot."""
    steps_trained: int = 0
    lanes_skipped: int = 0
    anomalies: int = 0
    clipped: int = 0
    share_clipped: float | None = None
    loss: float | None = None
    hidden_norm: float | None = None
    norm: float | None = None
    """Of the newest update's gradient, before clipping."""
    typical_log_norm: float | None = None
    norm_buckets: list[int] = msgspec.field(default_factory=lambda: [0] * (len(NORM_BOUNDS) + 1))
    norm_sum: float = 0.0
    by_layer: dict[str, float] = {}
    by_lag: list[float] = []
    share_cut: float | None = None
    """Of the profiled lanes, those whose gradient stopped short of their sequence's beginning."""
    sampled_losses: list[float] = []
    """On profiled steps not yet learned: of the network, of a constant in its place, and of an untrained model."""
    history: list[Point] = []
    tally_sums: list[list[float]] = []
    skill: float | None = None
    coverage: float | None = None
    error_by_horizon: list[float] = []
    measures: bytes = b""
    labels_unmatched: int = 0

    @staticmethod
    def decode(data: bytes) -> "Report":
        return msgspec.msgpack.decode(data, type=Report) if data else Report()

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    def note_update(self, norm: float, loss: float, clip_norm: float) -> None:
        self.updates += 1
        rate = max(SMOOTHING, 1 / self.updates)
        self.norm, self.loss = norm, smoothed(self.loss, loss, rate)
        self.typical_log_norm = smoothed(self.typical_log_norm, math.log(norm + 1e-30), rate)
        self.clipped += norm > clip_norm
        self.share_clipped = smoothed(self.share_clipped, float(norm > clip_norm), rate)
        self.norm_buckets[bisect_left(NORM_BOUNDS, norm)] += 1
        self.norm_sum += norm
        self._extend_history(Point(self.updates, norm, self.loss))

    def _extend_history(self, newest: Point) -> None:
        """Keep evenly spaced points of the whole run, and the newest."""
        stride = 1 << (newest.update // HISTORY_POINTS).bit_length()
        if self.history and self.history[-1].update % stride:
            self.history.pop()
        if len(self.history) >= HISTORY_POINTS - 1:
            self.history = [point for point in self.history if point.update % stride == 0]
        self.history.append(newest)

    def note_overflow(self) -> None:
        """A gradient too large for floats: no update was taken, but the diagnosis should know."""
        self.typical_log_norm = smoothed(self.typical_log_norm, OVERFLOW_LOG_NORM)

    def note_restore(self, updates: int) -> None:
        """Weights arrived that have had this many updates. The counters go on; what described the old ones goes."""
        self.maturity, self.typical_log_norm = updates, None
        self.by_lag, self.sampled_losses = [], []

    def note_quality(self, tally: np.ndarray, decay: float, horizon: int) -> None:
        total = tally + decay * np.array(self.tally_sums) if self.tally_sums else tally
        self.tally_sums = total.tolist()
        self.skill, self.coverage, self.error_by_horizon = quality(total, horizon).values()

    def note_measures(self, measures: np.ndarray, *, has_forecasts: bool) -> None:
        """Where a model has numeric targets, its skill is that of their forecasts."""
        self.measures = measures.tobytes()
        if not has_forecasts and (naive := float(measures["naive"].sum())) > 0:
            self.error_by_horizon = [float(measures["own"].sum()) / naive]
            self.skill = 1 - self.error_by_horizon[0]

    @property
    def status(self) -> str:
        return "ready" if self.maturity >= READY_AFTER_UPDATES else "warming_up"

    def summary(self, spec: ModelSpec) -> dict[str, Any]:
        names = ("status", "steps_trained", "updates", "loss", "skill", "coverage", "error_by_horizon")
        labels = {"labels_unmatched": self.labels_unmatched} if spec.outcomes else {}
        metrics = describe_measures(spec, self.measures)
        return {name: getattr(self, name) for name in names} | labels | {"metrics": metrics}

    def gradients(self, spec: ModelSpec) -> dict[str, Any]:
        diagnosis = self.diagnosis(spec)
        return {
            "norm": self.norm,
            "clip_norm": spec.training.clip_norm,
            "share_clipped": self.share_clipped,
            "hidden_norm": self.hidden_norm,
            "by_layer": self.by_layer,
            "by_lag": self.by_lag,
            "diagnosis": diagnosis,
            "advice": ADVICE[diagnosis],
            "history": msgspec.to_builtins(self.history),
        }

    def diagnosis(self, spec: ModelSpec) -> Diagnosis:
        """Read the typical norm and the profile by lag, in the light of what the model has learned.

        A profile alone proves little: gradient rightly fades where the past does not matter, and rightly peaks at
        the window's edge where the cause lies there.
        """
        if (self.typical_log_norm or 0) > math.log(100 * max(1, spec.training.clip_norm)):
            return "exploding"
        if self.status != "ready" or not self.sampled_losses:
            return "healthy"
        loss, constant_loss, untrained_loss = self.sampled_losses
        mature = self.maturity >= PATIENCE_UPDATES
        # A series may be pure chance, but whoever names outcomes expects the inputs to explain them.
        stuck = not spec.targets and mature and loss > 0.98 * constant_loss
        # One bad sample must not raise an alarm, so the loss of all recent updates has to agree.
        loss = min(loss, self.loss or loss)
        if loss > (1.15 if stuck else 2 if mature else 3) * max(untrained_loss, LEAST_USUAL_LOSS):
            return "exploding"
        if loss < 0.25 * untrained_loss or spec.network.cell == "reservoir":
            return "healthy"

        profile = np.array(self.by_lag)
        quarter = max(1, len(profile) // 4)
        near, far = profile[:quarter].max(), profile[-quarter:].mean()
        if far > 10 * near:
            return "exploding"
        forgets_at_once = len(profile) > 8 and profile[8:].max() < 1e-7 * near
        if forgets_at_once or (stuck and far < 1e-3 * near):
            return "vanishing"
        is_cut = spec.training.method == "truncated" and (self.share_cut or 0) > 0.1
        # Over a long reach, a sound forecaster's memory of the level can keep most of the gradient alive.
        tolerated = 1 / 3 if len(profile) < 16 else 0.9 if spec.targets else 0.5
        return "window_too_short" if is_cut and (stuck or far > tolerated * near) else "healthy"
