"""A history reads the same wherever its steps lie: unexported, in a tail or in pages."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bptt_engine import ModelSpec
from bptt_engine.state.cache import StreamCache
from bptt_engine.state.layout import Layout
from bptt_engine.state.pages import Runs
from bptt_engine.state.storage import Changes, MemoryStorage

SLOTS = np.arange(3)
ACTIONS = ["append", "append", "append", "export", "export", "restart", "revise", "rewrite", "clear"]


def layout_of(columns):
    return Layout(ModelSpec(targets=[f"y{n}" for n in range(columns)], categorical=[], interval="event"))


def run_of(layout, slot, first, values):
    steps = np.zeros(len(values), layout.step)
    steps["actual"], steps["score"] = np.array(values)[:, None], 1
    return Runs(np.array([slot]), np.array([first]), np.array([len(values)]), steps)


def append(cache, slot, values):
    streams = cache.fetch(np.array([slot]))
    steps = cache.position.edit(streams).steps
    cache.history.append(run_of(cache.layout, slot, steps[streams[0]], values))
    steps[streams] += len(values)


def export(cache, storage):
    changes = Changes()
    cache.export(changes)
    storage.apply(changes)
    return changes


@pytest.mark.parametrize("columns", [1, 3, 12])
@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.sampled_from(ACTIONS), st.sampled_from(SLOTS.tolist()), st.sampled_from([1, 1, 2, 7, 8, 9, 200])),
        min_size=10,
        max_size=40,
    )
)
def test_every_step_reads_as_it_was_last_written(columns, actions):
    layout, storage = layout_of(columns), MemoryStorage()
    cache, truth, fresh = StreamCache(layout, {}, storage, 2**24), [[] for _ in SLOTS], iter(range(1, 10**6))
    for action, slot, size in actions:
        streams, own = cache.fetch(np.array([slot])), truth[slot]
        first = max(0, len(own) - size)
        if action == "append":
            own += [next(fresh) for _ in range(size)]
            append(cache, slot, own[-size:])
        elif action in ("export", "restart"):
            export(cache, storage)
            cache = cache if action == "export" else StreamCache(layout, {}, storage, 2**24)
        elif action == "clear":
            cache.clear(streams)
            own.clear()
        elif own and action == "revise":
            cache.position.edit(streams)
            own[first] = next(fresh)
            cache.history.revise(slot, first, 0, float(own[first]))
        elif own:
            cache.position.edit(streams)
            cache.history.rewrite(run_of(layout, slot, first, own[first:]))
        counts = np.array([len(values) for values in truth])
        read = cache.history.read(SLOTS, 0 * counts, counts).steps
        assert read["actual"][:, 0].tolist() == [value for values in truth for value in values]


def test_live_streams_write_their_pages_only_now_and_then():
    layout, storage = layout_of(1), MemoryStorage()
    cache, page_writes = StreamCache(layout, {}, storage, 2**24), 0
    for step in range(90):
        append(cache, 0, [step])
        page_writes += sum(name.startswith("history/") for name, _, _ in export(cache, storage).writes)
    assert page_writes == 10
