import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bptt_engine.state import thresholds
from bptt_engine.state.layout import REMEMBERED_THRESHOLDS, Thresholds


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=3 * REMEMBERED_THRESHOLDS))
def test_no_number_of_changes_lowers_a_past_steps_threshold(changes):
    known = Thresholds(np.zeros((1, REMEMBERED_THRESHOLDS), np.int64), np.zeros((1, REMEMBERED_THRESHOLDS)))
    for step, threshold in enumerate(changes):
        thresholds.hold_from(known, 0, step, threshold)
    found = thresholds.thresholds_at(known, 0, np.arange(len(changes)), first_threshold=0.5)
    assert (found >= changes).all()
    assert found[1 - REMEMBERED_THRESHOLDS :].tolist() == changes[1 - REMEMBERED_THRESHOLDS :]
