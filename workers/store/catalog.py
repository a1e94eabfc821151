"""Reading models, their streams and their results; and deleting models."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, cast

import msgspec
import numpy as np
import redis

from bptt_engine.errors import NotFoundError
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import ANOMALIES_FILE, FORMAT_FILE, REPORT_FILE, WEIGHTS_FILE
from bptt_engine.state.report import Report
from bptt_engine.state.shape import Shape
from bptt_engine.timeline.admission import WHY_DROPPED, DropReason
from workers.store.connection import run_script
from workers.store.errors import MigratingError
from workers.store.files import BIRTHS, Files, ledger_file
from workers.store.keys import EXPIRING, Keys
from workers.store.leases import live_trainers, sweep_trash
from workers.store.log import SetAside

SEARCH_PAGE = 10_000
SURVEYED_AT_ONCE = 200
SWEEP_ROUNDS = 50
MIGRATION_WAIT_SECONDS, MIGRATION_POLL_SECONDS = 60.0, 0.1


@lru_cache(maxsize=4096)
def parse_spec(text: bytes) -> ModelSpec:
    return ModelSpec.from_stored(text)


def unknown_model(name: str) -> NotFoundError:
    return NotFoundError(f"There is no model {name!r}. Post events to create it; GET /v1/models lists the models.")


def unknown_stream(model: str, name: str) -> NotFoundError:
    return NotFoundError(f"Model {model!r} has no stream {name!r}. Post events to create it.")


@dataclass(frozen=True)
class ModelState:
    name: str
    spec: ModelSpec
    report: Report
    trainer: str | None
    """The live trainer that holds the model. An idle model may have none."""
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


@dataclass(frozen=True)
class Survey:
    models: list[ModelState]
    trainers: int
    memory_used_bytes: int
    memory_limit_bytes: int


@dataclass(frozen=True)
class Model:
    """One incarnation of a model, open for reading."""

    name: str
    spec: ModelSpec
    files: Files

    @property
    def keys(self) -> Keys:
        return Keys(self.files.incarnation)

    def streams(self, first: int, count: int, search: str = "") -> tuple[dict[str, int], int]:
        """A page of names with their slots, in the order of the slots, and how many match in all."""
        if not search:
            return self._page(first, count), cast(int, self.files.client.zcard(self.keys.streams))
        found = list(self._matching(search))
        return dict(found[first : first + count]), len(found)

    def streams_from(self, slot: int, count: int) -> dict[str, int]:
        """The first so many names whose slots are not below this one. Unlike pages, deletions do not shift these."""
        listed = self.files.client.zrangebyscore(self.keys.streams, slot, "+inf", 0, count, withscores=True)
        return {name.decode(): int(found) for name, found in cast(list[tuple[bytes, float]], listed)}

    def slots(self, search: str = "") -> np.ndarray:
        """Ascending, of the streams whose names contain the text."""
        if not search:
            with self.files.client.pipeline() as pipeline:
                pipeline.zcard(self.keys.streams)
                pipeline.zrange(self.keys.streams, -1, -1, withscores=True)
                count, last = pipeline.execute()
            if not count or last[0][1] == count - 1:  # No slot is free, so no name need be read.
                return np.arange(count)
        return np.fromiter((slot for _, slot in self._matching(search)), np.int64)

    def slots_with_prefix(self, prefix: str) -> np.ndarray:
        return np.fromiter((slot for name, slot in self._matching(prefix) if name.startswith(prefix)), np.int64)

    def names(self, slots: set[int]) -> dict[int, str]:
        """The names of those slots that are in use."""
        with self.files.client.pipeline(transaction=False) as pipeline:
            for slot in slots:
                pipeline.zrangebyscore(self.keys.streams, slot, slot)
            return {slot: found[0].decode() for slot, found in zip(slots, pipeline.execute(), strict=True) if found}

    def next_offsets(self, slots: np.ndarray) -> list[int]:
        return ledger_file(self.spec).read(self.files, slots)["next_offset"].tolist()

    def stream_ids(self, slots: np.ndarray) -> list[str]:
        """Ids that a later stream of the same name does not share."""
        births = BIRTHS.read(self.files, slots).tolist()
        return [f"{self.files.incarnation}-{slot}-{birth}" for slot, birth in zip(slots.tolist(), births, strict=True)]

    def anomalies(self) -> list[dict[str, Any]]:
        """Newest first, each with its `slot`."""
        return msgspec.json.decode(self.files.whole(ANOMALIES_FILE) or b"[]")

    def _matching(self, search: str) -> Iterator[tuple[str, int]]:
        wanted, start = search.casefold(), 0
        while page := self._page(start, SEARCH_PAGE):
            yield from ((name, slot) for name, slot in page.items() if wanted in name.casefold())
            start += SEARCH_PAGE

    def _page(self, first: int, count: int) -> dict[str, int]:
        listed = self.files.client.zrange(self.keys.streams, first, first + count - 1, withscores=True)
        return {name.decode(): int(slot) for name, slot in cast(list[tuple[bytes, float]], listed)}


class Catalog:
    def __init__(self, client: redis.Redis) -> None:
        self.client = client

    def survey(self) -> Survey:
        """Every model, the live trainers and Redis's memory."""
        return Survey(list(self.states(self.names())), *run_script(self.client, "capacity"))

    def names(self, search: str = "") -> list[str]:
        """In order, of the models whose names contain the text."""
        names = (name.decode() for name in run_script(self.client, "names"))
        return sorted(name for name in names if search.casefold() in name.casefold())

    def states(self, names: Sequence[str]) -> Iterator[ModelState]:
        """Of those that still exist. They are read a few at a time, so that Redis goes on serving others."""
        for first in range(0, len(names), SURVEYED_AT_ONCE):
            some = names[first : first + SURVEYED_AT_ONCE]
            replies = run_script(self.client, "survey", REPORT_FILE, " ".join(WHY_DROPPED), *some)
            yield from map(_model_state, replies)

    def state(self, name: str) -> ModelState:
        if (state := next(self.states([name]), None)) is None:
            raise unknown_model(name)
        return state

    def open(self, name: str, stream: str = "") -> Model:
        """With a stream, the result's `files.slot` is that stream's."""
        return self._locate(name, stream)[0]

    def open_results(self, name: str, stream: str = "", *, forecasts: bool = False) -> Model:
        """The same, once the streams' files can be read, and with the columns that those have."""
        deadline = time.monotonic() + MIGRATION_WAIT_SECONDS
        while True:
            model, shape = self._locate(name, stream)
            if shape.stage == "ready" or (shape.stage == "learning" and not forecasts):
                spec = shape.narrowed(model.spec)
                return Model(name, spec, replace(model.files, laid_out_for=spec))
            run_script(self.client, "wake", model.files.incarnation)
            if time.monotonic() > deadline or not self.live_trainers():
                raise MigratingError(
                    f"Model {name!r} is being moved to a new format or new columns, which a running trainer does. "
                    "Its events are accepted meanwhile. Try again shortly."
                )
            time.sleep(MIGRATION_POLL_SECONDS)

    def _locate(self, name: str, stream: str) -> tuple[Model, Shape]:
        if (reply := run_script(self.client, "locate", name, stream, FORMAT_FILE, WEIGHTS_FILE)) is None:
            raise unknown_model(name)
        incarnation, spec, slot, shape, has_weights = reply
        if stream and slot is None:
            raise unknown_stream(name, stream)
        model = Model(name, parse_spec(spec), Files(self.client, incarnation.decode(), stream, int(slot or 0)))
        return model, Shape.decode(model.spec, shape, has_weights)

    def delete(self, name: str) -> None:
        if run_script(self.client, "delete", name) is None:
            raise unknown_model(name)
        # Trainers finish what is left of a huge model, or what a crash here leaves.
        sweep_trash(self.client, SWEEP_ROUNDS)

    def live_trainers(self) -> int:
        return live_trainers(self.client)

    def models_that_expire_streams(self) -> list[str]:
        return [name.decode() for name in cast(set[bytes], self.client.smembers(EXPIRING))]


def _model_state(reply: list[Any]) -> ModelState:
    name, report, trainer, streams, set_aside, oldest, dropped, spec, commit_seconds, *counters = reply
    reports = [msgspec.json.decode(text, type=SetAside) for text in set_aside[1::2]]
    by_reason = {reason: int(count or 0) for reason, count in zip(WHY_DROPPED, dropped, strict=True)}
    report = Report.decode(report)
    by_reason["no_step"] = report.labels_unmatched  # Only the engine can tell.
    return ModelState(
        name.decode(),
        parse_spec(spec),
        report,
        trainer and trainer.decode(),
        streams,
        sorted(reports, key=lambda report: report.entry),
        oldest and int(oldest),
        float(commit_seconds or 0),
        by_reason,
        *(int(counter or 0) for counter in counters),
    )
