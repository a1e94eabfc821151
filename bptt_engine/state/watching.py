"""Stored types of the watch over a stream: its incidents, its slow climbs, and its days and weeks.

They are part of the format that `layout.py` defines.
"""

from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from numpy import ndarray

SIGNALS, TAIL_EDGES = 7, 3
LEAK_PERIODS = 3

MUTES_FILE = "model/mutes"
"""As in a spec, the mutes that the streams have been brought into line with, or are being."""

CALM, OPEN, RECOVERED, ACCEPTED, MUTED = range(5)
"""An incident's states. The last three are ways to have ended that still bear on the next steps."""

INCIDENT = np.dtype(
    [
        ("age", "i8"),  # In steps.
        ("seconds", "f8"),  # The same as a time.
        ("season", "i8"),
        ("anchor", "f8"),  # The reference is this, plus the drift since, plus the value of earlier seasons.
        ("drift", "f8"),
        ("seasonal", "f8"),
        ("unusual_past", "f8"),  # On the far side of the reference, where values stop being ordinary.
        ("first_value", "f4"),
        ("tooth_end", "f4"),  # These two outlast the incident: where a sawtooth's last jump ended,
        ("tooth_jump", "f4"),  # and the first one's size, with its sign. Zero if there is none.
        ("noise", "f4"),  # The usual error.
        ("wander", "f4"),  # How far the series usually strays from such a reference, over the root of the steps.
        ("reach", "f4"),  # How far from it the first step lay, with its sign.
        ("residual", "f4"),  # Smoothed.
        ("edges", "f4", (TAIL_EDGES,)),  # The detector's, as it began.
        ("calm_steps", "i4"),
        ("state", "u1"),
        ("cause", "u1"),
        ("fits_rhythm", "?"),  # Whether the reference began as usual for its time of day.
        ("has_bars", "?"),  # What follows is the detector's, from before it got used to the incident.
        *((name, "f4", (SIGNALS,)) for name in ("highest", "record", "usual")),
        ("centre", "f8"),
    ],
    align=True,
)
"""A column's newest incident."""

LEAK = np.dtype(
    [
        ("level", "f8"),  # The mean of the last period.
        ("origin", "f8"),  # The level at which the present climb began.
        ("hops", "f4"),
        ("usual_rise", "f4"),
        ("usual_before", "f4"),  # As it was when the climb began; zero if too little was known.
        ("record", "f4"),  # The longest of earlier climbs.
        ("rises", "i4"),
        ("has_level", "?"),
    ],
    align=True,
)
"""Follows a column's level for a steady climb, or fall."""

CELL = np.dtype(
    [
        *((name, "f4") for name in ("low", "high", "mean")),
        ("leap", "f4"),  # The largest error.
        ("departure", "f4"),  # Of the mean, from what earlier weeks suggested. NaN if they suggested nothing.
        ("lap", "u2"),  # Which turn of the ring it is from; zero if it is empty.
        ("in_incident", "?"),
    ],
    align=True,
)
"""A quarter of an hour of a fine-grained stream's column."""

OPEN_CELL = np.dtype(
    [
        ("number", "i8"),  # Quarters of an hour since 1970, on the wall clock.
        ("stop", "i8"),  # The first step of the next.
        ("quiet_until", "i8"),  # A number: no departure alarms before it.
        ("total", "f8"),
        *((name, "f4") for name in ("count", "low", "high", "leap")),
        *((name, "f4") for name in ("usual_low", "usual_high", "usual_leap")),  # What recurs at this time of day.
        ("departure", "f4"),  # That of the last cell.
        ("usual_stair", "f4"),  # A rise or fall that recurs at this time of day, and stays. Zero if none does.
        ("in_incident", "?"),
        ("usually_still", "?"),
    ],
    align=True,
)
"""The cell that is being filled."""

VERDICT = np.dtype(
    [
        *((name, "f8") for name in ("actual", "expected", "lower", "upper")),
        ("score", "f4"),
        ("has_band", "?"),
        ("in_incident", "?"),
    ]
)
"""How a column's newest step was judged. The band is that of the newest step that had a value."""


class Incidents(NamedTuple):
    columns: Annotated[ndarray, INCIDENT, "predicted"]
    leaks: Annotated[ndarray, LEAK, "predicted_numbers", LEAK_PERIODS]


class OpenCells(NamedTuple):
    columns: Annotated[ndarray, OPEN_CELL, "lanes"]


class Verdicts(NamedTuple):
    columns: Annotated[ndarray, VERDICT, "predicted"]
    newest_time: Annotated[ndarray, "f8"]
    """Where steps store their times; zero before the first."""


class Remuting(msgspec.Struct):
    """Times that were muted, or no longer are, and the streams that have yet to hear of it."""

    first_time: int
    stop_time: int
    is_muted: bool
    slots: list[int]


def rhythm_file(slot: int) -> str:
    """The file that holds a fine-grained stream's ring of `CELL`s, each for all its numeric targets."""
    return f"rhythm/{slot}"


def anomalies_file(slot: int) -> str:
    """The file that holds a stream's own recent anomalies, in the form of the model's list."""
    return f"anomalies/{slot}"
