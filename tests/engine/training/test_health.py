"""Networks that vanish, explode or are cut short are told so, and sound ones are left in peace."""

import numpy as np
import pytest
import torch

from bptt_engine import Learner, ModelSpec
from bptt_engine.diagnosis import diagnose
from bptt_engine.diagnosis.symptoms import PATIENCE_UPDATES
from bptt_engine.state.report import Report

pytestmark = pytest.mark.usefixtures("rare_audits")

ECHO = {"targets": [], "covariates": ["x"], "outcomes": ["y"]}
WORDS = {"targets": ["y"], "categorical": ["y"]}
NEXT_STEP = {"horizon": 1}
"""It spares the decoder, which is most of an update's cost."""
ELMAN = {"cell": "elman"}


def noise(steps):
    return np.random.default_rng(0).normal(size=steps)


def echo(delay, steps):
    signal = np.sign(noise(steps + delay))
    return {"x": signal[delay:], "y": signal[:-delay]}


def seasonal(steps):
    return {"y": np.sin(np.arange(steps) / 4) + 0.3 * noise(steps)}


def new(roles=None, network=None, **training):
    return Learner(ModelSpec(**(roles or {}), network={"hidden_size": 32, **(network or {})}, training=training))


def diagnoses(learner, columns, looks=10, **options):
    """What a user who kept looking would be told."""
    found = []
    for rows in np.array_split(np.arange(len(columns["y"])), looks):
        learner.observe("s", {name: values[rows] for name, values in columns.items()}, **options)
        found.append(learner.gradients()["diagnosis"])
    return found


@pytest.mark.parametrize(("gain", "expected"), [(0.02, "vanishing"), (0.7, "healthy"), (3.0, "exploding")])
def test_a_network_built_with_a_gain_gets_its_diagnosis(gain, expected):
    learner, columns = new(ECHO, ELMAN, optimizer="sgd", learning_rate=0.004, clip_norm=0.1, replay=0), echo(40, 1500)
    learner.observe("first", {name: values[:1] for name, values in columns.items()})
    (network,) = learner.network.values()
    layer = network.core.layers[0]
    (gate,) = layer.gates(layer.weight.data)
    gate.input.mul_(1e-3)
    torch.nn.init.orthogonal_(gate.hidden, gain, torch.Generator().manual_seed(0))
    assert diagnoses(learner, columns)[-1] == expected


@pytest.mark.parametrize(
    ("roles", "network", "training", "columns", "expected"),
    [
        ({}, {}, {"learning_rate": 3}, seasonal(1000), "exploding"),
        ({}, {}, {"optimizer": "sgd", "learning_rate": 10}, seasonal(4000), "exploding"),
        (ECHO, ELMAN, {"learning_rate": 1}, echo(3, 2000), "exploding"),
        (ECHO, {"cell": "reservoir"}, {"learning_rate": 10}, echo(3, 2000), "exploding"),
        (ECHO, ELMAN, {"window_steps": 128}, echo(100, 36_000), "vanishing"),
        (ECHO, {}, {"window_steps": 4}, echo(16, 1600), "window_too_short"),
        (ECHO, {"cell": "lru", "hidden_size": 64}, {"window_steps": 4}, echo(40, 2400), "window_too_short"),
        (ECHO, {}, {}, echo(100, 12_000), "window_too_short"),
    ],
)
def test_a_poor_choice_in_the_spec_gets_its_diagnosis(roles, network, training, columns, expected):
    assert diagnoses(new(roles, network, **training), columns)[-2:] == [expected] * 2


SOUND = {
    "seasonal": ({}, {}, {}, seasonal(13_000)),
    "white noise": (NEXT_STEP, {}, {"replay": 1}, {"y": noise(13_000)}),
    "a constant outcome": (ECHO, {}, {}, {"x": noise(8000), "y": np.full(8000, 7.0)}),
    "a noisy outcome": (ECHO, {}, {}, {"x": noise(8000), "y": noise(8000) + noise(8000)[::-1]}),
    "random walk": (NEXT_STEP, {}, {"replay": 1}, {"y": noise(13_000).cumsum()}),
    "rare spikes": (NEXT_STEP, {}, {"replay": 1}, {"y": np.where(noise(14_000) > 2.5, 1e4, 0.0)}),
    "nothing to remember": (NEXT_STEP, ELMAN, {"replay": 0}, {"y": noise(13_000)}),
    "random labels": (WORDS, {}, {}, {"y": np.abs(noise(8000)).astype(int).astype(str)}),
    "a short delay": (ECHO, ELMAN, {}, echo(3, 8000)),
    "a rare outcome": (
        ECHO | {"categorical": ["y"]},
        {},
        {},
        {"x": noise(8000), "y": (noise(8000) > 2.5).astype(str)},
    ),
    "a long delay under rtrl": (ECHO, {"cell": "lru"}, {"method": "rtrl", "window_steps": 4}, echo(12, 2000)),
}


@pytest.mark.parametrize("case", SOUND)
def test_a_sound_model_is_never_told_otherwise(case):
    roles, network, training, columns = SOUND[case]
    learner = new(roles, network, **training)
    assert set(diagnoses(learner, columns)) == {"healthy"}
    assert learner.status()["updates"] > PATIENCE_UPDATES


def test_a_delay_learned_at_the_edge_of_the_window_is_healthy():
    learner = new(ECHO, ELMAN, window_steps=4)
    assert diagnoses(learner, echo(3, 2000))[-1] == "healthy"
    assert np.argmax(learner.gradients()["by_lag"]) == 3


def test_sequences_that_fit_in_a_window_are_not_cut_short():
    learner = new(ECHO, window_steps=4)
    assert set(diagnoses(learner, echo(16, 1000), looks=250, end_sequence=True)) == {"healthy", "not_learning"}


def test_an_outcome_known_only_midway_is_profiled():
    learner, columns = new(ECHO, method="full", replay=0), echo(3, 500)
    columns["y"] = np.where(np.arange(500) % 50 == 20, columns["y"], np.nan)
    diagnoses(learner, columns, end_sequence=True)
    assert len(learner.gradients()["by_lag"]) == 21


def test_restoring_a_snapshot_ends_the_alarm():
    learner = new(NEXT_STEP)
    diagnoses(learner, seasonal(500))
    sound, spec = learner.snapshot(), learner.spec
    learner.revise(spec.patched({"training": {"learning_rate": 3}}))
    assert diagnoses(learner, seasonal(1500))[-1] == "exploding"
    learner.revise(spec)
    learner.restore(sound)
    assert set(diagnoses(learner, seasonal(1000))) == {"healthy"}


def test_gradients_too_large_for_floats_are_exploding():
    report = Report()
    report.note_update(norm=0.5, loss=1.0, clip_norm=1.0)
    report.note_overflow()
    assert diagnose(report, ModelSpec()).diagnosis == "healthy"
    for _ in range(5):
        report.note_overflow()
    assert diagnose(report, ModelSpec()).diagnosis == "exploding"
