"""Every method, cell, optimizer and readout keeps the learner's promises."""

from itertools import cycle, pairwise

import numpy as np
import pytest
import torch

from bptt_engine import Learner, ModelSpec
from bptt_engine.errors import DataError
from bptt_engine.state.layout import REPORT_FILE
from bptt_engine.state.report import Report
from bptt_engine.state.snapshot import Snapshot
from bptt_engine.training import replay

ROLES = {
    "numbers": {"targets": ["load", "heat"], "covariates": ["shift"], "categorical": ["shift"]},
    "categories": {"targets": ["event"], "categorical": ["event"]},
    "outcomes": {"targets": [], "covariates": ["heat"], "outcomes": ["cost", "fault"], "categorical": ["fault"]},
    "mixed": {
        "targets": ["load", "event"],
        "covariates": ["heat"],
        "outcomes": ["cost"],
        "categorical": ["event"],
    },
}
RECIPES = {
    "lstm": ({}, {}),
    "gru-mealy": ({"cell": "gru", "readout": "mealy"}, {"replay": 2}),
    "reservoir": ({"cell": "reservoir", "readout": "mealy"}, {"replay": 0}),
    "two-layers-sgd": ({"cell": "elman", "layers": 2}, {"optimizer": "sgd", "learning_rate": 0.03, "replay": 1}),
    "overlap": ({"cell": "lru"}, {"backprop_steps": 37, "replay": 2}),
    "adaptive": ({}, {"backprop_steps": "auto", "replay": 2}),
    "recompute": ({}, {"backprop_steps": 24, "recompute_steps": 11, "replay": 2}),
    "rtrl-elman": ({"cell": "elman", "readout": "mealy"}, {"method": "rtrl"}),
    "rtrl-lru": ({"cell": "lru"}, {"method": "rtrl"}),
    "full": ({}, {"method": "full", "recompute_steps": 50, "replay": 2}),
    "rprop": ({"cell": "gru"}, {"method": "full", "optimizer": "rprop", "replay": 2}),
    "lbfgs": ({"cell": "elman"}, {"method": "full", "optimizer": "lbfgs", "replay": 0}),
}
ENDS = (75, 76, 150, 190)
STEPS = 210


def spec_of(roles, network, training):
    return ModelSpec(
        **ROLES[roles],
        interval="event",
        horizon=3,
        network={"hidden_size": 8, **network},
        training={"window_steps": 16, "max_sequence_steps": 120, **training},
    )


def table():
    """Numbers with holes, and labels that keep coming until embeddings and readouts have grown twice."""
    rng, steps = np.random.default_rng(0), np.arange(STEPS)
    heat = np.where(rng.random(STEPS) < 0.05, np.nan, rng.normal(size=STEPS))
    labels = [[f"label {number}" for number in rng.integers(0, 2 + steps // 3)] for _ in range(3)]
    return {
        "load": 50 + 10 * np.sin(steps / 2) + rng.normal(size=STEPS),
        "heat": heat,
        "cost": np.where(rng.random(STEPS) < 0.5, np.nan, np.roll(heat, 2)),
        **dict(zip(("shift", "event", "fault"), labels, strict=True)),
    }


def send(learner, start, stop):
    columns = {name: values[start:stop] for name, values in TABLE.items() if name in learner.spec.columns}
    learner.observe("s", columns, end_sequence=stop in ENDS)


def outcome(learner):
    return learner.scores("s"), learner.forecast("s"), learner.snapshot(), learner.gradients()["history"]


def weights(learner):
    return torch.nn.utils.parameters_to_vector(learner.network.parameters()).detach().numpy()


def lanes_skipped(learner, folder):
    learner.save(folder / "model")
    return Report.decode(Snapshot.unpack((folder / "model").read_bytes()).files[REPORT_FILE]).lanes_skipped


TABLE = table()


# Mixed roles have both networks. Each of the others meets a recipe that truncates, and one that does not.
@pytest.mark.parametrize(
    ("recipe", "roles"),
    [
        *((recipe, "mixed") for recipe in RECIPES),
        *zip(
            ["lstm", "gru-mealy", "adaptive", "full", "rtrl-elman", "lbfgs"],
            cycle(["categories", "numbers", "outcomes"]),
        ),
    ],
)
def test_chunks_restarts_and_evictions_change_no_bit(recipe, roles, tmp_path):
    spec = spec_of(roles, *RECIPES[recipe])
    whole = Learner(spec)
    for start, stop in pairwise((0, *ENDS, STEPS)):
        send(whole, start, stop)

    chunked = Learner(spec, cache_bytes=1)
    edges = sorted({0, 1, 16, 19, 20, 53, 107, 108, 141, 173, *ENDS, STEPS})
    for (start, stop), restart in zip(pairwise(edges), cycle([False, True, False]), strict=False):
        send(chunked, start, stop)
        # Another stream takes the cache's one row. An empty sequence teaches nothing.
        chunked.observe("other", {}, end_sequence=True)
        if restart:
            chunked.save(tmp_path / "model")
            chunked = Learner.load(tmp_path / "model", cache_bytes=1)

    assert whole.status()["updates"] >= 3
    assert lanes_skipped(whole, tmp_path) == 0
    assert outcome(chunked) == outcome(whole)


@pytest.mark.parametrize("recipe", ["gru-mealy", "overlap", "adaptive", "rtrl-lru", "full", "rprop"])
def test_restarts_change_no_bit_among_uneven_streams_with_a_pause_in_learning(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(replay, "POOL_BYTES", 1)  # So that the pool comes round.
    spec, found = spec_of("mixed", *RECIPES[recipe]), []
    streams = np.random.default_rng(0).choice(["s", "t", "u"], STEPS, p=[0.6, 0.3, 0.1])
    for restarts in (False, True):
        learner = Learner(spec)
        for turn in range(8):
            part = np.s_[turn % 4 * 50 : turn % 4 * 50 + 50]
            learner.revise(spec.patched({"learning": turn != 3}))
            columns = {name: TABLE[name][part] for name in spec.columns}
            learner.observe(None, columns | {"stream": streams[part]}, end_sequence=turn in (1, 4, 6))
            if restarts:
                learner.save(tmp_path / "model")
                learner = Learner.load(tmp_path / "model", cache_bytes=1)
        found.append(outcome(learner))
        assert lanes_skipped(learner, tmp_path) == 0
    assert found[0] == found[1]


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize("change", [{"learning_rate": 0.03}, {"momentum": 0.0}, {"clip_norm": 1e-3}], ids=str)
def test_a_live_change_acts_and_outlasts_a_restart(optimizer, change, tmp_path):
    spec = spec_of("outcomes", {}, {"optimizer": optimizer, "replay": 0})
    plain, changed = Learner(spec), Learner(spec)
    for learner in (plain, changed):
        send(learner, 0, 48)
    changed.revise(spec.patched({"training": change}))
    changed.save(tmp_path / "model")
    restarted = Learner.load(tmp_path / "model")
    for learner in (plain, changed, restarted):
        send(learner, 48, 64)
    assert not np.allclose(weights(changed), weights(plain), rtol=0, atol=1e-6)
    np.testing.assert_array_equal(weights(restarted), weights(changed))


def test_a_step_of_sgd_is_in_proportion_to_the_live_learning_rate():
    spec, moves = spec_of("numbers", {}, {"optimizer": "sgd", "learning_rate": 0.1, "replay": 0}), []
    for rate in (0.1, 0.5):
        learner = Learner(spec)
        send(learner, 0, 48)
        before = learner.network["series"].head.weight.detach().clone()
        learner.revise(spec.patched({"training": {"learning_rate": rate}}))
        send(learner, 48, 64)
        moves.append((learner.network["series"].head.weight.detach() - before).numpy())
    assert np.abs(moves[0]).max() > 1e-3
    np.testing.assert_allclose(moves[1], 5 * moves[0], atol=1e-6)


@pytest.mark.parametrize("optimizer", ["rprop", "lbfgs"])
@pytest.mark.parametrize("setting", ["learning_rate", "momentum"])
def test_a_live_change_that_could_not_act_is_refused(optimizer, setting):
    spec = spec_of("outcomes", {}, {"method": "full", "optimizer": optimizer})
    with pytest.raises(DataError, match=f"{optimizer} chooses its own steps"):
        spec.patched({"training": {setting: 0.5}})


@pytest.mark.parametrize(
    ("network", "training", "reason"),
    [
        ({}, {"optimizer": "rprop"}, "set method to 'full'"),
        ({"cell": "lru"}, {"method": "rtrl", "optimizer": "lbfgs"}, "set method to 'full'"),
        ({}, {"method": "full", "backprop_steps": 64}, "does not truncate"),
        ({"cell": "lru"}, {"method": "rtrl", "backprop_steps": "auto"}, "does not truncate"),
        ({}, {"window_steps": 32, "backprop_steps": 8}, "cannot be shorter than window_steps"),
        ({"cell": "lru"}, {"method": "rtrl", "recompute_steps": 8}, "leave recompute_steps out"),
        ({"cell": "lru"}, {"method": "rtrl", "replay": 4}, "leave replay out"),
        ({"cell": "lstm"}, {"method": "rtrl"}, "one elman or lru layer"),
        ({"cell": "lru", "layers": 2}, {"method": "rtrl"}, "one elman or lru layer"),
        ({"cell": "elman", "hidden_size": 65}, {"method": "rtrl"}, "fourth power"),
        ({"cell": "reservoir"}, {"backprop_steps": 64}, "no gradient passes through a reservoir"),
        ({"hidden_size": 1024, "layers": 4}, {"method": "full", "max_sequence_steps": 100_000}, "gigabytes"),
    ],
)
def test_a_senseless_combination_is_refused_with_its_reason(network, training, reason):
    with pytest.raises(DataError, match=reason):
        ModelSpec.parse({"network": network, "training": training})


@pytest.mark.parametrize("roles", ROLES)
def test_a_sequence_past_the_limit_is_refused_and_loses_nothing(roles):
    learner = Learner(spec_of(roles, {}, {"method": "full", "max_sequence_steps": ENDS[0], "replay": 0}))
    send(learner, 0, 70)
    with pytest.raises(DataError, match=r"would have 76 steps.*max_sequence_steps \(75\).*end_sequence"):
        send(learner, 70, 76)
    assert learner.status()["updates"] == 0

    send(learner, 70, 75)
    assert learner.status()["updates"] == len(learner.network)
    assert learner.status()["steps_trained"] == 75 + learner.spec.ends_take_a_step


@pytest.mark.parametrize("roles", ROLES)
def test_a_window_of_one_step_still_teaches_the_recurrent_layer(roles):
    learner = Learner(spec_of(roles, {}, {"window_steps": 1, "replay": 0}))
    send(learner, 0, 40)
    by_layer = learner.gradients()["by_layer"]
    assert min(norm for layer, norm in by_layer.items() if layer.endswith("recurrent0")) > 0


def test_only_the_readout_of_a_reservoir_learns():
    learner = Learner(spec_of("categories", {"cell": "reservoir"}, {}))
    core = learner.network["events"].core
    before = core.layers[0].weight.clone()
    send(learner, 0, 70)
    assert learner.network["events"].core.layers[0].weight.equal(before)
    assert list(learner.gradients()["by_layer"]) == ["events.head"]


def test_full_bptt_finds_seasons_as_the_other_methods_do():
    learner = Learner(ModelSpec(horizon=3, training={"method": "full", "replay": 0}))
    learner.observe("s", {"load": np.sin(np.arange(400) * 2 * np.pi / 17)}, end_sequence=True)
    assert 17 in learner.status("s")["seasons"]
