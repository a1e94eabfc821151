"""How many trainers a pool should ask Ray for. One that cannot be placed is what an autoscaler answers."""

import math
from collections import deque

GROW_SECONDS, SHRINK_SECONDS = 10.0, 300.0
SPARE_FACTOR = 2
"""Trainers are let go only down to this many for each shard with a backlog, or they would soon be back."""


class Demand:
    def __init__(self, least: int, most: int, now: float) -> None:
        self._least, self._most = least, most
        self.trainers = least
        self._recent = deque([(now, 0.0)])

    def note(self, busy_shards: float, now: float) -> None:
        """`busy_shards` have a backlog. A shard trains on one trainer, so more trainers than those would not help."""
        self._recent.append((now, busy_shards))
        while self._recent[0][0] < now - SHRINK_SECONDS:
            self._recent.popleft()
        lasting = min(busy for at, busy in self._recent if at >= now - GROW_SECONDS)
        peak = max(busy for _, busy in self._recent)
        wanted = max(round(lasting), min(self.trainers, math.ceil(SPARE_FACTOR * peak)))
        self.trainers = max(self._least, min(wanted, self._most))
