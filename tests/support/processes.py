"""Small helpers for tests that run real programs."""

import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import time

import pytest

FIRST_PORT, PORT_BLOCKS, PORTS_A_BLOCK = 20_000, 120, 100
_ports = itertools.count(FIRST_PORT + os.getpid() % PORT_BLOCKS * PORTS_A_BLOCK)


def require(program, package=None):
    """The program's path, or a skip that says how to get it. In CI, none may be missing."""
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    return shutil.which(program) or give_up(f"needs {program}: run `make programs`, or install {package or program}")


def run(*command, env=None):
    return subprocess.run([*map(str, command)], check=True, capture_output=True, text=True, env=env).stdout


def free_port():
    """One that stays free: it is of this process's own block, and below those that the kernel hands out."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := next(_ports)))
            return port


def wait_until(condition, seconds=60, ignoring=(), pause=0.05):
    """Poll until `condition()` is true, and return its value. A long wait polls less often, to spare the cores."""
    began, last = time.monotonic(), None
    deadline = began + seconds
    while time.monotonic() < deadline:
        try:
            if last := condition():
                return last
        except ignoring as error:
            last = error
        time.sleep(max(pause, min((time.monotonic() - began) / 20, 0.5)))
    raise AssertionError(f"still {last!r} after {seconds} s")
