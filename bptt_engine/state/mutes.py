"""Which times of which streams a model's mutes cover."""

from collections.abc import Callable

import numpy as np
from pydantic import TypeAdapter

from bptt_engine.spec import Mute
from bptt_engine.state.storage import Changes, Storage
from bptt_engine.state.watching import MUTES_FILE

_MUTES = TypeAdapter(list[Mute])

SlotFinder = Callable[[list[str]], list[int]]
"""Gives the slots of those of some names that are streams."""


class Mutes:
    """Mutes name streams, also ones that are yet to come, and an engine knows only slots. So it has to ask."""

    find_slots: SlotFinder

    def __init__(self) -> None:
        self.find_slots = lambda _names: []
        self._slots: dict[int, list[int]] = {}
        self.take_up([])
        self._stored = self.listed

    def load(self, storage: Storage) -> None:
        self.take_up(_MUTES.validate_json(storage.read([(MUTES_FILE, 0, None)])[0] or b"[]"))
        self._stored = self.listed

    def export(self, changes: Changes) -> None:
        if self.listed is not self._stored:
            changes.replace(MUTES_FILE, _MUTES.dump_json(self.listed))
            self._stored = self.listed

    def take_up(self, mutes: list[Mute]) -> None:
        self.listed = mutes
        self._firsts, self._stops = np.array([mute.span for mute in mutes], np.int64).reshape(-1, 2).T
        self.forget_slots()

    def __bool__(self) -> bool:
        return bool(self.listed)

    def forget_slots(self) -> None:
        """Streams may have come or gone."""
        self._slots.clear()

    def cover(self, slots: np.ndarray, first_times: np.ndarray, last_times: np.ndarray) -> np.ndarray:
        """Which of some steps, each of a stream and from one time to another, touch a mute. A time may be NaN."""
        covered = np.zeros(len(slots), bool)
        earliest, latest = np.fmin.reduce(first_times, initial=np.inf), np.fmax.reduce(last_times, initial=-np.inf)
        for index in np.flatnonzero((self._firsts <= latest) & (self._stops > earliest)).tolist():
            within = (self._firsts[index] <= last_times) & (first_times < self._stops[index])
            if names := self.listed[index].streams:
                if index not in self._slots:
                    self._slots[index] = self.find_slots(names)
                within &= np.isin(slots, self._slots[index])
            covered |= within
        return covered
