"""The estimates of what a model takes, against what it does take; and the cache's bound."""

import tracemalloc

import numpy as np
import pytest

from bptt_engine import Learner, ModelSpec
from bptt_engine.costs import costs_of, weight_bytes
from bptt_engine.state.layout import WEIGHTS_FILE
from tests.engine.driver import Driver

MIXED = {"targets": ["y", "z", "kind"], "covariates": ["x", "place"], "categorical": ["kind", "place"]}
FULL = {"method": "full", "max_sequence_steps": 400}
SPECS = {
    "default": {"network": {}},
    "mixed": MIXED | {"network": {"cell": "gru", "hidden_size": 96, "layers": 2, "readout": "mealy"}},
    "outcomes": {"targets": [], "covariates": ["x"], "outcomes": ["y"], "network": {"hidden_size": 64}},
    "timed log": {"categorical": ["y"], "outcomes": ["z"], "time_column": "time", "network": {"hidden_size": 48}},
    "reservoir": {"network": {"cell": "reservoir", "hidden_size": 200}, "training": {"optimizer": "sgd"}},
    "rprop": {"network": {"cell": "elman", "hidden_size": 100}, "training": FULL | {"optimizer": "rprop"}},
    "dense rtrl": {"network": {"cell": "elman", "hidden_size": 8}, "training": {"method": "rtrl"}},
    "diagonal rtrl": {"network": {"cell": "lru", "hidden_size": 32}, "training": {"method": "rtrl"}},
}


@pytest.mark.parametrize("fields", SPECS.values(), ids=SPECS)
def test_the_estimates_are_near_what_is_stored(fields):
    driver, steps = Driver(**fields | {"horizon": 24}), 256
    spec, estimate = driver.spec, costs_of(driver.spec)
    values = np.random.default_rng(0).normal(size=(steps, len(spec.columns)))
    values[:, [name in spec.categorical for name in spec.columns]] = np.nan
    driver.send(0, values, np.arange(steps) if spec.time_column else None, end=True)
    driver.commit()
    assert weight_bytes(spec) == pytest.approx(driver.stored_bytes(WEIGHTS_FILE), rel=0.06)
    assert estimate.model_bytes == pytest.approx(driver.stored_bytes("model/"), rel=0.1)
    assert (
        driver.stored_bytes("streams/") <= 1.1 * estimate.record_bytes <= 1.3 * driver.stored_bytes("streams/") + 1000
    )
    assert estimate.pages(np.array(steps + 1)) * estimate.page_bytes >= driver.stored_bytes("history/")
    assert steps * estimate.replay_step_bytes == pytest.approx(driver.stored_bytes("replay/"), rel=0.3)


def test_epochs_keep_to_the_cache():
    budget, spec = 4 * 2**20, ModelSpec(horizon=1, network={"hidden_size": 2}, training={"batch_size": 1024})
    learner = Learner(spec, cache_bytes=budget)
    rows = {"stream": np.arange(150).repeat(3).astype(str), "y": np.arange(450) * 1.0}
    learner.observe(None, rows, end_sequence=True, epochs=2)
    assert learner.status()["updates"] >= 2 * 150 / learner._engine.streams_at_once
    assert learner._engine._cache.nbytes <= budget / 2


def test_a_fleet_far_larger_than_the_cache_is_observed_and_stays_within_it():
    streams, budget = 200, 16 * 2**20  # Each takes 300 KB in the cache.
    names = [f"y{index}" for index in range(8)]
    learner = Learner(ModelSpec(targets=names, learning=False), cache_bytes=budget)
    learner.observe("first", {name: [1.0] for name in names})
    fleet = dict.fromkeys(names, np.arange(streams) * 1.0) | {"stream": np.arange(streams).astype(str)}
    tracemalloc.start()
    try:
        for _ in range(2):
            learner.observe(None, fleet)
        stored_bytes = sum(map(len, learner._storage.files.values()))
        assert tracemalloc.get_traced_memory()[1] - 1.15 * stored_bytes < budget
    finally:
        tracemalloc.stop()
    assert learner.status("199")["steps"] == 2
    assert learner.forecast("199")["columns"]["y7"]["median"][0] == pytest.approx(199)
