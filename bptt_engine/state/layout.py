"""Where a model's state lies in its files: written by the learner, read by `Results`."""

import numpy as np

from bptt_engine.spec import ModelSpec
from bptt_engine.state.storage import Range, RecordFile
from bptt_engine.timeline.grid import CLOCK, HELD_ROWS

WEIGHTS_FILE = "model/weights"
VOCABULARY_FILE = "model/vocabulary"

BAND = (0.1, 0.9)
"""The band whose coverage is reported, whichever quantiles a model answers with."""
NEXT_CHOICES = 16
"""How many of the likeliest next categories a forecast lists."""
SCORE_STEPS = 65_534
"""Anomaly scores are stored as 1 + this many levels; zero marks a step that was never written."""

LEAST_LOOKBACK = 3000
PAGE_BYTES = 4080  # With Redis's own header, a page then fills a 4 KiB allocation.
LEAST_PAGE_STEPS = 64


class Layout:
    """Column groups, sizes and record types that follow from a settled spec."""

    def __init__(self, spec: ModelSpec) -> None:
        self.columns = spec.columns
        targets = spec.targets or []

        def positions(names: list[str], *, categorical: bool) -> np.ndarray:
            chosen = [name for name in names if (name in (spec.categorical or [])) == categorical]
            return np.array([self.columns.index(name) for name in chosen], np.int64)

        self.numeric_targets = positions(targets, categorical=False)
        self.categorical_targets = positions(targets, categorical=True)
        self.numeric_covariates = positions(spec.covariates, categorical=False)
        self.categorical_covariates = positions(spec.covariates, categorical=True)
        self.numeric_outcomes = positions(spec.outcomes, categorical=False)
        self.categorical_outcomes = positions(spec.outcomes, categorical=True)
        self.categorical = positions(self.columns, categorical=True)
        self.predicted = np.concatenate(
            [self.numeric_targets, self.categorical_targets, self.categorical_outcomes, self.numeric_outcomes]
        )
        self.lanes = len(self.numeric_targets)
        """Numeric targets of a stream; the other predicted columns share one more lane."""

        # Where a step's time does not follow from its number, it travels as a last column.
        self.stores_times = spec.time_column is not None and (not spec.on_grid or spec.ends_take_a_step)
        self.width = len(self.columns) + self.stores_times
        self.season_slots = 2 if spec.seasons is None else len(spec.seasons)
        self.levels = np.array(sorted({*spec.quantiles, *BAND}))

        self.lookahead = spec.horizon if self.lanes else 0
        """Steps after a window that its loss needs."""
        training_lag = spec.training.longest_pass + spec.training.window_steps + self.lookahead + 2
        wanted_lookback = max(LEAST_LOOKBACK, 2 * max(spec.seasons or [0])) if self.lanes else 1
        self.ring_steps = 1 << (training_lag + wanted_lookback - 1).bit_length()
        """Recent steps that a learner holds in memory."""
        self.lookback = self.ring_steps - training_lag
        self.kept_steps = max(spec.history_steps, self.ring_steps)

        self.step = np.dtype(
            [
                ("actual", "f8", (self.width,)),
                ("expected", "f8", (len(self.predicted),)),
                ("surprise", "f2"),
                ("score", "u2"),
                ("culprit", "u1", (int(len(self.predicted) > 1),)),
            ]
        )
        self.page_steps = max(LEAST_PAGE_STEPS, PAGE_BYTES // self.step.itemsize)
        self.head = RecordFile("streams/head", self._head(spec))
        self.held = RecordFile("streams/held", np.dtype([("held_values", "f8", (HELD_ROWS, self.width))]))
        self.quality = RecordFile("streams/quality", self._quality(spec))

    def _head(self, spec: ModelSpec) -> np.dtype:
        """What changes with every event."""
        open_width = self.width if spec.aggregate else 0
        choices = (len(self.categorical_targets), NEXT_CHOICES)
        return np.dtype(
            [
                ("steps", "i8"),
                ("kept_from", "i8"),
                ("sequence_start", "i8"),
                ("clock", CLOCK),
                ("hidden_norm", "f4"),
                ("open_step", "i8"),  # One past the step that is still being aggregated; zero if none is.
                ("open_values", "f8", (open_width,)),
                ("open_counts", "f8", (open_width,)),
                # The forecast's level, unit and floor; and how many values there have been, if none was negative.
                ("origin", "f8", (self.lanes, 4)),
                ("forecast", "f4", (self.lanes, 2, spec.horizon)),  # Median and band width, in that unit.
                ("next_ids", "u2", choices),
                ("next_probabilities", "f4", choices),
                ("event_errors", "f8", (3,)),  # Recent error, that of repeating, and a count.
            ]
        )

    def _quality(self, spec: ModelSpec) -> np.dtype:
        """What changes once in many steps."""
        return np.dtype(
            [
                ("seasons", "i8", (self.season_slots,)),
                ("calibration", "f4", (self.lanes, len(self.levels), spec.horizon)),  # Quantiles, in band widths.
                ("record", "f8", (self.lanes, spec.horizon + 3)),  # Laid out as a `Tally`.
            ]
        )

    def page_name(self, slot: int, page: int) -> str:
        return f"history/{slot}/{page}"

    def history_ranges(self, slot: int, first: int, stop: int) -> list[Range]:
        """What to read for steps `first` up to `stop`; `decode_history` takes the answers."""
        ranges: list[Range] = []
        while first < stop:
            page, place = divmod(first, self.page_steps)
            count = min(stop - first, self.page_steps - place)
            ranges.append((self.page_name(slot, page), place * self.step.itemsize, count * self.step.itemsize))
            first += count
        return ranges

    def decode_history(self, ranges: list[Range], parts: list[bytes]) -> np.ndarray:
        padded = (part.ljust(length or 0, b"\0") for (_, _, length), part in zip(ranges, parts, strict=True))
        steps = np.frombuffer(bytearray().join(padded), self.step)
        skipped = steps["score"] == 0  # By a long gap. Late rows may have filled in values since.
        steps["expected"][skipped] = steps["surprise"][skipped] = np.nan
        steps["actual"][skipped[:, None] & (steps["actual"].view(np.int64) == 0)] = np.nan
        steps["actual"] += 0.0  # A late zero was stored with a sign.
        return steps
