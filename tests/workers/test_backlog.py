"""Scheduling, with no Redis and no learner."""

from collections import defaultdict

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.workers.harness import SPEC, events_of
from workers.backlog import Backlog
from workers.balance import plan_handover
from workers.store import entries
from workers.store.leases import Load
from workers.store.log import Entry

WORDS = SPEC.model_copy(update={"categorical": ["y"]})


class Queue:
    def __init__(self, spec=SPEC):
        self.spec, self.bodies, self.entries = spec, {}, []
        self.restart()

    def restart(self):
        self.backlog = Backlog(self.spec, lambda numbers: [self.bodies[number] for number in numbers])
        self.backlog.add([entry for entry in self.entries if entry.progress.max() > entries.FINISHED])

    def add(self, streams, end=False, awaited=False):
        slots, first = np.array(list(streams)), len(self.entries) + 1
        for chosen, piece in entries.split(self.spec, events_of(streams, end)):
            number, body = len(self.entries) + 1, entries.pack_rows(piece)
            parts = entries.pack_parts(slots[chosen], piece.counts, piece.ends)
            head = entries.Head("events", len(body), parts, first * awaited)
            self.bodies[number] = body
            self.entries.append(Entry(number, head, head.parts["rows"].copy()))
            self.backlog.add(self.entries[-1:])

    def take(self, seconds=0.01):
        if not (taken := self.backlog.take(seconds)):
            return None
        self.backlog.count_as_processed(taken)
        events, codes = taken.events, taken.events.values[:, 0].tolist()
        cells = iter([events.labels["y"][int(code)] for code in codes] if self.spec.categorical else codes)
        return {
            slot: [next(cells) for _ in range(count)] + ["end"] * end
            for slot, count, end in zip(taken.slots.tolist(), events.counts, events.ends.tolist(), strict=True)
        }


requests = st.tuples(st.dictionaries(st.integers(0, 40), st.integers(0, 300), min_size=1), st.booleans(), st.booleans())


@settings(max_examples=60)
@given(st.lists(requests | st.sampled_from(["take", "restart"]), max_size=25), st.sampled_from([SPEC, WORDS]))
def test_each_stream_gets_its_rows_and_ends_once_and_in_order(actions, spec):
    queue, sent, seen, rng = Queue(spec), defaultdict(list), defaultdict(list), np.random.default_rng(0)

    def take():
        taken = queue.take(0.001)
        for slot, rows in (taken or {}).items():
            seen[slot] += rows
        return taken is not None

    for action in actions:
        if action == "take":
            take()
        elif action == "restart":
            queue.restart()
        else:
            counts, end, awaited = action
            kind = str if spec.categorical else float
            streams = {slot: list(map(kind, rng.integers(0, 50, count))) for slot, count in counts.items()}
            queue.add(streams, end, awaited)
            for slot, rows in streams.items():
                sent[slot] += rows + ["end"] * end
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


def test_busy_models_move_apart_and_idle_ones_even_out():
    assert plan_handover({"a": 1.0, "b": 1.0}, {"other": Load(0, 0)}) == ("other", ["a"])
    assert plan_handover({"a": 1.0, "b": 1.0}, {"other": Load(1.0, 1)})[1] == []
    assert plan_handover({"a": 1.0}, {"other": Load(0, 0)})[1] == []
    assert plan_handover({"a": 1.0, "b": 0.0, "c": 0.0}, {"other": Load(0, 0)}) == ("other", ["b"])
    assert len(plan_handover(dict.fromkeys("abcdefgh", 0.0), {"other": Load(0, 2)})[1]) == 3
