"""A live model gains covariates, or another horizon, and keeps its streams and what it has learned."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bptt_engine import Learner, ModelSpec, migrations
from bptt_engine.errors import DataError
from bptt_engine.events import Events
from bptt_engine.migrations import widening
from bptt_engine.results import Results
from bptt_engine.state import storage
from tests.engine.driver import Driver

STEPS = 260
RANDOM = np.random.default_rng(0)
TABLE = {
    "time": 1_704_067_200 + 3600 * np.arange(STEPS),
    **dict(zip(("y", "x", "new", "cost"), RANDOM.normal(size=(4, STEPS)), strict=True)),
    **{name: RANDOM.choice(["a", "b", "c"], STEPS) for name in ("event", "shift", "mode")},
}
MODELS = {
    "lone": {"targets": ["y"]},
    "sums": {"targets": ["y"], "covariates": ["x"], "aggregate": "sum", "interval": "2h"},
    "mixed": {"targets": ["y", "event"], "covariates": ["x", "shift"], "outcomes": ["cost"]},
    "mealy": {"targets": ["event"], "network": {"cell": "gru", "readout": "mealy", "layers": 2}},
    "rtrl": {"targets": [], "covariates": ["x"], "outcomes": ["cost"], "network": {"cell": "lru"}},
}


def trained(name, **options):
    fields = MODELS[name]
    training = {"method": "rtrl"} if name == "rtrl" else {"replay": 1}
    network = {"hidden_size": 6, **fields.get("network", {})}
    learner = Learner(ModelSpec(**fields | {"horizon": 3, "network": network, "training": training}), **options)
    send(learner, "long", 0, 201)
    send(learner, "short", 0, 3)
    return learner


def send(learner, stream, start, stop, without=()):
    names = [name for name in ("time", *learner.spec.columns) if name not in without]
    learner.observe(stream, {name: TABLE[name][start:stop] for name in names})


def with_more_columns(spec):
    return spec.patched({"covariates": ["mode", "new", *spec.covariates], "categorical": [*spec.categorical, "mode"]})


@pytest.mark.parametrize("name", MODELS)
def test_new_covariates_change_nothing_until_they_are_learned(name, tmp_path):
    plain, widened = trained(name), trained(name)
    before = widened.snapshot()
    widened.revise(with_more_columns(widened.spec))
    widened.save(tmp_path / "model")
    widened = Learner.load(tmp_path / "model")
    for stream in ("long", "short"):
        found, then = widened.scores(stream), plain.scores(stream)
        for column in ("new", "mode"):
            assert set(found["columns"].pop(column)["actual"]) == {None}
        assert found == then and widened.status(stream) == plain.status(stream)
    assert widened.status() == plain.status()

    for learner in (plain, widened):
        learner.revise(learner.spec.patched({"learning": False}))
        send(learner, "long", 201, 230)
    np.testing.assert_allclose(*(each.scores("long")["surprise"][-10:] for each in (plain, widened)), atol=0.01)

    widened.revise(widened.spec.patched({"learning": True}))
    widened.restore(before)
    send(widened, "short", 3, STEPS)
    assert widened.status()["updates"] > plain.status()["updates"]
    assert widened.scores("short")["columns"]["mode"]["actual"][-1] in "abc"


@pytest.mark.parametrize("fields", [{"targets": ["y"]}, {"targets": [], "covariates": ["x"], "outcomes": ["y"]}])
def test_a_covariate_that_was_added_is_learned(fields):
    learner, (x, new) = Learner(ModelSpec(**fields, horizon=1)), RANDOM.normal(size=(2, 2000))
    columns = {"x": x, "new": new, "y": np.roll(new, 1)}
    learner.observe("s", {name: columns[name][:200] for name in learner.spec.columns})
    learner.revise(learner.spec.patched({"covariates": [*learner.spec.covariates, "new"]}))
    learner.observe("s", {name: columns[name][200:] for name in learner.spec.columns})
    assert np.std(learner.scores("s", 1800)["columns"]["y"]["expected"] - columns["y"][1800:]) < 0.35


@settings(max_examples=10)
@given(lengths=st.lists(st.integers(0, 40), min_size=1, max_size=30), crash_after=st.integers(0, 5))
def test_streams_move_in_place_whatever_their_files_and_wherever_a_crash_falls(lengths, crash_after):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "RECORD_FILE_BYTES", 4000)
        patch.setattr(widening, "STEPS_AT_ONCE", 3 * 4096)
        driver, slots = Driver(learning=False), np.arange(len(lengths))
        values = np.arange(sum(lengths), dtype=float)[:, None]
        driver.engine.process(slots, Events(np.array(lengths), np.zeros(len(slots), bool), values))
        driver.commit()
        then = [(driver.results.scores(slot), driver.results.forecast(slot)) for slot in slots.tolist()]

        spec = driver.spec.patched({"covariates": ["a", "b", "c"]})
        for most in (crash_after, 1000):
            for _, changes in zip(range(most), migrations.migrate(spec, driver.storage, len(slots)), strict=False):
                driver.storage.apply(changes)
        results = Results(spec, driver.storage)
        for slot, (scores, forecast) in enumerate(then):
            assert results.scores(slot)["columns"]["y"] == scores["columns"]["y"]
            assert results.forecast(slot) == forecast

        driver.spec = spec
        driver.restart()
        driver.engine.drop(slots)
        driver.commit()
        assert driver.stream_files() == {}


def test_the_horizon_and_quantiles_change_at_once_and_learning_goes_on():
    learner, cycle = Learner(ModelSpec(horizon=2, seasons=[12])), 5 + np.sin(np.arange(700) * np.pi / 6)
    learner.observe("s", {"y": cycle[:300]})
    for horizon, sent in ((100, 300), (1, 500)):
        updates = learner.status()["updates"]
        learner.revise(learner.spec.patched({"horizon": horizon, "quantiles": [0.025, 0.975]}))
        column = learner.forecast("s")["columns"]["y"]
        assert list(column["quantiles"]) == ["0.025", "0.975"]
        np.testing.assert_allclose(column["median"], cycle[sent : sent + horizon], atol=0.1)
        learner.observe("s", {"y": cycle[sent : sent + 200]})
        assert learner.status()["updates"] > updates
    assert learner.status()["steps_trained"] == 672


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"covariates": ["new"]}, "not lose any: list 'x' too"),
        ({"categorical": ["x"]}, "'x' cannot change its kind"),
        ({"covariates": ["x", "y"]}, "'y' is named twice"),
        ({"future_covariates": ["price"]}, "need steps that have times"),
        ({"holidays": "XX"}, "no holidays are known|need steps that have times"),
        ({"targets": ["y", "z"]}, "'targets' cannot change"),
    ],
)
def test_a_change_that_cannot_be_made_is_refused(changes, reason):
    spec = ModelSpec(targets=["y"], covariates=["x"], categorical=[], interval="event")
    with pytest.raises(DataError, match=reason):
        spec.patched(changes)


def test_an_event_network_with_a_core_of_your_own_cannot_gain_inputs_and_stays_as_it_was():
    learner = trained("mixed", core=torch.nn.GRU)
    scores = learner.scores("long")
    with pytest.raises(DataError, match="cannot gain the inputs"):
        learner.revise(with_more_columns(learner.spec))
    assert learner.scores("long") == scores
