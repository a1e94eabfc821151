"""What a rebuild takes over of a stream's watch, because it may be older than the history."""

import numpy as np

from bptt_engine.state.cache import StreamCache
from bptt_engine.state.watching import CALM, MUTED, OPEN


def take_long_memory(cache: StreamCache, streams: np.ndarray, scratch: StreamCache, places: np.ndarray) -> None:
    """For a run that begins later than its streams did."""
    leaks = scratch.incidents.edit(places).leaks
    for name in ("hops", "usual_rise", "record"):
        leaks[name][places] = cache.incidents.view.leaks[name][streams]
    cells = scratch.open_cells.edit(places).columns
    cells["quiet_until"][places] = cache.open_cells.view.columns["quiet_until"][streams]


def take_incidents(cache: StreamCache, streams: np.ndarray, scratch: StreamCache, places: np.ndarray) -> np.ndarray:
    """For a run that has reached the first step that it renews. Returns which streams are then in an incident.

    One that began earlier goes on, whether or not the run has seen it begin.
    """
    ours, theirs = scratch.incidents.edit(places).columns[places], cache.incidents.view.columns[streams]
    rewound = (cache.position.view.steps[streams] - scratch.position.view.steps[places]).clip(0)[:, None]
    theirs["seconds"] *= 1 - rewound / np.maximum(theirs["age"], 1)
    theirs["age"] -= rewound
    theirs["calm_steps"] = np.maximum(theirs["calm_steps"] - rewound, 0)
    is_unknown = (ours["state"] == CALM) | (ours["age"] != theirs["age"])
    taken = np.isin(theirs["state"], (OPEN, MUTED)) & (theirs["age"] >= 0) & is_unknown
    taken |= (rewound == 0) & ((ours["state"] == OPEN) != (theirs["state"] == OPEN))
    ours[taken] = theirs[taken]
    scratch.incidents.edit(places).columns[places] = ours
    scratch.verdicts.edit(places).columns["in_incident"][places] = ours["state"] == OPEN
    return np.count_nonzero(ours["state"] == OPEN, axis=1) > 0
