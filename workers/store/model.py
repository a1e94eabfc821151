"""Reading one model: its streams, and the results of all its shards."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeVar, cast

import numpy as np

from bptt_engine.errors import NotFoundError
from bptt_engine.results import Results
from bptt_engine.spec import ModelSpec
from bptt_engine.state.anomaly_lists import Anomaly, read_anomalies
from bptt_engine.state.layout import OUTCOMES_FILE, REPORT_FILE
from bptt_engine.state.merging import LINEAGE_FILE, Lineage
from bptt_engine.state.outcomes import best_informed, decode_outcomes, evidence
from bptt_engine.state.report import Report
from bptt_engine.state.storage import Range
from workers.store.files import BIRTHS, Files, ledger_file
from workers.store.keys import Keys
from workers.store.shards import by_shard, engine_slots, model_slots

SEARCH_PAGE = 10_000
AMPLE_LABELS = 256
"""From so many on, a shard's own errors place an outcome's quantiles well enough."""

Item = TypeVar("Item")


@lru_cache(maxsize=4096)
def parse_spec(text: bytes) -> ModelSpec:
    return ModelSpec.from_stored(text)


def unknown_model(name: str) -> NotFoundError:
    return NotFoundError(f"There is no model {name!r}. Post events to create it; GET /v1/models lists the models.")


def unknown_stream(model: str, name: str) -> NotFoundError:
    return NotFoundError(f"Model {model!r} has no stream {name!r}. Post events to create it.")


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
