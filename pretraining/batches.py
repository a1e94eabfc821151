"""Batches for pretraining, described by the code that describes a user's streams."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from bptt_engine.forecasting.features import origins, trackers
from bptt_engine.forecasting.features.dates import NO_HOLIDAYS
from bptt_engine.forecasting.features.history import LANE, History, Passage
from bptt_engine.forecasting.features.origins import Origins
from bptt_engine.forecasting.features.regression import NOTHING_KNOWN, Known
from bptt_engine.forecasting.sampling import HORIZONS, draw_horizons
from bptt_engine.intervals import UNKNOWN
from bptt_engine.state.trackers import TRACKER
from bptt_engine.timeline.clock import zone_table
from pretraining.calendars import made_up_holidays
from pretraining.generators import KNOWN_COLUMNS, LONGEST, generate

LANES, STEPS, ORIGINS = 96, 72, 3
"""Of a batch: its lanes, the steps that the core reads, and the origins in each lane."""
WHOLE_PATHS, PATH_HORIZONS = 0.2, 32
"""In this share of the batches a lane has one origin with so many even horizons, whose sum teaches the total's band."""
SETTLING_STEPS, TRACKED_STEPS = 24, 200
"""The core's first steps have no origin, and trackers start this long before them."""
LATENESS_POWER, LEAST_STOP = 0.4, 4
"""Most windows lie late in their series, and some so early that it has only so many steps."""
LEAST_SINCE_TURN = 4
"""Steps from a lasting turn to the stop of a window that follows it."""
AFTER_TURNS = 0.75
"""Of the windows of a series that has a turn, the share that follow it. By chance alone, too few would."""
POOL, RENEWED = 768, 32
"""Series are drawn from a pool, of which so many are replaced for each batch."""
COUNTRIES, NAMED_HOLIDAYS = 16, 0.4
"""Made-up calendars, and the share of batches in which the forecaster is told their holidays."""
USES, LEAST_KEPT, KEPT = 4, 150, 600
LOOKBACK = 4000

_KNOWN = Known(np.arange(1, KNOWN_COLUMNS + 1), np.zeros(KNOWN_COLUMNS, np.bool_))


class Batch(NamedTuple):
    inputs: np.ndarray
    """(STEPS, LANES, inputs)"""
    truth: np.ndarray
    origins: Origins
    origin_steps: np.ndarray
    origin_lanes: np.ndarray


class Source:
    """An endless, seeded supply of batches."""

    def __init__(self, random: Generator) -> None:
        self._random, self._made = random, 0
        self._countries = [made_up_holidays(random) for _ in range(COUNTRIES)]
        self._ring = np.zeros((POOL, 1 + KNOWN_COLUMNS, 1 << LONGEST.bit_length()))
        self._lanes, self._horizons = np.zeros(POOL, LANE), np.zeros(POOL, np.int64)
        self._has_known, self._turns = np.zeros(POOL, np.bool_), np.zeros((POOL, 2), np.int64)
        self._renew(POOL)

    def _renew(self, count: int) -> None:
        for row in np.arange(self._made, self._made + count) % POOL:
            values, known, kind, phase, self._turns[row] = generate(self._random, self._countries[row % COUNTRIES])
            self._ring[row, 0, : len(values)] = values
            self._ring[row, 1 : 1 + len(known), : len(values)] = known
            self._lanes[row] = (row, 0, 0, len(values), *kind.seasons, 0, phase, *kind.interval)
            self._horizons[row], self._has_known[row] = kind.horizon, len(known) > 0
        self._made += count

    def batches(self) -> Iterator[Batch]:
        """Describing a batch costs more than learning it, so each is learned a few times, far apart."""
        kept: deque[Batch] = deque(maxlen=KEPT)
        for number in itertools.count():
            if number % USES == 0 or len(kept) < LEAST_KEPT:
                kept.append(self.batch())
                yield kept[-1]
            else:
                yield kept[self._random.integers(len(kept))]

    def _windows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The first step of each, its earliest origin, and its stop."""
        random, lanes = self._random, self._lanes[rows]
        ends = lanes["stop"] - self._horizons[rows] // 2
        stops = np.maximum((ends * random.random(LANES) ** LATENESS_POWER).astype(np.int64), LEAST_STOP)
        turns, lengths = self._turns[rows].T * (random.random(LANES) < AFTER_TURNS)
        # Earlier origins would teach that a turn is always near, or that one odd value is a new level.
        evident = turns + (lengths > 1)
        since = np.where(lengths > 1, random.integers(LEAST_SINCE_TURN, SETTLING_STEPS + 2 * lanes["short"]), 0)
        stops = np.where(lengths > 0, np.maximum(np.minimum(turns + since, ends), evident + 1), stops)
        first = np.maximum(stops - STEPS, 0)
        return first, np.maximum(np.where(first > 0, first + SETTLING_STEPS, stops // 3), evident), stops

    def batch(self) -> Batch:
        self._renew(RENEWED)
        random, country = self._random, self._random.integers(COUNTRIES)
        rows = random.choice(POOL, LANES, replace=False)
        lanes, horizons = self._lanes[rows], self._horizons[rows]
        first, earliest, stops = self._windows(rows)
        history = History(self._ring, lanes, LOOKBACK, zone_table("UTC"), NO_HOLIDAYS)
        groups = np.where(self._has_known[rows], COUNTRIES, rows % COUNTRIES)
        told = (groups - country) % COUNTRIES < NAMED_HOLIDAYS * COUNTRIES
        groups = np.where(told | self._has_known[rows], groups, -1)

        ahead = _even_horizons(horizons) if random.random() < WHOLE_PATHS else _drawn_horizons(random, horizons)
        count = ahead.shape[1]
        steps = random.integers(earliest[:, None], stops[:, None], (LANES, count))
        inputs = np.zeros((STEPS, LANES, trackers.INPUTS), np.float32)
        truth, described, order = np.full((STEPS, LANES), np.nan, np.float32), [], []
        for group in np.unique(groups):
            chosen = np.flatnonzero(groups == group)
            some = history._replace(lanes=lanes[chosen])
            if 0 <= group < COUNTRIES:
                some = some._replace(holidays=self._countries[group])
            tracked = _track(some, first[chosen], stops[chosen])
            inputs[: len(tracked.inputs) - 1, chosen] = tracked.inputs[1:]
            truth[: len(tracked.inputs) - 1, chosen] = tracked.truth[1:]
            known = _KNOWN if group == COUNTRIES else NOTHING_KNOWN
            repeated = some._replace(lanes=some.lanes.repeat(count))
            found, _ = origins.describe(repeated, known, steps[chosen].ravel(), np.concatenate(ahead[chosen]))
            described.append(found._replace(plans=found.plans[:, :, :0]))
            order.append(chosen)
        origin_lanes = np.concatenate(order)
        joined = Origins(*map(np.concatenate, zip(*described, strict=True)))
        return Batch(inputs, truth, joined, (steps - first[:, None])[origin_lanes].ravel(), origin_lanes.repeat(count))


def _drawn_horizons(random: Generator, longest: np.ndarray) -> np.ndarray:
    """(lanes, origins, horizons), as is the next."""
    horizons = draw_horizons(random.random((LANES * ORIGINS, HORIZONS)), longest.repeat(ORIGINS))
    return horizons.reshape(LANES, ORIGINS, -1)


def _even_horizons(longest: np.ndarray) -> np.ndarray:
    return 1 + np.arange(PATH_HORIZONS) * longest[:, None, None] // PATH_HORIZONS


def _track(history: History, first: np.ndarray, stops: np.ndarray) -> trackers.Steps:
    fresh, run_up = np.zeros(len(first), TRACKER), np.minimum(first, TRACKED_STEPS)
    undated = history.lanes.copy()  # Dates cost most of the time, and few leave a trace in a tracker.
    undated["unit"] = UNKNOWN
    trackers.track(history._replace(lanes=undated), Passage(first - run_up, run_up, run_up), fresh)
    return trackers.track(history, Passage(first, stops - first, stops - first), fresh)
