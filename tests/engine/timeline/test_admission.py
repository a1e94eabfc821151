from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bptt_engine.errors import ConflictError, DataError
from bptt_engine.spec import ModelSpec
from bptt_engine.timeline.admission import admit, ledger_dtype
from tests.engine.tables.reading import events_at, moments, read, timed

UNTIMED = {"targets": ["y"], "categorical": [], "interval": "event"}


class Gate:
    def __init__(self, spec):
        self.spec, self.ledgers = spec, np.zeros(1, ledger_dtype(spec))

    def send(self, when, end=False, offset=None):
        events, before = events_at(when, end, values=np.asarray(when) % 1000), self.ledgers.copy()
        events = events if self.spec.time_column else replace(events, times=None)
        self.last = admit(self.spec, self.ledgers, ["s"], events, offset=offset)
        assert self.ledgers.tobytes() == before.tobytes()
        self.ledgers = self.last.ledgers
        return self.last.accepted, self.last.duplicates, self.last.late


def test_an_offset_skips_what_was_sent_and_refuses_a_gap():
    gate = Gate(ModelSpec(**UNTIMED))
    assert gate.send(range(10), offset=0) == (10, 0, 0)
    assert gate.send(range(5, 17), offset=5) == (7, 5, 0)
    assert gate.last.events.values[:, 0].tolist() == list(range(10, 17))
    with pytest.raises(ConflictError, match="expects offset 17"):
        gate.send([1], offset=20)


@pytest.mark.parametrize("offsets", [(0, 20, 0), (None, None, None)])
def test_a_resent_chunk_does_not_end_the_next_sequence(offsets):
    gate, when = Gate(timed()), moments("2024-01-01", 30)
    gate.send(when[:20], end=True, offset=offsets[0])
    assert gate.last.events.ends[0]
    gate.send(when[20:], offset=offsets[1])
    gate.send(when[:20], end=True, offset=offsets[2])
    assert not gate.last.events.ends[0]


def test_a_chunk_resent_with_the_same_times_is_late_however_often():
    gate, when = Gate(timed()), moments("2024-01-01", 100)
    assert [gate.send(when) for _ in range(3)] == [(100, 0, 0), (100, 0, 100), (100, 0, 100)]
    assert [gate.send(when[-1:]) for _ in range(60)] == [(1, 0, 1)] * 60


@pytest.mark.parametrize("fields", [{"interval": "event"}, {"interval": "1d", "aggregate": "sum"}])
def test_resent_chunks_are_skipped_where_rows_may_share_a_step(fields):
    gate, when = Gate(timed(**fields)), moments("2024-01-01", 1010)
    chunks = np.split(when[:1000], 50)
    assert [gate.send(chunk) for chunk in chunks] == [(20, 0, 0)] * 50
    assert gate.send(chunks[-10]) == (0, 20, 0)
    # A sender that starts over, on a file that has grown, need not cut it as before.
    assert gate.send(chunks[0]) == (0, 20, 0)
    assert [gate.send(chunk) for chunk in np.split(when[20:], 3)] == [(0, 330, 0), (0, 330, 0), (10, 320, 0)]
    assert gate.last.events.times.tolist() == when[1000:].tolist()


@given(st.permutations(range(40)))
def test_chunks_of_events_count_once_in_any_order_and_with_retries(order):
    gate, chunks = Gate(timed(interval="event")), np.split(moments("2024-01-01", 400), 40)
    for number in order:
        assert [gate.send(chunks[number]) for _ in range(2)] == [(10, 0, 0), (0, 10, 0)]


def test_a_short_sequence_that_has_grown_adds_only_its_new_events():
    gate, when = Gate(timed(interval="event")), moments("2024-01-01", 6)
    assert [gate.send(when[:rows]) for rows in (2, 5, 6)] == [(2, 0, 0), (3, 2, 0), (1, 5, 0)]


def test_an_overlapping_window_is_not_summed_twice():
    gate, when = Gate(timed(interval="1h", aggregate="sum")), moments("2024-01-01", 200, "1m")
    gate.send(when[:150])
    assert gate.send(when[60:160]) == (10, 90, 0)
    assert gate.last.events.times.tolist() == when[150:160].tolist()


def test_a_sequence_of_events_may_begin_before_the_one_that_ended():
    gate, (earlier, later) = Gate(timed(interval="event")), np.split(moments("2024-01-01", 20), 2)
    assert [gate.send(later, end=True), gate.send(earlier)] == [(10, 0, 0)] * 2


def test_like_events_in_one_second_all_count():
    gate = Gate(timed(interval="1m", aggregate="count"))
    assert [gate.send(moments("2024-01-01", 1)) for _ in range(3)] == [(1, 0, 0)] * 3


def test_a_growing_file_repeats_no_row_of_its_rare_streams():
    spec = timed(interval="1d", aggregate="sum")
    ledgers = np.zeros(2, ledger_dtype(spec))

    def accepted(usual_days, rare_days):
        rows = [f"usual,2024-01-0{day},1" for day in usual_days] + [f"rare,2024-01-0{day},1" for day in rare_days]
        reading = read("\n".join(["stream,time,y", *rows]), spec, stream=None)
        admitted = admit(spec, ledgers, reading.names, reading.events)
        ledgers[:] = admitted.ledgers
        return admitted.events.counts.tolist()

    assert accepted([1, 2], [1]) == [2, 1]
    assert accepted([1, 2, 3], [1]) == [1, 0]
    assert accepted([1, 2, 3, 4], [1, 4]) == [1, 1]
    assert accepted([5, 6], [5]) == [2, 1]
    assert accepted([7, 8], [5]) == [2, 1]  # Nothing else came again, so this is a second event of that day.


def test_a_few_repeats_are_only_late():
    when = moments("2024-01-01", 300, "5m")
    assert Gate(timed()).send(np.sort([*when, *[when[100]] * 11])) == (311, 0, 11)


def test_the_repeated_autumn_hour_of_a_fast_sensor_is_only_late():
    gate, when = Gate(timed()), moments("2024-10-26", 2000, "1m")
    gate.send(when[:1560])
    assert sum(gate.send(when[row : row + 1])[2] for row in range(1500, 1600)) == 60


@pytest.mark.parametrize("rows_a_request", [1, 100])
def test_rows_that_keep_sharing_a_step_ask_for_aggregate(rows_a_request):
    gate = Gate(timed(interval="1h"))
    with pytest.raises(DataError, match=r"sharing a step of 1h.*aggregate"):
        for chunk in moments("2024-01-01", 100, "10m").reshape(-1, rows_a_request):
            gate.send(chunk)


@pytest.mark.parametrize("fields", [UNTIMED, {**UNTIMED, "interval": "1h", "time_column": "time"}])
def test_method_full_bounds_each_sequence(fields):
    gate = Gate(ModelSpec(**fields, training={"method": "full", "max_sequence_steps": 10}))
    when = moments("2024-01-01", 21)
    gate.send(when[:10], end=True)
    gate.send(when[10:20])
    with pytest.raises(DataError, match=r"11 steps.*max_sequence_steps"):
        gate.send(when[20:], end=True)


def test_rows_with_a_key_are_new_and_a_guess_by_content_is_noted():
    spec, events = timed(interval="1m", aggregate="count"), events_at(moments("2024-01-01", 3, "1s"), False)
    ledgers = admit(spec, np.zeros(1, ledger_dtype(spec)), ["s"], events).ledgers
    guessed, keyed = (admit(spec, ledgers, ["s"], events, is_new=is_new) for is_new in (False, True))
    assert (guessed.duplicates, keyed.duplicates, keyed.notes) == (3, 0, [])
    assert "Idempotency-Key" in guessed.notes[0]


@pytest.mark.parametrize("fields", [{}, {"interval": "1h", "aggregate": "sum"}])
def test_older_history_is_taken_in_pages_that_are_shorter_than_the_gaps(fields):
    gate, when = Gate(timed(**fields)), moments("2020-01-01", 6000)
    gate.send(np.delete(when, np.r_[:72, 1000:1048, 2000:2048]))
    assert [gate.send(day) and gate.last.dropped for day in np.split(when[:72], 3)[::-1]] == [{}] * 3


def test_a_long_file_that_is_posted_again_in_parts_drops_nothing():
    gate, when = Gate(timed()), moments("2020-01-01", 15_000)
    gate.send(when[:-10])
    assert [gate.send(part) and gate.last.dropped for part in np.split(when, 3)] == [{}] * 3
    assert gate.send(when[:50]) and gate.last.dropped == {"too_old": 50}


@pytest.mark.parametrize("fields", [{"interval": "event"}, {"interval": "1d", "aggregate": "sum"}])
def test_old_rows_that_may_have_come_before_are_taken_with_a_note(fields):
    gate, chunks = Gate(timed(**fields)), np.split(moments("2024-01-01", 480), 20)
    assert [gate.send(chunk) and gate.last.notes for chunk in chunks] == [[]] * 20
    assert gate.send(chunks[1])[:2] == (24, 0)
    (note,) = gate.last.notes
    assert "24 rows" in note and "count twice" in note and "Idempotency-Key" in note
    assert admit(gate.spec, gate.ledgers, ["s"], events_at(chunks[2], False), is_new=True).notes == []
