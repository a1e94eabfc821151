"""Predictions run in a process of their own, started by the first one, so that a gateway never loads torch."""

import asyncio
import importlib
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from bptt_engine.errors import TooLargeError
from bptt_engine.events import Events
from bptt_engine.spec import ModelSpec


class Predictor:
    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None
        self._turn = asyncio.Lock()

    async def predict(self, spec: ModelSpec, files: dict[str, bytes], names: list[str], events: Events) -> Any:
        async with self._turn:  # One at a time, so that a death can only be this request's.
            if self._pool is None:
                self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _follow_parent)
            try:
                return await asyncio.wrap_future(self._pool.submit(_predict, spec, files, names, events))
            except BrokenProcessPool:
                self.close()
                raise TooLargeError(
                    "The process that predicts died, most likely for lack of memory. Try again with fewer rows."
                ) from None

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(wait=False, cancel_futures=True)
            self._pool = None


def _follow_parent() -> None:
    """End when the gateway does, even by `kill -9`, and leave Ctrl-C to it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait_and_exit() -> None:
        parent.join()
        os._exit(0)

    threading.Thread(target=wait_and_exit, daemon=True).start()


def _predict(*arguments: Any) -> Any:
    return importlib.import_module("bptt_engine.prediction").predict(*arguments)
