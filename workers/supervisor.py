"""Keep a few programs running, and leave none behind however this process ends."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
LONGEST_PAUSE_SECONDS = 5.0
STEADY_SECONDS = 10.0
FAILED_STARTS = 3
# Its input is a pipe that only the supervisor holds open, so the read returns however the supervisor ends.
WATCHDOG = ("/bin/sh", "-c", "read _; kill -KILL 0", "bptt-watchdog")


class StartError(Exception):
    """The service cannot start; the message says why and what to do."""


@dataclass
class Part:
    """One program. It and all that it starts share a process group, which ends when it or the supervisor does."""

    name: str
    command: Sequence[str]
    cwd: Path
    env: Mapping[str, str] | None = field(default=None, repr=False)
    inherits: Sequence[int] = ()
    prepare: Callable[[], None] = lambda: None
    """Runs before each start."""
    last_words: Callable[[], str] = str
    """Why it failed, for a program whose log is not on the terminal."""
    stop_seconds: float = 5.0


def python_command(module: str, *arguments: str) -> list[str]:
    """Run a module of this package, with the working directory kept off the import path."""
    return [sys.executable, "-P", "-m", module, *arguments]


class _Running:
    def __init__(self, part: Part) -> None:
        part.prepare()
        self.started = time.monotonic()
        self.watchdog = subprocess.Popen(WATCHDOG, stdin=subprocess.PIPE, process_group=0, cwd="/")
        self.process = subprocess.Popen(
            part.command,
            cwd=part.cwd,
            env=part.env,
            stdin=subprocess.DEVNULL,
            pass_fds=part.inherits,
            process_group=self.watchdog.pid,
        )

    def end(self, grace_seconds: float = 0) -> None:
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(grace_seconds)
        # The watchdog is not reaped yet, so its id still names this group and no other.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.watchdog.pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        self.watchdog.communicate()


class Supervisor:
    """Starts all parts at once, restarts those that die, and stops them in reverse order on Ctrl-C or SIGTERM."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._running: dict[str, _Running] = {}
        self._failures = {part.name: 0 for part in parts}
        self._start_at = {part.name: 0.0 for part in parts}
        self._signals = 0

    def run(self, is_ready: Callable[[], bool] = lambda: True, on_ready: Callable[[], None] = lambda: None) -> None:
        """Block until told to stop. Until `is_ready`, a part that keeps failing ends the start."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, self._on_signal)
        ready = False
        try:
            while not self._signals:
                for part in self._parts:
                    self._tend(part, ready)
                if not ready and (ready := is_ready()):
                    on_ready()
                time.sleep(POLL_SECONDS)
        finally:
            for part in reversed(self._parts):
                if running := self._running.pop(part.name, None):
                    running.end(part.stop_seconds if self._signals < 2 else 0)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._signals += 1

    def _tend(self, part: Part, ready: bool) -> None:
        now, running = time.monotonic(), self._running.get(part.name)
        if running is None:
            if now >= self._start_at[part.name]:
                self._running[part.name] = _Running(part)
            return
        if (code := running.process.poll()) is None:
            return
        self._running.pop(part.name).end()
        failures = 1 if now - running.started > STEADY_SECONDS else self._failures[part.name] + 1
        self._failures[part.name] = failures
        cause = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        if code > 0 and (words := part.last_words()):
            cause += f" ({words})"
        if not ready and code > 0 and failures >= FAILED_STARTS:
            raise StartError(f"Cannot start: {part.name} {cause}.")
        log.warning("Restarting %s, which %s.", part.name, cause)
        self._start_at[part.name] = now + min(LONGEST_PAUSE_SECONDS, 0.05 * 2 ** min(failures - 1, 8))
