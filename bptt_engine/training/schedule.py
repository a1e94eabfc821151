"""How many windows go into an update, and how many updates a window earns. Nothing here touches a tensor."""

import math
from typing import NamedTuple

from bptt_engine.models.task import Appetite
from bptt_engine.spec import ModelSpec

PAST_IN_ALL, MOST_UPDATES_A_WINDOW = 32, 4
"""Replayed windows beyond the first bound are spread over several updates, which learns faster."""
SPARSE_SHARE, MOST_SPARSE_UPDATES = 0.25, 8
"""Where fewer of the steps have labels, an update teaches less, and so there may be more."""
YOUTH_UPDATES = 256
"""For so many updates, a task's `youth_boost` multiplies them."""
PLENTY_LANES, PLENTY_STEPS = 32, 512
"""A batch this large needs no boost, which would only learn the sequences' first windows by heart."""
LEAST_AUTO_RATE = 0.5
"""Below this, a model has so many lanes that the fresh ones give variety enough."""
FULL_REPLAY_UPDATES = 64
"""After so many updates, replay falls towards a task's `mature_share`."""
MOST_ACTIVATIONS = 2**24
"""Steps times width in one pass: long sequences are learned in smaller batches."""


class Fresh(NamedTuple):
    """The new windows of a batch."""

    lanes: int
    steps: int = 0
    labelled_share: float = 1.0


class Plan(NamedTuple):
    replayed: int
    """Past windows in each update."""
    updates: int
    """The first has the fresh windows too."""


def replay_rate(spec: ModelSpec, auto_rate: float, updates_so_far: int, appetite: Appetite) -> float:
    """Past windows for each fresh one."""
    if spec.training.replay != "auto":
        return spec.training.replay
    if auto_rate < LEAST_AUTO_RATE:
        return 0
    return auto_rate * min(1, max(appetite.mature_share, FULL_REPLAY_UPDATES / updates_so_far))


def plan_updates(spec: ModelSpec, fresh: Fresh, rate: float, updates_so_far: int, appetite: Appetite) -> Plan:
    crowding = rate * max(1 / appetite.past_for_each_fresh, fresh.lanes / PAST_IN_ALL)
    is_sparse = fresh.labelled_share < SPARSE_SHARE
    updates = min(max(1, math.ceil(crowding)), MOST_SPARSE_UPDATES if is_sparse else MOST_UPDATES_A_WINDOW)
    replayed = round(rate * fresh.lanes / updates)
    young = spec.training.replay == "auto" and replayed > 0 and updates_so_far < YOUTH_UPDATES
    has_plenty = updates > MOST_UPDATES_A_WINDOW or (fresh.lanes >= PLENTY_LANES and fresh.steps >= PLENTY_STEPS)
    return Plan(replayed, updates * appetite.youth_boost if young and not has_plenty else updates)


def most_lanes(spec: ModelSpec, steps: int, classes: int) -> int:
    """How many lanes of this length fit in one pass, where a readout has up to so many classes."""
    width = max(spec.network.hidden_size * spec.network.layers, classes)
    return max(1, MOST_ACTIVATIONS // (min(steps, spec.training.recompute_steps or steps) * width))


def streams_a_batch(spec: ModelSpec, lanes_a_stream: int, steps: int, classes: int) -> int:
    return max(1, min(spec.training.batch_size, most_lanes(spec, steps, classes)) // lanes_a_stream)
