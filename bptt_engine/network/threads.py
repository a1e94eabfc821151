"""Sharing a batch among threads that sleep when idle."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

_SHARE_PRODUCTS = 32_000_000  # Multiplications that take much longer than waking a thread.
_MOST_SHARES = 16
_USEFUL_SHARE = 0.9
"""Helpers gained nothing if the work took more than this share of its CPU time."""

REST_SECONDS = 0.25
"""How long callers work alone after helpers gained nothing, as happens while other processes hold the cores."""

_last_wasted = -math.inf
_taken_from_torch = ContextVar("taken_from_torch", default=0)
_work_beside: ContextVar[Future[None] | None] = ContextVar("work_beside", default=None)


def thread_count() -> int:
    """Kernels use as many threads as torch is allowed, less one while other work goes on `beside` them."""
    work = _work_beside.get()
    return (_taken_from_torch.get() or torch.get_num_threads()) - (work is not None and not work.done())


@contextmanager
def kernels_only() -> Iterator[None]:
    """Leave the threads to the kernels. Torch's own spin after each small operation, on the cores that kernels need."""
    allowed = torch.get_num_threads()
    if allowed == 1:
        yield
        return
    token = _taken_from_torch.set(allowed)
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(allowed)
        _taken_from_torch.reset(token)


def share_out(rows: int, products: int, multiple: int) -> list[tuple[int, int]]:
    """Cut rows into ranges worth a thread each. The thread count plays no part, so sums round alike everywhere."""
    shares = min(products // _SHARE_PRODUCTS, _MOST_SHARES)
    if shares < 2:
        return [(0, rows)]
    shares = 1 << shares.bit_length() - 1  # A power of two suits most numbers of cores.
    size = -(-rows // (shares * multiple)) * multiple
    return [(begin, min(begin + size, rows)) for begin in range(0, rows, size)]


@cache
def _helpers(process_id: int) -> ThreadPoolExecutor:
    """One pool a process, since a fork keeps no threads."""
    return ThreadPoolExecutor(_MOST_SHARES - 1, thread_name_prefix="bptt-kernel")


@contextmanager
def beside(work: Callable[[], None]) -> Iterator[None]:
    """Do `work` in another thread while the block runs, or first if there is only one thread."""
    if thread_count() == 1:
        work()
        yield
        return
    done = _helpers(os.getpid()).submit(work)
    token = _work_beside.set(done)
    try:
        yield
    finally:
        _work_beside.reset(token)
        done.result()


def run_all(work: Callable[..., None], shares: list[tuple[int, int]], *arguments: Any) -> None:
    """Call `work(*share, *arguments)` for each share. The caller works too, and does all if no helper gets a core."""
    global _last_wasted
    threads = 1 if len(shares) == 1 else min(thread_count(), len(shares))
    if threads == 1 or (began := time.perf_counter()) < _last_wasted + REST_SECONDS:
        for share in shares:
            work(*share, *arguments)
        return
    waiting = deque(shares)

    def drain() -> float:
        before = time.thread_time()
        while True:
            try:
                share = waiting.popleft()
            except IndexError:
                return time.thread_time() - before
            work(*share, *arguments)

    helpers = [_helpers(os.getpid()).submit(drain) for _ in range(threads - 1)]
    try:
        cpu_seconds = drain()
    finally:
        waiting.clear()
        started = [helper for helper in helpers if not helper.cancel()]
        for helper in started:  # Even after an interrupt: they write to the caller's memory.
            helper.exception()
    cpu_seconds += sum(helper.result() for helper in started)
    if (ended := time.perf_counter()) - began > _USEFUL_SHARE * cpu_seconds:
        _last_wasted = ended
