from hypothesis import given
from hypothesis import strategies as st

from bptt_engine.state.storage import Changes, MemoryStorage


@given(st.integers(0, 2000), st.sets(st.integers(0, 1999), max_size=4), st.sampled_from([0, 0, 1, -1]))
def test_an_update_leaves_the_new_bytes_and_writes_little(size, changed, longer):
    stored, data = bytes(size), bytes(at in changed for at in range(size + longer))
    storage, changes = MemoryStorage({"file": bytearray(stored)}), Changes()
    changes.update("file", stored, data)
    storage.apply(changes)
    assert storage.read([("file", 0, None)]) == [data]
    assert longer or sum(len(written) for _, _, written in changes.writes) < 400
