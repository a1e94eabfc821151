"""The pool gives back whole windows, and nothing of a stream that it was told to forget."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bptt_engine.models.task import Excerpts
from bptt_engine.state.storage import Changes, MemoryStorage
from bptt_engine.training import replay

SHAPE = replay.PoolShape(width=1, margin=2, state_size=1, usual_steps=4, longest_steps=30)
STREAMS = 3


def reopened(storage):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay, "POOL_BYTES", 1)
        return replay.ReplayPool("series", storage, SHAPE)


def commit(pool, storage):
    pool.export(changes := Changes())
    storage.apply(changes)


batches = st.lists(st.integers(1, 30), min_size=1, max_size=20)


@given(st.lists(batches | st.tuples(st.integers(0, STREAMS - 1), st.integers(0, 40)), min_size=1, max_size=8))
def test_windows_come_back_whole_or_not_at_all_however_often_the_pool_came_round(actions):
    """Window n belongs to stream n % 3, ends at step n + 1, and holds 100 (n + 1) plus each step's number."""
    storage, added, forgotten = MemoryStorage(), [], set()
    for action in actions:
        pool = reopened(storage)
        if isinstance(action, tuple):
            slot, after = action
            pool.forget(np.array([slot]), np.array([after]))
            forgotten |= {number for number in range(slot, len(added), STREAMS) if number + 1 > after}
        else:
            numbers, lengths = len(added) + np.arange(len(action)), np.array(action)
            features = 100.0 * (numbers[:, None, None] + 1) + np.arange(lengths.max() + 2)[:, None]
            owners = replay.Owners(numbers % STREAMS, numbers + 1)
            pool.add(
                Excerpts(features, lengths, lengths // 2, np.zeros((len(lengths), 0), np.uint8)),
                numbers[:, None].astype(np.float32),
                owners,
            )
            added += action
            assert len(pool) > 0
        commit(pool, storage)

        stored = np.frombuffer(storage.read([("replay/series/rows/0", 0, None)])[0])
        assert not forgotten & set((stored // 100 - 1).tolist())
        assert pool.longest_held == max(added, default=0)
        assert len(reopened(storage)) == len(pool)
        if len(pool):
            past, states = pool.sample(50, np.random.default_rng(0))
            for features, length, skip, (number,) in zip(*past[:3], states.astype(int), strict=True):
                assert (length, skip) == (added[number], length // 2) and number not in forgotten
                assert features[: length + 2, 0].tolist() == [100 * (number + 1) + step for step in range(length + 2)]
