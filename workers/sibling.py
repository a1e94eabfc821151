"""A shard's side of keeping one set of weights, and one numbering of categories, with its model's other shards."""

import time
from typing import TYPE_CHECKING

from bptt_engine.state.merging import LINEAGE_FILE, Lineage, Weights
from bptt_engine.state.storage import Changes
from workers.merger import Merging, Offer, Reply
from workers.store.files import CATEGORIES_FILE, Files
from workers.store.keys import Keys
from workers.store.log import Log

if TYPE_CHECKING:
    from bptt_engine.engine import Engine

MERGING_SHARE = 0.04
"""Of the time. A shard merges as often as that allows."""
FIRST_MERGE_SECONDS, MOST_SLOWING = 0.02, 2
"""A merge counts as no slower than so many times the last, or the actor's start would keep shards apart for long."""


class Sibling:
    def __init__(self, log: Log, merger: Merging) -> None:
        self._log, self._merger = log, merger
        self._lineage = self._stored = Lineage.decode(log.read([(LINEAGE_FILE, 0, None)])[0])
        self._base: Lineage | None = None
        self._categories_bytes = 0
        self._usual_seconds = FIRST_MERGE_SECONDS
        self.merge_due_at = 0.0

    def has_unmerged_updates(self, engine: "Engine") -> bool:
        return self._count(engine) != self._base

    def merge(self, engine: "Engine") -> bool:
        """True if the engine's weights have changed."""
        started, lineage = time.monotonic(), self._count(engine)
        offer = Offer(self._log.keys, self._log.shards, self._base, lineage, None)
        merged = self._merger.merge(offer) if lineage == self._base else Reply.SEND_TENSORS
        if merged is Reply.SEND_TENSORS:
            merged = self._merger.merge(offer._replace(tensors=engine.model.shared()))
        if isinstance(merged, Weights):
            self.read_categories(engine)  # The other shards may have learned some that this one has not heard of.
            engine.adopt(merged)
            self._lineage = merged.lineage
        self._base = self._lineage
        now = time.monotonic()
        self._usual_seconds = min(now - started, MOST_SLOWING * self._usual_seconds)
        self.merge_due_at = now + self._usual_seconds / MERGING_SHARE
        return isinstance(merged, Weights)

    def read_categories(self, engine: "Engine") -> None:
        """The gateway has numbered those of every entry that has been fetched."""
        if engine.model.spec.categorical:
            files = Files(self._log.client, Keys(self._log.keys.incarnation))
            if files.read([(CATEGORIES_FILE, self._categories_bytes, 1)])[0]:
                stored = files.whole(CATEGORIES_FILE)
                engine.extend_vocabulary(stored)
                self._categories_bytes = len(stored)

    def forget_engine(self) -> None:
        """The next one may have more columns."""
        self._categories_bytes, self.merge_due_at = 0, 0.0

    def begin_era(self, restore: int, engine: "Engine", *, restored: bool) -> None:
        """Every shard comes to the same restore, so the updates that its weights have now are none's own.

        One that could not carry it out counts as having learned nothing, and so takes the others' weights.
        """
        if not restored:
            engine.model.changed = True
            for _, optimizer in engine.model.branches:
                optimizer.updates = 0
        updates = {name: [0] * self._log.shards + [count] for name, count in engine.model.updates.items()}
        self._lineage, self.merge_due_at = Lineage((restore, 0), updates), 0.0

    def export(self, engine: "Engine", changes: Changes) -> None:
        if self._count(engine) != self._stored:
            changes.replace(LINEAGE_FILE, self._lineage.encode())
            self._stored = self._lineage

    def _count(self, engine: "Engine") -> Lineage:
        """Whatever updates the lineage does not account for are this shard's."""
        updates = {}
        for name, total in engine.model.updates.items():
            updates[name] = counts = list(self._lineage.updates.get(name, [0] * (self._log.shards + 1)))
            counts[self._log.keys.shard] += total - sum(counts)
        self._lineage = Lineage((self._lineage.era[0], len(engine.model.spec.columns)), updates)
        return self._lineage
