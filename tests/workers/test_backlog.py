"""Scheduling, with no Redis and no learner."""

from collections import defaultdict

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.workers.harness import SPEC, events_of
from workers.backlog import Backlog
from workers.balance import plan_handover
from workers.demand import GROW_SECONDS, SHRINK_SECONDS, Demand
from workers.store import entries
from workers.store.leases import Load
from workers.store.log import Entry
from workers.store.model import parse_spec

WORDS = SPEC.model_copy(update={"categorical": ["y"]})


class Queue:
    def __init__(self, spec=SPEC):
        self.spec, self.bodies, self.entries, self.threshold = spec, {}, [], spec.anomaly_threshold
        self.backlog = Backlog(spec, self.load)

    def load(self, numbers):
        return [self.bodies[number] for number in numbers]

    def restart(self):
        outcome = self.backlog.outcome
        self.spec = outcome.spec or self.spec
        for entry in outcome.finished:
            del self.bodies[entry.number]
        self.backlog = Backlog(self.spec, self.load)
        self.backlog.add([entry for entry in self.entries if entry.number in self.bodies])

    def add(self, streams, end=False, awaited=False):
        slots, first = np.array(list(streams)), len(self.entries) + 1
        for chosen, piece in entries.split(self.spec, events_of(streams, end)):
            number, body = len(self.entries) + 1, entries.pack_rows(piece)
            parts = entries.pack_parts(slots[chosen], piece.counts, piece.ends)
            head = entries.Head("events", len(body), parts, first * awaited)
            self.bodies[number] = body
            self.entries.append(Entry(number, head, head.parts["rows"].copy()))
            self.backlog.add(self.entries[-1:])

    def patch(self, awaited=False):
        """Each gives the model another threshold."""
        number = len(self.entries) + 1
        self.threshold = 1 / number
        self.bodies[number] = self.spec.patched({"anomaly_threshold": self.threshold}).model_dump_json().encode()
        self.entries.append(
            Entry(number, entries.Head("patch", 0, awaited=number * awaited), np.zeros(0, entries.PROGRESS))
        )
        self.backlog.add(self.entries[-1:])

    def take(self, seconds=0.01):
        while order := self.backlog.due_order():
            self.backlog.change_spec(parse_spec(self.bodies[order.number]))
        if not (taken := self.backlog.take(seconds)):
            return None
        self.backlog.count_as_processed(taken)
        self.taken_under = taken.spec.anomaly_threshold
        events, codes = taken.events, taken.events.values[:, 0].tolist()
        cells = iter([events.labels["y"][int(code)] for code in codes] if self.spec.categorical else codes)
        return {
            slot: [next(cells) for _ in range(count)] + ["end"] * end
            for slot, count, end in zip(taken.slots.tolist(), events.counts, events.ends.tolist(), strict=True)
        }


requests = st.tuples(st.dictionaries(st.integers(0, 40), st.integers(0, 300), min_size=1), st.booleans(), st.booleans())


@settings(max_examples=100)
@given(st.lists(requests | st.sampled_from(["take", "restart", "patch"]), max_size=25), st.sampled_from([SPEC, WORDS]))
def test_each_stream_gets_its_rows_and_ends_once_in_order_and_under_the_spec_of_their_time(actions, spec):
    queue, sent, seen, rng = Queue(spec), defaultdict(list), defaultdict(list), np.random.default_rng(0)

    def take():
        taken = queue.take(0.001)
        for slot, rows in (taken or {}).items():
            seen[slot] += [(row, queue.taken_under) for row in rows]
        return taken is not None

    for action in actions:
        if action == "take":
            take()
        elif action == "restart":
            queue.restart()
        elif action == "patch":
            queue.patch()
        else:
            counts, end, awaited = action
            kind = str if spec.categorical else float
            streams = {slot: list(map(kind, rng.integers(0, 50, count))) for slot, count in counts.items()}
            queue.add(streams, end, awaited)
            for slot, rows in streams.items():
                sent[slot] += [(row, queue.threshold) for row in rows + ["end"] * end]
    while take():
        pass
    assert seen == {slot: rows for slot, rows in sent.items() if rows}
    assert not queue.backlog


def test_a_large_request_is_cut_into_small_entries_that_join_up_again():
    queue, seen = Queue(), defaultdict(list)
    streams = {0: list(np.arange(100_000.0)), **{slot: [float(slot)] * (slot % 3) for slot in range(1, 9000)}}
    queue.add(streams, end=True)
    assert max(map(len, queue.bodies.values())) < 1.1 * entries.ENTRY_BYTES
    assert max(len(entry.progress) for entry in queue.entries) <= entries.ENTRY_STREAMS + 1
    while taken := queue.take(1):
        for slot, rows in taken.items():
            seen[slot] += rows
    assert seen == {slot: [*rows, "end"] for slot, rows in streams.items()}


def test_single_event_entries_merge_into_one_slice():
    queue = Queue(WORDS)
    for index in range(1000):
        queue.add({index % 50: [f"word{index}"]})
    assert queue.take(1) == {slot: [f"word{index}" for index in range(slot, 1000, 50)] for slot in range(50)}


def test_a_slice_has_whole_batches_of_whole_windows_and_streams_take_turns():
    queue = Queue()
    queue.add({slot: [1.0] * 1000 for slot in range(96)})
    slices = [queue.take(1e-6) for _ in range(3)]
    assert [list(taken) for taken in slices] == [list(range(first, first + 32)) for first in (0, 32, 64)]
    assert {len(rows) for taken in slices for rows in taken.values()} == {SPEC.training.window_steps}


def test_a_waiting_request_goes_next_but_cannot_starve_a_backfill():
    queue = Queue()
    queue.add({slot: [1.0] * 1000 for slot in range(500)})
    queue.add({999: [2.0]}, awaited=True)
    assert queue.take() == {999: [2.0]} and queue.backlog.has_answers
    queue.add({999: [3.0]}, awaited=True)
    assert 0 in queue.take()


def test_a_waited_change_that_overtook_a_backfill_is_answered_when_that_is_done():
    queue = Queue()
    queue.add({0: [1.0] * 1000})
    queue.patch(awaited=True)
    while queue.take():
        pass
    assert queue.backlog.has_answers


def test_busy_shards_move_apart_and_idle_ones_even_out():
    assert plan_handover({"a": 1.0, "b": 1.0}, {"other": Load(0, 0)}) == ("other", ["a"])
    assert plan_handover({"a": 1.0, "b": 1.0}, {"other": Load(1.0, 1)})[1] == []
    assert plan_handover({"a": 1.0}, {"other": Load(0, 0)})[1] == []
    assert plan_handover({"a": 1.0, "b": 0.0, "c": 0.0}, {"other": Load(0, 0)}) == ("other", ["b"])
    assert len(plan_handover(dict.fromkeys("abcdefgh", 0.0), {"other": Load(0, 2)})[1]) == 3


def test_a_pool_grows_with_lasting_backlogs_and_shrinks_long_after():
    demand, now = Demand(least=1, most=6, now=0), 0

    def trainers_after(seconds, busy_shards):
        nonlocal now
        for _ in range(int(seconds)):
            demand.note(busy_shards, now := now + 1)
        return demand.trainers

    assert trainers_after(GROW_SECONDS - 1, 50) == trainers_after(SHRINK_SECONDS + 1, 1.2) == 1
    assert trainers_after(GROW_SECONDS + 1, 3.9) == 4
    assert trainers_after(GROW_SECONDS + 1, 50) == trainers_after(SHRINK_SECONDS - 1, 0) == 6
    assert trainers_after(SHRINK_SECONDS, 1) == 2
    assert trainers_after(SHRINK_SECONDS + 1, 0) == 1
