"""One trainer as a Ray actor. Nothing heavy loads with this module, which the pool imports too."""

import logging
import os
import threading
from collections import deque
from typing import Any

from workers.startup import loading


class _Recent(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.records: deque[tuple[int, str]] = deque(maxlen=1000)

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append((record.levelno, self.format(record)))


def try_device(name: str) -> None:
    """Raises `DeviceLostError`. It loads torch and takes memory on the GPU for as long as the process lives."""
    from bptt_engine.network.devices import check_device

    check_device(name)


class TrainerActor:
    """Call `load`, then `start`. Creating it does nothing, so that an actor that is slow to appear lacks a place."""

    def load(self, threads: int, device: str) -> None:
        # Read as the libraries load. Spinning threads would take the cores from the gateway and Redis.
        os.environ.update(OMP_NUM_THREADS=str(threads), OMP_WAIT_POLICY="PASSIVE", OPENBLAS_NUM_THREADS="1")
        with loading():
            import torch

            import bptt_engine.engine  # noqa: F401
            from workers.ray_merger import RayMerger
            from workers.trainer import Trainer

        torch.set_num_threads(threads)
        try_device(device)
        self._make_trainer, self._make_merger = Trainer, RayMerger
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        self._trainer: Trainer | None = None
        self._log = _Recent()
        logging.getLogger().addHandler(self._log)
        logging.getLogger("workers").setLevel(logging.INFO)

    def start(self, redis_url: str, options: dict[str, Any]) -> None:
        def train() -> None:
            try:
                self._trainer = self._make_trainer(redis_url, **options, merger=self._make_merger(redis_url))
                self._trainer.run(self._stop)
            except Exception:
                logging.exception("The trainer failed.")

        self._thread = threading.Thread(target=train, name="trainer", daemon=True)
        self._thread.start()

    def report(self) -> tuple[str | None, list[tuple[int, str]]]:
        """What is wrong with the trainer, if anything, and what it has logged since the last call."""
        fault = None
        if self._thread is None or not self._thread.is_alive():
            fault = "stopped"
        elif self._trainer and self._trainer.is_stuck:
            fault = "is stuck in one call"
        return fault, [self._log.records.popleft() for _ in range(len(self._log.records))]

    def stop(self) -> None:
        self._stop.set()
        if self._thread:
            self._thread.join()
