"""Reading models, their streams and their results; and deleting models."""

import heapq
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar, cast

import msgspec
import numpy as np
import redis

from bptt_engine.errors import NotFoundError
from bptt_engine.results import Results
from bptt_engine.spec import ModelSpec
from bptt_engine.state.anomaly_lists import Anomaly, read_anomalies
from bptt_engine.state.layout import FORMAT_FILE, OUTCOMES_FILE, REPORT_FILE, WEIGHTS_FILE
from bptt_engine.state.merging import LINEAGE_FILE, Lineage
from bptt_engine.state.outcomes import best_informed, decode_outcomes, evidence
from bptt_engine.state.report import Report
from bptt_engine.state.shape import Shape
from bptt_engine.state.storage import Range
from bptt_engine.timeline.admission import WHY_DROPPED, DropReason
from workers.store.connection import run_script
from workers.store.errors import MigratingError
from workers.store.files import BIRTHS, Files, ledger_file
from workers.store.keys import EXPIRING, Keys
from workers.store.leases import live_trainers, sweep_trash
from workers.store.log import SetAside
from workers.store.shards import by_shard, engine_slots, model_slots

SEARCH_PAGE = 10_000
SURVEYED_AT_ONCE = 200
SWEEP_ROUNDS = 50
AMPLE_LABELS = 256
"""From so many on, a shard's own errors place an outcome's quantiles well enough."""
MIGRATION_WAIT_SECONDS, MIGRATION_POLL_SECONDS = 60.0, 0.1

Item = TypeVar("Item")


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


@dataclass(frozen=True)
class Survey:
    models: list[ModelState]
    trainers: int
    memory_used_bytes: int
    memory_limit_bytes: int


@dataclass(frozen=True)
class ShardView:
    """A shard's files as answers are made from them. Labels can be rare, so the other shards stand in for a lack."""

    spec: ModelSpec
    """With the columns that the files have."""
    files: Files
    others: Sequence[Files]

    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        parts = zip(ranges, self.files.read(ranges), strict=True)
        return [self._outcomes(part) if name == OUTCOMES_FILE else part for (name, _, _), part in parts]

    def _outcomes(self, own: bytes) -> bytes:
        count = len(self.spec.outcomes)
        if not self.others or (evidence(decode_outcomes(own, count)) >= AMPLE_LABELS).all():
            return own
        return best_informed([own, *(files.whole(OUTCOMES_FILE) for files in self.others)], count)


class ShardResults(NamedTuple):
    results: Results
    slots: np.ndarray
    """By which the shard knows some of the streams that were asked for."""
    positions: np.ndarray
    """Of these among all that were."""


@dataclass(frozen=True)
class Model:
    """One incarnation of a model, open for reading."""

    name: str
    spec: ModelSpec
    files: Files
    """The first shard's, and those that all share."""
    shards: Sequence[Files]

    @property
    def keys(self) -> Keys:
        return self.files.keys

    def view(self, shard: int) -> ShardView:
        files = self.shards[shard]
        return ShardView(files.laid_out_for or self.spec, files, [each for each in self.shards if each is not files])

    def results(self, slots: np.ndarray) -> Iterator[ShardResults]:
        """Of each shard that has any of these streams."""
        for shard, positions in by_shard(slots, self.spec.shards):
            view = self.view(shard)
            yield ShardResults(Results(view.spec, view), engine_slots(slots[positions], self.spec.shards), positions)

    def gather(self, slots: np.ndarray, read: Callable[[Results, np.ndarray], Iterable[Item]]) -> list[Item]:
        """One item for each of these streams, which `read` gives for the slots of one shard at a time."""
        items: dict[int, Item] = {}
        for results, own, positions in self.results(slots):
            items.update(zip(positions.tolist(), read(results, own), strict=True))
        return [items[position] for position in range(len(slots))]

    def stream_results(self) -> tuple[Results, int]:
        """For the stream that the model was opened with: its shard's results, and its slot there."""
        ((results, (slot,), _),) = self.results(np.array([self.files.slot]))
        return results, int(slot)

    def leading_shard(self) -> ShardView:
        """The one whose stored weights have learned the most. Shards merge as they commit, so that is all of it."""
        ranks = [Lineage.decode(files.whole(LINEAGE_FILE)).rank(shard) for shard, files in enumerate(self.shards)]
        return self.view(ranks.index(max(ranks)))

    def report(self) -> Report:
        return Report.pooled([Report.decode(files.whole(REPORT_FILE)) for files in self.shards], self.spec)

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
        return [f"{self.keys.incarnation}-{slot}-{birth}" for slot, birth in zip(slots.tolist(), births, strict=True)]

    def stream_anomalies(self) -> list[Anomaly]:
        """Those of the stream that the model was opened with, newest first."""
        results, slot = self.stream_results()
        return [anomaly | {"slot": self.files.slot} for anomaly in read_anomalies(results.storage, slot)]

    def anomalies(self) -> list[Anomaly]:
        """Newest first."""
        lists = list(map(read_anomalies, self.shards))
        for shard, listed in enumerate(lists):
            slots = model_slots(np.array([anomaly["slot"] for anomaly in listed], np.int64), shard, len(lists))
            for anomaly, slot in zip(listed, slots.tolist(), strict=True):
                anomaly["slot"] = slot
        return list(heapq.merge(*lists, key=lambda anomaly: (anomaly["time"] or "", anomaly["step"]), reverse=True))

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
            model, shapes = self._locate(name, stream)
            readable = ("ready",) if forecasts else ("ready", "learning")
            shards = list(zip(model.shards, shapes, strict=True))
            if not (behind := [files for files, shape in shards if shape.stage not in readable]):
                laid_out = [replace(files, laid_out_for=shape.narrowed(model.spec)) for files, shape in shards]
                return replace(model, shards=laid_out)
            for files in behind:
                run_script(self.client, "wake", files.keys.shard_id)
            if time.monotonic() > deadline or not self.live_trainers():
                raise MigratingError(
                    f"Model {name!r} is being moved to a new format or new columns, which a running trainer does. "
                    "Its events are accepted meanwhile. Try again shortly."
                )
            time.sleep(MIGRATION_POLL_SECONDS)

    def _locate(self, name: str, stream: str) -> tuple[Model, list[Shape]]:
        if (reply := run_script(self.client, "locate", name, stream, FORMAT_FILE, WEIGHTS_FILE)) is None:
            raise unknown_model(name)
        incarnation, text, slot, shapes = reply
        if stream and slot is None:
            raise unknown_stream(name, stream)
        spec, first = parse_spec(text), Keys(incarnation.decode())
        shards = [Files(self.client, keys, stream, int(slot or 0)) for keys in first.all_shards(spec.shards)]
        return Model(name, spec, shards[0], shards), [Shape.decode(spec, *shape) for shape in shapes]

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
    name, shards, streams, set_aside, dropped, text, commit_seconds, *counters = reply
    spec, (stored_reports, trainers, oldest) = parse_spec(text), zip(*shards, strict=True)
    reports = [msgspec.json.decode(text, type=SetAside) for text in set_aside[1::2]]
    by_reason = {reason: int(count or 0) for reason, count in zip(WHY_DROPPED, dropped, strict=True)}
    report = Report.pooled(list(map(Report.decode, stored_reports)), spec)
    by_reason["no_step"] = report.labels_unmatched + report.plans_unmatched  # Only the engine can tell.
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
