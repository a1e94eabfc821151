"""A model's counters and report, as its status and the metrics show them."""

from dataclasses import dataclass
from typing import Any

import msgspec

from bptt_engine.spec import ModelSpec
from bptt_engine.state.report import Report
from bptt_engine.timeline.admission import WHY_DROPPED, DropReason
from workers.store.log import SetAside
from workers.store.model import parse_spec


@dataclass(frozen=True)
class ModelState:
    name: str
    spec: ModelSpec
    report: Report
    trainers: list[str]
    """The live trainers that hold its shards. An idle shard may have none."""
    streams: int
    set_aside: list[SetAside]
    """At most 100 of the entries that were set aside."""
    oldest_waiting_entry: int | None
    commit_seconds: float
    dropped: dict[DropReason, int]
    """Accepted events that could not be used."""
    events_accepted: int
    events_processed: int
    events_deleted: int
    """Accepted for streams that were deleted before their turn."""
    events_set_aside: int
    backlog_bytes: int
    commits: int
    next_entry: int
    events_late: int
    dropped_at: int
    """When an event was last dropped, in seconds since 1970."""

    @property
    def events_dropped(self) -> int:
        return sum(self.dropped.values())

    @property
    def backlog(self) -> int:
        return self.events_accepted - self.events_processed - self.events_deleted - self.events_set_aside


def read_state(reply: list[Any]) -> ModelState:
    """From what `survey.lua` says of one model."""
    name, shards, streams, set_aside, dropped, text, commit_seconds, *counters = reply
    spec, (stored_reports, trainers, oldest) = parse_spec(text), zip(*shards, strict=True)
    reports = [msgspec.json.decode(text, type=SetAside) for text in set_aside[1::2]]
    by_reason = {reason: int(count or 0) for reason, count in zip(WHY_DROPPED, dropped, strict=True)}
    report = Report.pooled(list(map(Report.decode, stored_reports)), spec)
    by_reason["no_step"] = report.rows_unmatched
    return ModelState(
        name.decode(),
        spec,
        report,
        list(dict.fromkeys(trainer.decode() for trainer in trainers if trainer)),
        streams,
        sorted(reports, key=lambda report: report.entry),
        min((int(entry) for entry in oldest if entry), default=None),
        float(commit_seconds or 0),
        by_reason,
        *(int(counter or 0) for counter in counters),
    )
