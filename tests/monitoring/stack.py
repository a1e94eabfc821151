"""docker-compose.yml as local processes: its own commands, variables, mounts, order and health checks.

Each service gets a folder that holds its mounts and stands for its root. Names become loopback, and ports free ones.
"""

import contextlib
import graphlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil

from tests.monitoring.prometheus import ROOT
from tests.support.processes import free_port, require, wait_until
from tests.support.service import START_SECONDS, environment

# What the images' entry points and network namespaces would see to.
ENTRY_POINTS = {"prometheus": ["prometheus"]}
CONFINEMENT = {"redis": ["--bind", "127.0.0.1"]}


def compose_services():
    command = [require("docker-compose"), "--profile", "demo", "config", "--format", "json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout.replace("$$", "$"))["services"]


class Stack:
    def __init__(self, folder):
        for program in ("redis-server", "prometheus", "wget"):
            require(program)
        self.folder, self.services = folder, compose_services()
        del self.services["grafana"]
        self.ports = {port: str(free_port()) for port in ("6379", "6380", "8000", "9090")}
        self.processes = {}

    def local(self, name, text):
        tops = "|".join({volume["target"].split("/")[1] for volume in self.services[name]["volumes"]})
        hosts = "|".join(self.services)
        text = re.sub(rf"0\.0\.0\.0|\b({hosts})(?=[:/]\d)|(?<=--host=)({hosts})$", "127.0.0.1", text)
        text = re.sub(rf"\b({'|'.join(self.ports)})\b", lambda port: self.ports[port[0]], text)
        return re.sub(rf"(?<![\w/.])/({tops})\b", lambda path: f"{self.folder / name}{path[0]}", text)

    def secret(self, name):
        return (self.folder / "secrets/secrets" / name).read_text()

    def log(self, name):
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def up(self):
        needs = {name: service.get("depends_on", {}) for name, service in self.services.items()}
        order = graphlib.TopologicalSorter(needs)
        order.prepare()
        while names := order.get_ready():
            for name in names:
                self._mount(name)
                self.start(name)
            for name in names:
                self._await(name)
            order.done(*names)

    def start(self, name):
        command = [self.local(name, word) for word in self.services[name]["command"]]
        command = [*ENTRY_POINTS.get(name, []), *command, *CONFINEMENT.get(name, [])]
        with (self.folder / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(command, stdout=log, stderr=log, **self._surroundings(name))

    def family(self):
        roots = [psutil.Process(process.pid) for process in self.processes.values() if process.poll() is None]
        return [process for root in roots for process in (root, *root.children(recursive=True))]

    def down(self):
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for process in self.processes.values():
            process.wait()

    def _surroundings(self, name):
        variables = {key: self.local(name, text) for key, text in self.services[name].get("environment", {}).items()}
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        return {"cwd": self.folder / name, "env": environment(PATH=path, **variables)}

    def _mount(self, name):
        for volume in self.services[name]["volumes"]:
            target = self.folder / name / volume["target"].lstrip("/")
            target.parent.mkdir(parents=True, exist_ok=True)
            source = self.folder / "volumes" / volume["source"]  # A bound path is absolute, and stays as it is.
            if volume["type"] == "bind" and source.is_dir():
                target.mkdir()
                for file in source.iterdir():
                    (target / file.name).write_text(self.local(name, file.read_text()))
            else:
                if volume["type"] == "volume":
                    source.mkdir(parents=True, exist_ok=True)
                target.symlink_to(source)

    def _await(self, name):
        service, process = self.services[name], self.processes[name]
        if service["restart"] == "no":
            assert process.wait(30) == 0, self.log(name)
        elif "healthcheck" in service:
            kind, *words = (self.local(name, word) for word in service["healthcheck"]["test"])
            check = ["sh", "-c", *words] if kind == "CMD-SHELL" else words

            def healthy():
                assert process.poll() is None, self.log(name)
                return subprocess.run(check, capture_output=True, **self._surroundings(name)).returncode == 0

            wait_until(healthy, START_SECONDS, pause=0.3)
