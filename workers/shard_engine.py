"""A shard's engine: opened when it is needed, on files that are up to date, and kept in step with spec and siblings."""

import gc
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from bptt_engine.spec import ModelSpec
from bptt_engine.state.shape import Shape
from bptt_engine.state.storage import Changes, Storage
from workers.merger import Merging
from workers.sibling import Sibling
from workers.store.log import Log
from workers.store.shards import engine_slots

if TYPE_CHECKING:
    from bptt_engine.engine import Engine

EngineFactory = Callable[[ModelSpec, Storage], "Engine"]

IDLE_ENGINE_BYTES = 2**19


class ShardEngine:
    def __init__(self, log: Log, spec: ModelSpec, make_engine: EngineFactory, merger: Merging) -> None:
        self._log, self.spec, self._make_engine = log, spec, make_engine
        self.sibling = Sibling(log, merger) if spec.shards > 1 else None
        self.is_up_to_date = False
        """Whether the files are known to be laid out for `spec`, and any engine to have been built from it."""
        self.has_changed = False
        """Whether there is something to export for which no entry has moved on."""
        self._engine: Engine | None = None
        self._migration: Iterator[Changes] | None = None

    @property
    def is_rebuilding(self) -> bool:
        return self._engine is not None and self._engine.rebuilding

    @property
    def has_stale_streams(self) -> bool:
        return self._engine is not None and self._engine.has_stale_streams

    def measure(self) -> int:
        """The bytes that it holds."""
        return IDLE_ENGINE_BYTES + self._engine.cached_bytes if self._engine else 0

    def open(self) -> "Engine":
        if self._engine is None:
            self._engine = self._make_engine(self.spec, self._log)
            self._engine.find_streams_with(self._log.find_slots)
            self._engine.remute(self.spec, self._log.slot_count())
            self.measure()  # This loads the stored state now, when a failure to do so cannot pass for an entry's.
        return self._engine

    def open_for_entries(self) -> "Engine":
        """It knows the categories of all that have been fetched."""
        if self.sibling:
            self.sibling.read_categories(self.open())
        return self.open()

    def close(self) -> None:
        self._engine = None
        if self.sibling:
            self.sibling.forget_engine()
        gc.collect()  # Or its streams would stay in memory beside the next engine's.

    def follow(self, spec: ModelSpec) -> None:
        """Take up a changed spec. Where that needs a new engine, the caller must export this one and close it."""
        before, self.spec = self.spec, spec
        is_renamed = before.targets != spec.targets  # Remote write undoes a guess so.
        if is_renamed or before.needs_new_engine(spec):
            self.is_up_to_date = False
        else:
            self.open().revise(spec)
            self.open().remute(spec, self._log.slot_count())

    def migrate(self, seconds: float) -> None:
        """Do about this much of what the files need before an engine can open them."""
        if self._migration is None and Shape.read(self.spec, self._log) != Shape.of(self.spec):
            from bptt_engine.migrations import migrate  # It loads torch, as engines do.

            self._migration = migrate(self.spec, self._log, self._log.slot_count())
        deadline = time.monotonic() + seconds
        for changes in self._migration or ():
            if changes.deletes or changes.writes:
                self._log.store(changes)
            if time.monotonic() >= deadline:
                return
        self._migration, self.is_up_to_date = None, True

    def own_slots(self, slots: np.ndarray) -> np.ndarray:
        """By which the engine knows the streams that have these slots in the model."""
        return engine_slots(slots, self.spec.shards)

    def clocks(self, slots: np.ndarray) -> np.ndarray:
        return self.open().clocks(self.own_slots(slots))

    def rebuild(self, seconds: float, steps_at_once: int) -> None:
        """Do about this much of the rebuilds that are due."""
        engine, deadline = self.open(), time.monotonic() + seconds
        while engine.rebuilding:
            engine.catch_up(steps_at_once)
            self.has_changed = True
            if time.monotonic() >= deadline or engine.needs_export:
                break

    def merge(self) -> None:
        if self.sibling and self.sibling.merge(self.open()):
            self.has_changed = True

    def export(self) -> Changes:
        changes, self.has_changed = self.open().export(), False
        if self.sibling:
            self.sibling.export(self.open(), changes)
        return changes
