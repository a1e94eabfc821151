"""Plans wait by time, never move a clock, and end up in the steps that they were for."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from bptt_engine.errors import DataError, TooLargeError
from bptt_engine.events import Events
from bptt_engine.state.layout import MOST_PLANS
from bptt_engine.state.plans import decode_plans, plan_ranges
from bptt_engine.timeline.admission import admit, ledger_dtype
from bptt_engine.timeline.plans import plans_ahead
from bptt_engine.timeline.upcoming import upcoming_steps
from tests.engine.driver import HOUR, Driver

pytestmark = pytest.mark.usefixtures("rare_audits")

NAN = np.nan
MONDAY = 4 * 24


class Site(Driver):
    """One stream behind admission, with the columns y, price and promo."""

    def __init__(self, **fields):
        timed = {"time_column": "time", "interval": "1h", "horizon": 3, "learning": False}
        super().__init__(future_covariates=["price", "promo"], **timed | fields)
        self.ledgers = np.zeros(1, ledger_dtype(self.spec))

    def post(self, *rows, offset=None, end=False):
        """Each row is an hour and three values."""
        table = np.array(rows, float).reshape(-1, 4)
        events = Events(np.array([len(table)]), np.array([end]), table[:, 1:], (table[:, 0] * HOUR).astype(np.int64))
        self.admitted = admitted = admit(self.spec, self.ledgers, ["s"], events, offset=offset)
        self.ledgers = admitted.ledgers
        self.engine.process(np.array([0]), admitted.events)
        assert self.engine.clocks(np.array([0])).tobytes() == self.ledgers["clock"].tobytes()
        return admitted.accepted, admitted.duplicates, admitted.late

    def history(self, column="price"):
        self.commit()
        return self.results.scores(0)["columns"][column]["actual"]

    def waiting(self):
        self.commit()
        return decode_plans(self.spec, self.storage.read(plan_ranges(np.array([0]))))

    def ahead(self):
        steps = len(self.history()) * (self.ledgers["clock"]["unit"] > 0)
        upcoming = upcoming_steps(self.spec, self.ledgers["clock"], steps)
        planned = plans_ahead(self.spec, self.results.layout, self.waiting(), upcoming)
        return np.nan_to_num(planned[0], nan=-1).T.tolist()

    @property
    def next_offset(self):
        return int(self.ledgers["next_offset"][0])


def real(hours, price=NAN):
    return [(hour, 10 + hour % 7, price, NAN) for hour in hours]


def plans(hours, price, promo=NAN):
    return [(hour, NAN, price, promo) for hour in hours]


def test_a_plan_waits_is_replaced_and_fills_its_row():
    site = Site()
    assert site.post(*real([0, 1], 1), *plans([2, 3, 4, 9], 2, 0)) == (6, 0, 0)
    assert (site.history(), site.ahead()) == ([1, 1], [[2, 2, 2], [0, 0, 0]])
    assert site.post(*plans([3.01], 5), *plans([4], NAN, 1)) == (2, 0, 0)
    assert site.ahead() == [[2, 5, 2], [0, 0, 1]]
    site.restart()
    assert site.post(*real([2], 7), *real([4])) == (2, 0, 0)
    assert (site.history(), site.history("y")) == ([1, 1, 7, 5, 2], [10, 11, 12, None, 14])
    assert site.waiting().times.tolist() == [9 * HOUR]


def test_a_row_for_a_step_that_has_passed_is_late_and_no_plan():
    site = Site()
    site.post(*real([5, 6], 1))
    assert site.post(*plans([0, 6, 7], 2)) == (3, 0, 2)
    assert (site.history(), site.history("y"), site.ahead()[0]) == ([1, 2], [15, 16], [2, -1, -1])


def test_a_row_with_no_value_is_still_a_missing_step():
    site = Site()
    site.post(*real([0], 1), *plans([1], NAN))
    assert site.history("y") == [10, None]


def test_plans_leave_the_clock_as_it_is_without_them():
    planned, plain = Site(interval=None), Site(interval=None)
    planned.post(*plans([-5000, 0.5, 90_000], 1))
    assert planned.history() == []
    for hour in range(0, 60, 3):
        planned.post(*real([hour]), *plans([hour + 3, hour + 5000], 1))
        plain.post(*real([hour]))
        assert planned.ledgers["clock"].tobytes() == plain.ledgers["clock"].tobytes()


def test_plans_serve_rows_that_wait_for_their_interval():
    site = Site(interval=None)
    site.post(*[(2 * step, NAN, step, NAN) for step in range(20)])
    site.post(*real(range(0, 8, 2)))
    assert site.ahead()[0] == [4, 5, 6]
    assert site.post(*plans([6], 3)) == (1, 0, 1)
    site.post(*real(range(8, 34, 2)))
    assert (site.history(), site.history("y")[3], site.ahead()[0]) == (list(range(17)), 16, [17, 18, 19])


def test_daily_plans_keep_their_days_when_clocks_change():
    site = Site(interval="1d", timezone="Europe/Berlin")
    midnight = int(np.datetime64("2024-03-29T23", "h").astype(int))
    site.post(*plans([midnight + 24], 1), *plans([midnight + 47], 2), *plans([midnight + 71], 3))
    site.post(*real([midnight]))
    assert site.ahead()[0] == [1, 2, 3]


@pytest.mark.parametrize("plans_first", [False, True])
def test_a_weekend_does_not_replace_its_friday(plans_first):
    site = Site(interval="1bd")
    requests = [real([MONDAY + 72]), [(MONDAY + 24 * day, NAN, day, NAN) for day in range(4, 10)]]
    for rows in requests[:: -1 if plans_first else 1]:
        site.post(*rows)
    assert site.ahead()[0] == [4, 7, 8]
    site.post(*real([MONDAY + 96]), *plans([MONDAY + 120], 99))
    assert site.history() == [None, 4]
    assert site.admitted.dropped == {"day_off": 1}
    site.post(*real([MONDAY + 168]))
    assert site.engine.report.plans_unmatched == 2 * plans_first


def test_plans_from_before_the_first_row_are_counted():
    site = Site()
    site.post(*plans(range(10), 1))
    site.post(*real([4]))
    assert (site.engine.report.plans_unmatched, site.history(), site.ahead()[0]) == (4, [1], [1, 1, 1])


@pytest.mark.parametrize("aggregate", [None, "sum"])
def test_plans_that_a_fast_clock_passed_wait_again(aggregate):
    site = Site(aggregate=aggregate)
    site.post(*real(range(10)), *[(hour, NAN, hour, NAN) for hour in range(10, 300)])
    site.post(*real([200, 201]))
    site.post(*real(range(10, 15)))
    site.post(*plans([16], -5))
    assert site.ahead()[0] == ([14, 15, -5] if aggregate else [15, -5, 17])
    site.post(*real(range(15, 200)), end=True)
    assert site.history()[10:] == [-5 if hour == 16 else hour for hour in range(10, 202)]
    assert site.history("y")[-2:] == [14, 15] and site.engine.report.plans_unmatched == 0


def test_under_aggregate_plans_are_merged_and_fill_only_what_no_row_gave():
    site = Site(interval="1d", aggregate="sum")
    site.post(*plans([0, 12], 2, 1), *plans([24], 4), *plans([36], 8), *plans([48], 9))
    site.post(*real([1, 2, 3], 5))
    assert site.post(*plans([0], 2, 0)) == (1, 0, 0)
    assert site.ahead() == [[2, 6, 9], [0.5, -1, -1]]
    site.post(*real([50]), end=True)
    assert [site.history(name) for name in site.spec.columns] == [[36, 0, 11], [5, 6, 9], [0.5, None, None]]
    assert not site.waiting().counts.any()


def test_a_counted_step_with_only_a_plan_counts_nothing():
    site = Site(aggregate="count")
    site.post(*real([0, 0.5]), *plans([1], 3), *real([2]), end=True)
    assert (site.history("y"), site.history()) == ([2, 0, 1], [None, 3, None])


def test_a_plan_that_comes_back_is_no_resend_but_its_history_is():
    site = Site(aggregate="sum")
    first = [*real([0, 0.5, 1]), *plans([2, 3], 1)]
    site.post(*first)
    site.post(*plans([2, 3], 2))
    assert site.post(*first) == (2, 3, 0)
    assert (site.history("y"), site.ahead()[0]) == ([20.5], [-1, 1, 1])


def test_plans_from_another_sender_take_no_offsets():
    site = Site()
    site.post(*real([0]), *plans([1], 1), *real([2]), *plans([3, 4], 1))
    site.post(*plans([3, 4], 2))
    assert site.next_offset == 3
    assert site.post(*real([3, 4]), offset=3) == (2, 0, 0)


def test_with_offsets_no_row_ahead_is_lost_to_a_plan():
    site = Site()
    site.post(*real([0, 1]), *plans([2], 1), offset=0)
    site.post(*plans([3, 4], 1), offset=3)
    assert site.post(*real([0, 1, 2]), *plans([3], 2), offset=0) == (2, 2, 0)
    assert (site.history("y"), site.ahead()[0], site.next_offset) == ([10, 11, 12], [2, 1, -1], 5)


def test_plans_finer_than_the_steps_ask_for_aggregate():
    site = Site(interval="1d")
    site.post(*real([0]))
    with pytest.raises(DataError, match="keep sharing a step of 1d"):
        site.post(*plans(range(24, 72), 1))


def test_only_the_nearest_plans_are_kept_and_deleting_leaves_none():
    site = Site()
    with pytest.raises(TooLargeError, match="at most 65,536"):
        site.post(*plans(range(MOST_PLANS + 1), 1))
    site.post(*plans(range(2, MOST_PLANS + 2), 1))
    site.post(*plans([1], 1))
    assert site.engine.report.plans_unmatched == 1
    assert site.waiting().times.tolist() == [hour * HOUR for hour in range(1, MOST_PLANS + 1)]
    site.engine.drop(np.array([0]))
    site.commit()
    assert not site.stored_bytes("plans/")


def test_plans_stay_readable_when_a_model_gains_columns():
    site = Site()
    site.post(*plans([1], 2, 3))
    site.commit()
    wider = site.spec.model_copy(update={"covariates": ["wind"]})
    values = decode_plans(wider, site.storage.read(plan_ranges(np.array([0, 1])))).values
    np.testing.assert_array_equal(values, [[NAN, NAN, 2, 3]])


MOVES = st.tuples(st.booleans(), st.sampled_from([1, 1, 1, 1, 0.25, 0, 2, 3, -2, 200, -200]), st.integers(0, 3))


@settings(max_examples=12, phases=[Phase.generate])
@given(
    fields=st.sampled_from([{}, {"interval": None}, {"aggregate": "sum"}, {"aggregate": "count"}]),
    streams=st.lists(st.lists(MOVES, min_size=20, max_size=50), min_size=2, max_size=2),
    cuts=st.sets(st.integers(0, 50), max_size=12),
)
def test_no_slicing_or_restart_changes_what_is_stored(fields, streams, cuts):
    tables = []
    for moves in streams:
        rows, now = [], 1000
        for number, (is_plan, move, kind) in enumerate(moves):
            now += 0 if is_plan else move
            price, promo = NAN if kind == 0 else number, NAN if kind == 1 else -number
            rows.append((now + is_plan * (move + kind), NAN if is_plan else 1, price, promo if is_plan else NAN))
        tables.append(np.array(rows))

    def stored(edges):
        site, slots = Site(**fields), np.arange(2)
        for first, stop in pairwise(edges):
            parts = [table[first:stop] for table in tables]
            rows, counts = np.concatenate(parts), np.array([len(part) for part in parts])
            times = (rows[:, 0] * HOUR).astype(np.int64)
            site.engine.process(slots, Events(counts, np.full(2, stop == edges[-1]), rows[:, 1:], times))
            site.commit()
            if first % 4 == 1:
                site.restart()
        pages = [site.results.scores(slot)["columns"] for slot in slots]
        return [[column["actual"] for column in page.values()] for page in pages], site.storage.read(plan_ranges(slots))

    assert stored(sorted({0, *cuts, 51})) == stored([0, 51])
