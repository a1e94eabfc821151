"""From the time on a wall clock to UTC, by the zone that the model or the table names."""

import re
from zoneinfo import available_timezones

import numpy as np
import polars as pl

from bptt_engine.errors import DataError
from bptt_engine.intervals import DAY, HOUR, MINUTE
from bptt_engine.tables.spellings import ZONE_NAME
from bptt_engine.tables.words import folded, setting, shown
from bptt_engine.timeline.clock import zone_table

_OFFSET_CELL = rf"^(?:(?:utc|gmt)?[-+](?:1[0-4]|0?\d|(?:1[0-4]|0\d):?[034][05])|{ZONE_NAME})$"
"""Minutes and seconds are left out: their writers do not agree on the sign."""
_MOST_TIME_COLUMNS = 6
_OFFSET = re.compile(r"(?<![a-z])(?:utc|gmt|\((?=[-+]\d\d:))(?![a-z])(?: ?([-+\u2212]) ?(\d\d?)(?::?(\d\d))?)?")
_REGION = re.compile(r"\b(?:Africa|America|Asia|Atlantic|Australia|Europe|Indian|Pacific|US)/[A-Z][\w/-]{2,40}")
_ABBREVIATION = re.compile(r"(?<![A-Za-z])(?:[CE]ES?T|MES?Z|(?:[CEMP]|AE)[SD]T|[BIJ]ST)(?![A-Za-z])")
_ZONE_COLUMN = re.compile(r"((utc|gmt|tz|time) ?)?offset|(utc|gmt) ?offset.*|.*(time ?zone|zeitzone).*|tz( cd)?")


def is_named_zone(name: str) -> bool:
    return bool(_ZONE_COLUMN.fullmatch(folded(name)))


def offset_in_name(name: str) -> int | None:
    """The microseconds ahead of UTC that a name such as `Time (UTC+1)` gives its column."""
    if not (found := _OFFSET.search(folded(name))):
        return None
    sign, hours, minutes = found.groups("0")
    return (int(hours) * HOUR + int(minutes) * MINUTE) * (1 if sign == "+" else -1)


def as_offsets(cells: pl.Series) -> pl.Series:
    """A column of offsets in the form that follows a time; null where a cell is none."""
    return cells.str.strip_chars().str.to_lowercase().str.replace(r"^(\d)", "+$1").str.extract(_OFFSET_CELL, 0)


def zone_named_in(column: str, preamble: str) -> str | None:
    """The zone that a table gives its local times. An abbreviation does not say when clocks change."""
    if re.search(r"\b(?:UTC|GMT)\b(?! ?[-+]0?[1-9])", preamble):
        preamble = ""  # The times are in UTC, wherever they were taken.
    if (region := _REGION.search(f"{column} {preamble}")) and region[0] in available_timezones():
        return region[0]
    if hint := _ABBREVIATION.search(column) or re.search(r"\b(?:UTC|GMT) ?[-+][\d:]+", preamble):
        raise DataError(
            f"The times in {shown(column)} have no offset, and the table mentions {shown(hint[0])}, which does not say "
            f"when clocks change. Create the model with their zone, as in {setting(timezone='Europe/Berlin')} or, for "
            f"UTC+1 all year, {setting(timezone='Etc/GMT-1')}."
        )
    return None


def check_zone_column(name: str, cells: pl.Series, time_columns: list[str]) -> None:
    """Times beside their offset are as often in UTC as on the local clock."""
    zones = cells.drop_nulls().unique(maintain_order=True)
    if zones.str.contains(r"(?i)^\s*(?:z|(?:etc/)?(?:utc|gmt))?[-+0:.\s]*$").all():
        return
    if as_offsets(zones).null_count() or len(time_columns) == _MOST_TIME_COLUMNS:
        example = zones[0] if zones[0] in available_timezones() else "Europe/Berlin"
        fix = f"their zone, as in {setting(timezone=example)}"
    else:
        fix = setting(time_column=[*time_columns, name])
    raise DataError(
        f"Column {shown(name)} gives a zone or an offset, such as {shown(zones[0])}. If the times are local, create "
        f"the model with {fix}. If they are in UTC, create it with {setting(timezone='Etc/UTC')}."
    )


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
