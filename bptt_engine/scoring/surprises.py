"""How unlikely a step was: a number among its column's errors, and a category among the model's surprises."""

import numpy as np

from bptt_engine.jit import inlined

TAILS = (0.4, 0.05, 0.01)
"""A number's error is ranked against running estimates of the sizes that these shares of its errors exceed."""
TAIL_NATS = tuple(-np.log(TAILS))
FIRST_PACE, PACE_HALVED_AFTER, LEAST_PACE = 0.16, 150, 0.025
"""How fast those estimates move: at first, and in the end."""
FIRST_EDGE_A_NAT = 0.6
"""Where they start, in halves of the forecast's band."""
LEAST_EDGE = 1e-3
EDGES_APART = 1.05
FAR_BEYOND_EDGE = 100
"""An error of so many times an estimate doubles it."""

LEAST_CATEGORY_NATS = 7.0
CATEGORY_SPREADS = 7.0
"""The bar of categories lies so many standard deviations above their mean surprise."""
CATEGORY_WARM_UP = 256
CATEGORY_MEMORY = 5000
YOUNG_CATEGORY_PACE = 4
"""Until that many events have come, the mean moves so many times as fast as that of all."""
NOVEL_AFTER = 500
"""A new label alarms after so many events without one."""


@inlined
def number_surprise(detector: np.void, size: float) -> float:
    """Minus the log of the share of errors at least this large. Then learn from this one."""
    edges = detector["edges"]
    pace = max(FIRST_PACE * PACE_HALVED_AFTER / (detector["seen"] + PACE_HALVED_AFTER), LEAST_PACE)
    below, below_nats, lower, lower_nats, rise, run = 0.0, 0.0, 0.0, 0.0, 0.0, 1.0
    for rung in range(len(TAILS)):
        edge = max(edges[rung] or FIRST_EDGE_A_NAT * TAIL_NATS[rung], EDGES_APART * below)
        if size > below:
            lower, lower_nats, rise, run = below, below_nats, TAIL_NATS[rung] - below_nats, edge - below
        leap = 2.0 if size > FAR_BEYOND_EDGE * edge else 1 + pace * (1 + rung) * ((size > edge) - TAILS[rung])
        edges[rung] = max(edge * leap, LEAST_EDGE)
        below, below_nats = edge, TAIL_NATS[rung]
    if size <= below:
        return lower_nats + rise * (size - lower) / run
    return below_nats + max(rise / np.log(below / lower), 1.0) * np.log(size / below)  # A Pareto tail.


@inlined
def category_excess(usual: np.void, nats: float, novel: bool, pace: float, crowd_nats: float) -> float:
    """Compare a surprise with what is usual in the whole model, whose streams may each be too short to tell."""
    bar = max(usual["mean"] + CATEGORY_SPREADS * np.sqrt(usual["variance"]), LEAST_CATEGORY_NATS) + crowd_nats
    excess = nats / bar
    if novel:  # A network is slow to learn that new labels have stopped coming.
        excess = max(excess, np.log1p(usual["since_novel"]) / np.log(NOVEL_AFTER))
    usual["count"] += 1
    usual["since_novel"] = 0 if novel else usual["since_novel"] + 1
    warm = usual["count"] > CATEGORY_WARM_UP
    young_rate = YOUNG_CATEGORY_PACE / (usual["count"] - 1 + YOUNG_CATEGORY_PACE)
    rate = max(young_rate, 1 / CATEGORY_MEMORY) * (pace if warm else 1)
    distance = min(nats, bar) - usual["mean"]
    usual["mean"] += rate * distance
    usual["variance"] = (1 - rate) * (usual["variance"] + rate * distance**2)
    return excess if warm else 0.0
