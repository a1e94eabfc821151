"""Reused memory. The system hands out a large block as untouched pages, and their faults can outlast a kernel."""

import math
import threading
import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

from bptt_engine.network.compiler import position

_SMALLEST_FLOATS = 2**15  # Below this, the allocator reuses memory itself.
_IDLE_FLOATS = 24 * 2**20
_LINE_BYTES = 64

_new_empty = torch.empty(0, dtype=torch.float32, device="cpu").new_empty

_idle: deque[np.ndarray] = deque()  # Oldest first. Finalizers add to it from any thread and at any time.
_lock = threading.Lock()
_thread = threading.local()


def empty(*shape: int) -> Tensor:
    """An uninitialized float32 tensor, whose memory returns to a bounded pool once nothing refers to it."""
    size = math.prod(shape)
    if not _SMALLEST_FLOATS <= size <= _IDLE_FLOATS:
        return _new_empty(*shape)
    block = _take(size)
    view = block[:size].reshape(shape)
    weakref.finalize(view, _idle.append, block).atexit = False
    return torch.from_numpy(view)


def _take(size: int) -> np.ndarray:
    with _lock:
        blocks = [_idle.popleft() for _ in range(len(_idle))]
        taken, room = None, _IDLE_FLOATS
        for block in reversed(blocks):  # The newest is the likeliest to be in cache.
            if taken is None and size <= len(block) <= 2 * size:
                taken = block
            elif (room := room - len(block)) >= 0:
                _idle.appendleft(block)
    if taken is None:  # From numpy, which asks for huge pages. The slack lets a somewhat larger batch reuse it.
        taken = np.empty(size + size // 8, np.float32)
        taken = taken[-taken.ctypes.data % _LINE_BYTES // taken.itemsize :]
    return taken


def scratch(size: int, purpose: str = "work") -> int:
    """The position of `size` floats that are this thread's until it asks again for the same purpose."""
    room, start, _ = vars(_thread).get(purpose, (-1, 0, None))
    if room < size:
        memory = _new_empty(size)
        vars(_thread)[purpose] = size, (start := position(memory)), memory
    return start
