import threading

import pytest
import torch

from bptt_engine.network import threads

SHARES = [(0, 1), (1, 2)]


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setattr(threads, "REST_SECONDS", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


def test_shares_run_side_by_side_and_a_helpers_error_reaches_the_caller():
    both, caller = threading.Barrier(2, timeout=30), threading.current_thread()

    def work(begin, end):
        both.wait()
        if threading.current_thread() is not caller:
            raise MemoryError

    with pytest.raises(MemoryError):
        threads.run_all(work, SHARES)


def test_helpers_rest_after_gaining_nothing(monkeypatch):
    workers = set()

    def wait_for_a_core(begin, end):
        workers.add(threading.current_thread())
        threading.Event().wait(0.05)

    threads.run_all(wait_for_a_core, SHARES)
    monkeypatch.setattr(threads, "REST_SECONDS", 3600)
    workers.clear()
    threads.run_all(wait_for_a_core, SHARES)
    assert workers == {threading.current_thread()}
