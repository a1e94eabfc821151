import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bptt_engine.state.merging import Lineage, Weights, merge
from workers.store.shards import engine_slots, model_slots, shard_of


def weights(updates, values, *, known=3, moments=(0, 0, 0)):
    values = np.array(values, np.float32)
    columns = {"columns/known": np.array([known]), "columns/moments": np.array([moments], float)}
    return Weights(Lineage((0, 1), {"events": updates}), {"events.w": values, "average/events.w": values, **columns})


BASE = weights([5, 5, 0], [0, 0])


@pytest.mark.parametrize(
    ("others", "own", "expected"),
    [
        ([1, 0], [0, 1], [1, 1]),  # Different lessons add up.
        ([1, 0], [1, 0], [1, 0]),  # The same one counts once.
        ([1, 0], [3, 1], [3, 1]),
        ([1, 0], [-1, 0], [0, 0]),
    ],
)
def test_a_shard_adds_what_the_others_have_not_learned_meanwhile(others, own, expected):
    merged = merge(weights([9, 5, 0], others), weights([5, 7, 0], own), BASE)
    assert merged.tensors["events.w"].tolist() == expected
    assert merged.lineage.updates == {"events": [9, 7, 0]}


def test_without_a_base_each_side_counts_for_the_updates_that_only_it_has():
    merged = merge(weights([8, 5, 0], [4, 0]), weights([5, 6, 0], [0, 4]))
    assert merged.tensors["events.w"].tolist() == merged.tensors["average/events.w"].tolist() == [3, 1]


@pytest.mark.parametrize("base", [BASE, None])
def test_categories_and_scales_that_only_one_side_knows_are_kept(base):
    wide, narrow = weights([9, 5, 0], [0, 0, 7], known=20, moments=(10, 1000, 3)), weights([5, 7, 0], [0, 0])
    for pair in ((wide, narrow), (narrow, wide)):
        tensors = merge(*pair, base).tensors
        assert tensors["events.w"].tolist() == [0, 0, 7]
        assert (tensors["columns/known"].tolist(), tensors["columns/moments"].tolist()) == ([20], [[10, 1000, 3]])


@given(st.integers(1, 64), st.integers(0, 10**7))
def test_each_run_of_slots_gives_every_shard_one_stream(shards, run):
    slots = run * shards + np.arange(shards)
    owners = shard_of(slots, shards)
    assert sorted(owners) == list(range(shards))
    for slot, owner in zip(slots, owners.tolist(), strict=True):
        assert model_slots(engine_slots(np.array([slot]), shards), owner, shards).tolist() == [slot]
