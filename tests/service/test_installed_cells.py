"""A cell that a package offers is trained by the service, and its results outlast the package."""

import tomllib
from pathlib import Path

import numpy as np
import pytest

from bptt_engine import Learner, ModelSpec
from tests.service.harness import ok, refused
from tests.support.processes import wait_until
from tests.workers.harness import training

PACKAGE = Path(__file__).parents[2] / "examples/own_cell"
SPEC = {"targets": [], "covariates": ["x"], "outcomes": ["y"], "network": {"cell": "leaky", "hidden_size": 8}}
SIGNAL = np.random.default_rng(0).normal(size=300)


@pytest.fixture
def entry_points(tmp_path, monkeypatch):
    """The file that installing the example leaves behind."""
    offered = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]["entry-points"]["bptt.cells"]
    (folder := tmp_path / "leaky_cell-1.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: leaky-cell\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(f"[bptt.cells]\nleaky = {offered['leaky']}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(PACKAGE)
    return folder / "entry_points.txt"


def rows(start, stop):
    return {"x": SIGNAL[start:stop].tolist(), "y": np.roll(SIGNAL, 1)[start:stop].tolist()}


def test_its_state_is_stored_and_resumed(http, store, entry_points):
    ok(http.put("/v1/models/m", json=SPEC))
    learner = Learner(ModelSpec(**SPEC))
    for start in (0, 150):
        with training(store.url, make_engine=None):
            http.learn("m", "s", rows(start, start + 150))
        learner.observe("s", rows(start, start + 150))
    served = http.read("m/streams/s/scores")["columns"]["y"]["expected"]
    np.testing.assert_allclose(served[40:], learner.scores("s")["columns"]["y"]["expected"][40:], atol=1e-5)
    assert http.read("m/gradients")["by_lag"] == pytest.approx(learner.gradients()["by_lag"])


def test_without_the_package_results_stay_readable_and_events_wait(http, store, entry_points, caplog):
    ok(http.put("/v1/models/m", json=SPEC))
    with training(store.url, make_engine=None):
        http.learn("m", "s", rows(0, 50))
    entry_points.unlink()
    refused(http.put("/v1/models/other", json=SPEC), 422, "no cell 'leaky'")
    ok(http.send_events("m", "s", rows(50, 100)))
    with training(store.url, make_engine=None):
        wait_until(lambda: "'leaky' is not installed here" in caplog.text)
    assert len(http.read("m/streams/s/scores")["step"]) == 50
    assert (http.read("m")["backlog"], http.read("m")["set_aside"]) == (50, [])
