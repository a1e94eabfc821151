"""Bring what streams have already scored and learned into line with mutes that were added or deleted since."""

import numpy as np

from bptt_engine import revisions
from bptt_engine.scoring import rhythm
from bptt_engine.scoring.alarms import Alarms
from bptt_engine.spec import ModelSpec, Mute
from bptt_engine.state.cache import StreamCache
from bptt_engine.state.rhythms import CELL_TIME, has_rhythm
from bptt_engine.state.watching import Remuting
from bptt_engine.timeline.clock import offset_at, zone_table
from bptt_engine.timeline.moments import grid_times


def plan(before: list[Mute], after: ModelSpec, cache: StreamCache, slot_count: int) -> list[Remuting]:
    """A job for each mute that came or went, with the streams that it may concern."""
    old, new = ({mute.id: mute for mute in mutes} for mutes in (before, after.mutes))
    jobs = []
    for name, mute in (old | new).items():
        if (name in old) == (name in new):
            continue
        slots = np.array(cache.mutes.find_slots(mute.streams) if mute.streams else range(slot_count), np.int64)
        first_time, stop_time = mute.span
        clocks = cache.clocks(slots)
        has_reached = clocks["next_step"] > 0
        if after.on_grid:
            has_reached &= clocks["newest_time"] + clocks["size"] >= first_time
        if has_reached.any():
            jobs.append(Remuting(first_time, stop_time, name in new, slots[has_reached].tolist()))
    return jobs


def carry_out(spec: ModelSpec, cache: StreamCache, alarms: Alarms, job: Remuting, most_streams: int) -> np.ndarray:
    """Take some streams off the job. Return those whose history has its times, which are to be rebuilt."""
    slots = np.array(job.slots[:most_streams], np.int64)
    del job.slots[:most_streams]
    streams = cache.fetch(slots)
    if job.is_muted:
        alarms.mute(slots, job.first_time, job.stop_time)
        _erase_from_rhythms(spec, cache, streams, job)
    first, stop = np.array([_kept_steps_within(spec, cache, stream, job) for stream in streams.tolist()]).T
    chosen = first < stop
    revisions.mark(cache, streams[chosen], first[chosen], stop[chosen])
    return streams[chosen]


def _erase_from_rhythms(spec: ModelSpec, cache: StreamCache, streams: np.ndarray, job: Remuting) -> None:
    if not cache.layout.lanes:
        return
    position, zone, rhythms = cache.position.edit(streams), zone_table(spec.timezone), cache.rhythms
    fine = streams[has_rhythm(position.clock.take(streams), position.steps[streams])]
    first, last = ((time + offset_at(zone, time)) // CELL_TIME for time in (job.first_time, job.stop_time - 1))
    for place in rhythms.fetch(cache.slots[fine]).tolist():
        rhythm.erase(rhythms.cells[place], rhythms.changed[place], first, last)


def _kept_steps_within(spec: ModelSpec, cache: StreamCache, stream: int, job: Remuting) -> tuple[int, int]:
    """Their first and their stop. An aggregated step counts from its own time to the next one's."""
    one = np.array([stream])
    oldest, stop = cache.oldest_steps(one), cache.position.view.steps[one]
    steps = np.arange(oldest[0], stop[0])
    if cache.layout.stores_times:
        times = last_times = cache.history.read(cache.slots[one], oldest, stop - oldest).steps["actual"][:, -1]
    else:
        times = grid_times(spec, cache, one.repeat(len(steps)), steps)
        last_times = grid_times(spec, cache, one.repeat(len(steps)), steps + 1) - 1 if spec.aggregate else times
    within = steps[(job.first_time <= last_times) & (times < job.stop_time)]
    return (int(within[0]), int(within[-1]) + 1) if len(within) else (0, 0)
