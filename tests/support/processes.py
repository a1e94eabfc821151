"""Small helpers for tests that run real programs."""

import os
import shutil
import socket
import subprocess
import time

import pytest


def require(program, package=None):
    """The program's path, or a skip that says how to get it. In CI, none may be missing."""
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    return shutil.which(program) or give_up(f"needs {program}: run `make programs`, or install {package or program}")


def run(*command, env=None):
    return subprocess.run([*map(str, command)], check=True, capture_output=True, text=True, env=env).stdout


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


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
