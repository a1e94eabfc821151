from collections import deque

from bptt_engine.network import buffers


def test_memory_is_reused_only_once_no_view_of_it_lives(monkeypatch):
    monkeypatch.setattr(buffers, "_idle", deque())  # Earlier tests leave blocks that would fit too.
    first = buffers.empty(300, 1000).fill_(1)
    address, view = first.data_ptr(), first.detach()[5]
    del first
    second = buffers.empty(300, 1000).fill_(2)
    assert second.data_ptr() != address and (view == 1).all()
    del view
    assert buffers.empty(290, 1000).data_ptr() == address
    assert address % 64 == 0
