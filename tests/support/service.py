"""Run the real `bptt` command, and look at the processes that it starts."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import psutil

from tests.support.processes import free_port, wait_until

BPTT = str(Path(sys.executable).parent / "bptt")
START_SECONDS = 240  # The first start compiles the kernels.
ROLES = {
    "redis": "unixsocket:",
    "gateway": "service.cli.gateway",
    "pool": "workers.pool",
    "trainer": "ray::TrainerActor",
    "merger": "ray::Merger",
    "raylet": "raylet/raylet ",
    "gcs": "gcs/gcs_server ",
}


def environment(**variables):
    """This process's environment without the user's own settings."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("BPTT_", "RAY_"))}
    return inherited | {name: str(value) for name, value in variables.items()}


def bptt(*arguments, env=None, input=None):
    """Run a command to its end."""
    command = [BPTT, *map(str, arguments)]
    return subprocess.run(
        command, env=environment(**env or {}), input=input, capture_output=True, text=True, timeout=120
    )


def await_trainers(url, count, token=None):
    """It asks seldom, since they need the cores to start."""

    def are_live():
        headers = {"authorization": f"Bearer {token}"} if token else {}
        return f"bptt_live_trainers {count}.0" in httpx.get(f"{url}/metrics", headers=headers, trust_env=False).text

    wait_until(are_live, START_SECONDS, ignoring=httpx.TransportError, pause=0.5)


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Command:
    """A long-running `bptt` command, with its output in a file. `prefix` wraps it, as in `ip netns exec`."""

    def __init__(self, folder, *arguments, env=None, prefix=(), program=BPTT):
        self.folder, self.env = Path(folder), env or {}
        self.arguments = [*prefix, program, *map(str, arguments)]
        self._log = self.folder / f"{Path(arguments[0]).stem}-{id(self)}.log"
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, kind, *_):
        self.kill()
        if kind:
            print(self.log[-3000:])

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def start(self):
        with self._log.open("ab") as sink:
            self.process = subprocess.Popen(
                self.arguments, cwd=self.folder, env=environment(**self.env), stdout=sink, stderr=sink
            )

    def family(self):
        """The command's process and all that descend from it."""
        if self.process is None or self.process.poll() is not None:
            return []
        root = psutil.Process(self.process.pid)
        return [process for process in [root, *root.children(recursive=True)] if is_running(process)]

    def find(self, role):
        found = []
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                if ROLES[role] in " ".join(process.cmdline()[:4]):
                    found.append(process)
        return found

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(30)

    def kill(self):
        """`kill -9` of everything."""
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        if self.process:
            self.process.wait()


class Service(Command):
    """`bptt serve`, or another command with a port, started and ready."""

    def __init__(self, folder, *flags, command="serve", data_dir=None, env=None, prefix=(), ready="/readyz"):
        self.port, self._ready_path = free_port(), ready
        self.url = f"http://127.0.0.1:{self.port}"
        self.data_dir = data_dir or Path(folder) / "data"
        token = (env or {}).get("BPTT_API_TOKEN")
        headers = {"authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        storage = ["--data-dir", self.data_dir] if command == "serve" else []
        super().__init__(folder, command, "--port", self.port, *storage, *flags, env=env, prefix=prefix)

    def __exit__(self, *details):
        self.http.close()
        super().__exit__(*details)

    def start(self):
        super().start()
        self.wait_ready()

    def wait_ready(self):
        def ready():
            assert self.process.poll() is None, self.log
            return self.http.get(self._ready_path, timeout=5).status_code == 200

        wait_until(ready, START_SECONDS, ignoring=httpx.TransportError, pause=0.1)

    @property
    def run_folder(self):
        return Path(wait_until(lambda: self.find("gateway"))[0].cwd())

    @property
    def redis_url(self):
        """The embedded Redis."""
        return f"unix://{self.run_folder}/redis.sock"
