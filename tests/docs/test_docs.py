"""The examples, and the snippets of the README and the docs, run against a real service."""

import inspect
import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from bptt_client import Client
from bptt_engine.training.step import train_step
from tests.support.processes import require
from tests.support.series import hours, wave
from tests.support.service import Service

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(sh|bash|console|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
OWN_ADDRESS = re.compile(r"(?:localhost|127\.0\.0\.1):8000")
# These install, start or need servers, or take minutes; tests/system and tests/monitoring cover the servers.
NOT_RUN = re.compile(
    r"^(?:git|cd|make|docker|source)\b|\b(?:pip|pytest|venv|prometheus) |benchmarks|examples/"
    r"|bptt (?:serve|demo|gateway|workers|ray-head)|/api/v1/query_range"
)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """The real `bptt serve`."""
    require("redis-server")
    with Service(tmp_path_factory.mktemp("service")) as running:
        yield running


@pytest.fixture(autouse=True)
def newcomer(service, tmp_path, monkeypatch):
    """A folder with the files that the docs name, and an environment that leads to the service."""
    rows = zip(hours(300), wave(300), wave(300, seed=1), strict=True)
    (tmp_path / "load.csv").write_text("time,load,temperature\n" + "".join(f"{t},{a},{b}\n" for t, a, b in rows))
    (tmp_path / "nyc_taxi.csv").symlink_to("load.csv")
    (tmp_path / "readings.ndjson").write_text('{"pressure": 1.5}\n')
    (tmp_path / ".curlrc").write_text('fail-with-body\nsilent\nnoproxy = "*"\n')
    (tmp_path / ".venv").symlink_to(sys.prefix)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BPTT_API_TOKEN", raising=False)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for name, value in {"BPTT_URL": service.url, "CURL_HOME": tmp_path, "XDG_STATE_HOME": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    with Client() as client:
        before = {model["name"] for model in client.models()}
        yield
        for name in {model["name"] for model in client.models()} - before:
            client.delete(name)


def commands(language, text):
    lines = text.replace("\\\n", "").replace("|\n", "| ").splitlines()
    if language == "console":
        lines = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    return [line.replace("tail -n +1 -f", "cat") for line in lines if not NOT_RUN.search(line)]


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_a_pages_snippets_run_in_order(page, service):
    require("curl")
    names = {}
    for language, text in BLOCK.findall(page.read_text()):
        text = OWN_ADDRESS.sub(f"127.0.0.1:{service.port}", text)
        if language == "python":
            exec(compile(text, page.name, "exec"), names)
        elif script := "\n".join(commands(language, text)):
            assert "curl" not in script or str(service.port) in script, f"this would ask another host: {script}"
            done = subprocess.run(["bash", "-euo", "pipefail", "-c", script], capture_output=True, timeout=120)
            assert done.returncode == 0, (script, done.stdout[-1000:], done.stderr[-1000:])


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / name))
        return capsys.readouterr().out

    return run


def test_the_load_forecast_follows_tomorrows_weather(example):
    mild, cold = map(float, re.findall(r"([\d.]+) MWh", example("load_forecast.py")))
    assert cold - mild == pytest.approx(24 * 8 * 1.5, rel=0.3)


def test_the_retail_forecast_has_the_planned_promotion(example):
    sales = dict(re.findall(r"^(\S+ \S+): (\d+) ", example("retail_promotions.py"), re.MULTILINE))
    assert float(sales["north coffee"]) == pytest.approx(35 * 40, rel=0.12)
    assert float(sales["south coffee"]) == pytest.approx(28 * 40, rel=0.12)


def test_the_machines_damage_and_grade_are_predicted(example):
    damage, grade = re.search(r"put at (\S+), and is (\w+)", example("supervised.py")).groups()
    assert (float(damage), grade) == (pytest.approx(7, abs=0.7), "worn")


def test_remaining_life_is_learned_from_late_labels(example):
    left = dict(re.findall(r"^(\w+): (\d+) days left", example("remaining_life.py"), re.MULTILINE))
    assert (int(left["weak"]), int(left["sturdy"])) == pytest.approx((6, 20), abs=3)


def test_just_the_odd_sessions_are_flagged(example):
    flagged = {line.partition(":")[0] for line in example("odd_sequences.py").splitlines()}
    assert flagged == {"unpaid", "paid-twice", "cut-short"}


def test_the_leaky_cell_learns_its_echo(capsys):
    runpy.run_path(str(ROOT / "examples/own_cell/leaky_cell.py"), run_name="__main__")
    said = capsys.readouterr().out
    assert float(re.search(r"Error (\S+),", said)[1]) < 0.3 and "the input 3 steps back" in said


def test_the_architecture_quotes_the_training_step():
    assert inspect.getsource(train_step) in (ROOT / "docs/architecture.md").read_text()


def test_the_jammed_host_is_found_through_prometheus():
    require("prometheus")
    script = ROOT / "examples/prometheus/watch_fleet.py"
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as watching:
        try:
            output, _ = watching.communicate(timeout=90)
        finally:
            watching.send_signal(signal.SIGINT)  # As Ctrl-C does, so that it ends its Prometheus.
    assert re.findall(r'host="([\w-]+)"', output) == ["web-7"]
