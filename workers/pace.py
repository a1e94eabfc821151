"""How much of a backlog fits in a slice of time. Work is counted in steps, since one row can stand for thousands."""

import numpy as np

from bptt_engine.costs import costs_of
from bptt_engine.events import Events, starts
from bptt_engine.intervals import BUSINESS_DAYS, DAY, DAYS, MICROSECONDS, MONTHS
from bptt_engine.spec import ModelSpec

FIRST_STEPS_PER_SECOND, LEAST_STEPS_PER_SECOND = 100_000.0, 100.0
MOST_GROWTH = 4
REBUILT_STEPS_AT_ONCE = 512
"""This and the first pace are the default model's. A costlier one gets fewer."""
TOLERATED_EXCESS = 2
"""A slice is left whole unless it has this many times the steps, or takes this many times as long, as planned."""

_UNIT_MICROSECONDS = np.full(MONTHS + 1, np.inf)
_UNIT_MICROSECONDS[[MICROSECONDS, DAYS, BUSINESS_DAYS, MONTHS]] = 1, DAY, 7 / 5 * DAY, 365.25 / 12 * DAY


class Pace:
    """It goes by the shard's last slices, and at first by its spec."""

    def __init__(self, spec: ModelSpec) -> None:
        costs = costs_of(spec)
        self.window, self.batch = spec.training.window_steps, max(1, spec.training.batch_size // costs.lanes)
        self.rebuilt_steps = max(1, int(REBUILT_STEPS_AT_ONCE / costs.step_work))
        self._longest_gap = costs.longest_gap
        self._steps_per_second = FIRST_STEPS_PER_SECOND / costs.step_work
        self._depth = self.window

    def grant(self, pending: np.ndarray, seconds: float) -> np.ndarray:
        """Steps for the first few, or all, of these streams: whole windows of whole batches where there are such."""
        budget = self._steps_per_second * seconds
        # A lone stream costs far more a step than a batch of them, so depth has to prove itself too.
        depth = min(budget / len(pending), MOST_GROWTH * self._depth)
        steps = np.minimum(pending, max(1, int(depth // self.window)) * self.window)
        return steps[: self._fitting(steps, seconds)]

    def _fitting(self, steps: np.ndarray, seconds: float) -> int:
        fitting = int(np.searchsorted(steps.cumsum(), self._steps_per_second * seconds, "right"))
        return fitting if fitting == len(steps) else max(1, fitting // self.batch) * self.batch

    def count_steps(self, clocks: np.ndarray, events: Events) -> np.ndarray:
        """About how many steps each row takes, with the gap before it: one until its stream's interval is known."""
        assert events.times is not None
        has_rows, before = events.counts > 0, np.roll(events.times, 1).astype(float)
        before[starts(events.counts)[has_rows]] = clocks["newest_time"][has_rows]
        intervals = _UNIT_MICROSECONDS[clocks["unit"]] * np.maximum(clocks["size"], 1)
        gaps = (events.times - before) / intervals.repeat(events.counts)
        return np.where((gaps > 1) & (gaps <= self._longest_gap), gaps, 1).astype(np.int64)

    def shorten(self, granted: np.ndarray, first: np.ndarray, steps: np.ndarray, seconds: float) -> np.ndarray | None:
        """Fewer rows than were granted, if their `steps` are too many. `first` is each stream's place in those."""
        if steps.sum() <= TOLERATED_EXCESS * granted.sum():
            return None
        total = np.append(0, steps.cumsum())
        allowed = self.grant(total[first + granted] - total[first], seconds)
        first, granted = first[: len(allowed)], granted[: len(allowed)]
        rows = np.searchsorted(total, total[first] + allowed, "right") - 1 - first
        rows = np.minimum(np.maximum(rows, 1), granted)
        return rows[: self._fitting(total[first + rows] - total[first], seconds)]

    def record(self, counts: np.ndarray, steps: int, took_seconds: float, allowed_seconds: float) -> None:
        """`counts` are the streams' rows."""
        rate = steps / max(took_seconds, 1e-6)
        # A short, small slice says little: it is mostly the fixed cost of a call.
        if rate > self._steps_per_second or took_seconds > allowed_seconds / 2:
            self._steps_per_second = max(LEAST_STEPS_PER_SECOND, min(rate, MOST_GROWTH * self._steps_per_second))
        deepest = int(counts.max(initial=0)) * steps // max(1, int(counts.sum()))
        self._depth = max(self.window, deepest, self._depth // 2)
