"""Changes of the spec that have overtaken a model's earlier events, so that later ones need not wait for those."""

import numpy as np

from bptt_engine.spec import ModelSpec
from workers.store.log import Entry

KEPT_TRAINING_FIELDS = "learning_rate", "momentum", "clip_norm"
WAIT_THEIR_TURN = "columns", "interval", "timezone", "learning"
"""Earlier rows were read and placed by the first three. Whoever freezes a model expects it to have learned them all."""


def can_overtake(before: ModelSpec, after: ModelSpec) -> bool:
    return all(getattr(before, name) == getattr(after, name) for name in WAIT_THEIR_TURN)


class SpecChanges:
    """A change stays in the log until the events before it are done, so a new trainer finds the same versions."""

    def __init__(self, oldest: ModelSpec) -> None:
        self.orders: list[Entry] = []
        self._specs = [oldest]
        self._last_turn = 0

    def add(self, order: Entry, spec: ModelSpec) -> None:
        self.orders.append(order)
        self._specs.append(spec)

    def finish_oldest(self) -> tuple[Entry, ModelSpec]:
        del self._specs[0]
        return self.orders.pop(0), self._specs[0]

    def versions(self, entries: np.ndarray) -> np.ndarray:
        """How many of the changes precede each entry."""
        return np.searchsorted([order.number for order in self.orders], entries)

    def next_turn(self, ready: np.ndarray) -> int:
        """Which of these versions goes next."""
        later = ready[ready > self._last_turn]
        self._last_turn = int((later if len(later) else ready).min(initial=len(self.orders)))
        return self._last_turn

    def spec(self, version: int) -> ModelSpec:
        """An event keeps the threshold and the rates under which it was accepted. All else is the newest."""
        then, now = self._specs[version], self._specs[-1]
        training = now.training.model_copy(update=then.training.model_dump(include=set(KEPT_TRAINING_FIELDS)))
        return now.model_copy(update={"anomaly_threshold": then.anomaly_threshold, "training": training})
