"""Mutes as users give and get them. A model keeps them in its spec."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
from pydantic import TypeAdapter, ValidationError

from bptt_engine.errors import DataError, NotFoundError
from bptt_engine.spec import ModelSpec, Mute
from bptt_engine.timeline.grid import format_times

_TIME = TypeAdapter(datetime)
_EXAMPLE = '{"from": "2026-03-01T22:00:00Z", "to": "2026-03-01T23:30:00Z", "streams": ["north"]}'
_BARE_DATE = re.compile(r"(19|20)\d\d(\d\d){0,2}")
"""Such as 2026 or 20260301, which would pass for seconds since 1970."""
EARLIEST_YEAR, LATEST_YEAR = 1700, 2200


def _read_time(name: str, given: Any, timezone: str) -> datetime:
    """One without an offset is in the model's zone, as that of an event is."""
    if isinstance(given, str) and _BARE_DATE.fullmatch(given):
        raise DataError(f"A mute's {name!r} is {given!r}. Write a date in full and with dashes, as in {_EXAMPLE}.")
    try:
        time = _TIME.validate_python(given)
    except ValidationError:
        raise DataError(
            f"A mute's {name!r} must be an ISO 8601 time, or seconds since 1970, as in {_EXAMPLE}."
        ) from None
    if not EARLIEST_YEAR <= time.year <= LATEST_YEAR:
        raise DataError(
            f"A mute's {name!r} lies in the year {time.year}. Use one from {EARLIEST_YEAR} to {LATEST_YEAR}."
        )
    return time if time.tzinfo else time.replace(tzinfo=ZoneInfo(timezone))


def with_mute(spec: ModelSpec, fields: Mapping[str, Any]) -> tuple[ModelSpec, Mute]:
    """Return the spec with a mute of these fields, and that mute."""
    if spec.settled and spec.time_column is None:
        raise DataError("Mutes go by the time, and this model's events have none. Send a time column to a new model.")
    if stray := fields.keys() - {"from", "to", "streams"}:
        raise DataError(f"A mute has no field {min(stray)[:80]!r}. Send one such as {_EXAMPLE}.")
    times = {name: _read_time(name, fields.get(name), spec.timezone).isoformat() for name in ("from", "to")}
    streams = fields.get("streams")
    if isinstance(streams, str):
        streams = [streams]
    (mute,) = ModelSpec.parse({"mutes": [times | {"streams": streams}]}).mutes
    if any(other.id == mute.id for other in spec.mutes):
        return spec, mute
    return spec.patched({"mutes": [*spec.mutes, mute]}), mute


def without_mute(spec: ModelSpec, mute_id: str) -> ModelSpec:
    others = [mute for mute in spec.mutes if mute.id != mute_id]
    if len(others) == len(spec.mutes):
        raise NotFoundError(f"The model has no mute {mute_id[:80]!r}. Its list of mutes gives their ids.")
    return spec.patched({"mutes": others})


def describe_mute(spec: ModelSpec, mute: Mute) -> dict[str, Any]:
    start, stop = format_times(np.array(mute.span), spec.timezone)
    return {"id": mute.id, "from": start, "to": stop, "streams": mute.streams}


def muted_at(spec: ModelSpec, names: list[str], time: int) -> np.ndarray:
    """Which of these streams a mute covers at a time, in microseconds."""
    current = [mute for mute in spec.mutes if mute.span[0] <= time < mute.span[1]]
    named = {name for mute in current for name in mute.streams or ()}
    return np.array([name in named for name in names], bool) | any(mute.streams is None for mute in current)
