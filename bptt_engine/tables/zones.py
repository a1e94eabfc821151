"""From the time on a wall clock to UTC, by the zone that the model or the table names."""

import contextlib
import re
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from bptt_engine.errors import DataError
from bptt_engine.intervals import DAY, HOUR, MINUTE
from bptt_engine.tables.words import setting, shown
from bptt_engine.timeline.clock import zone_table

_OFFSET = re.compile(
    r"(?<![a-z])(?:utc|gmt|\((?=[-+]\d\d:))(?![a-z])(?: ?([-+\u2212]) ?(\d\d?)(?::?(\d\d))?)?", re.IGNORECASE
)
_REGION = re.compile(r"\b(?:Africa|America|Asia|Atlantic|Australia|Europe|Indian|Pacific|US)/[A-Z][\w/-]{2,40}")
_ABBREVIATION = re.compile(r"(?<![A-Za-z])(?:[CE]ES?T|MES?Z|(?:[CEMP]|AE)[SD]T|[BIJ]ST)(?![A-Za-z])")


@lru_cache(maxsize=256)
def offset_in_name(name: str) -> int | None:
    """The microseconds ahead of UTC that a name such as `Time (UTC+1)` gives its column."""
    if not (found := _OFFSET.search(name)):
        return None
    sign, hours, minutes = found.groups("0")
    return (int(hours) * HOUR + int(minutes) * MINUTE) * (1 if sign == "+" else -1)


def zone_named_in(column: str, preamble: str) -> str | None:
    """The zone that a table gives its local times. An abbreviation does not say when clocks change."""
    if re.search(r"\b(?:UTC|GMT)\b(?! ?[-+]0?[1-9])", preamble):
        preamble = ""  # The times are in UTC, wherever they were taken.
    if region := _REGION.search(f"{column} {preamble}"):
        with contextlib.suppress(ZoneInfoNotFoundError, ValueError, OSError):
            return ZoneInfo(region[0]).key
    if hint := _ABBREVIATION.search(column) or re.search(r"\b(?:UTC|GMT) ?[-+][\d:]+", preamble):
        raise DataError(
            f"The times in {shown(column)} have no offset, and the table mentions {shown(hint[0])}, which does not say "
            f"when clocks change. Create the model with their zone, as in {setting(timezone='Europe/Berlin')} or, for "
            f"UTC+1 all year, {setting(timezone='Etc/GMT-1')}."
        )
    return None


def localized(walls: np.ndarray, timezone: str, streams: np.ndarray | None) -> np.ndarray:
    if timezone == "UTC":
        return walls
    changes, offsets = zone_table(timezone)

    def offset_at(times: np.ndarray) -> np.ndarray:
        return offsets[np.searchsorted(changes, times, side="right") - 1]

    before, after = walls - offset_at(walls - DAY), walls - offset_at(walls + DAY)
    fits_before, fits_after = before + offset_at(before) == walls, after + offset_at(after) == walls
    times = np.where(fits_after & ~fits_before, after, before)
    # Where clocks go back an hour comes twice, and the order of a stream's rows shows where the second begins.
    doubled = np.flatnonzero(fits_before & fits_after & (before != after))
    newest_first = len(doubled) and np.sign(np.diff(walls)).sum() < 0 and walls[0] > walls[-1]
    previous: dict[int, int] = {}
    for row in doubled[:: -1 if newest_first else 1].tolist():
        stream = 0 if streams is None else int(streams[row])
        if stream in previous and times[row] <= previous[stream] < times[row] + DAY:
            times[row] = after[row]
        previous[stream] = int(times[row])
    return times
