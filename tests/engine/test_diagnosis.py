"""The diagnosis names the true cause, and a user who does as it says gets a better model."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from bptt_engine import Learner, ModelSpec
from bptt_engine.diagnosis import diagnose
from bptt_engine.errors import DataError
from bptt_engine.spec import BUILT_IN_CELLS
from bptt_engine.state.report import Report, Trial
from tests.engine.problems import Adding, DelayedXor, EmbeddedReber, advised_change, follow

OUTCOME = {"targets": [], "covariates": ["x"], "outcomes": ["y"]}
NOISE = np.random.default_rng(0).normal(size=9000)


@pytest.mark.parametrize(
    ("problem", "cell", "training", "batches", "expected"),
    [
        (Adding(64), "elman", {}, 64, "window_too_short"),
        (DelayedXor(24), "reservoir", {}, 56, "not_learning"),
        (DelayedXor(40), "lstm", {}, 56, "vanishing"),
        (DelayedXor(12), "lru", {"learning_rate": 1e-6}, 32, "not_learning"),
        (EmbeddedReber(), "gru", {"window_steps": 2}, 40, "window_too_short"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_following_the_advice_halves_the_error(problem, cell, training, batches, expected):
    chosen = {"network": {"cell": cell}, "training": training}
    learner = problem.learner(chosen)
    before = problem.train(learner, batches)
    assert learner.gradients()["diagnosis"] == expected
    advised = follow(problem, learner, chosen)
    assert problem.train(advised, batches, seed=1) < before / 2
    assert advised.gradients()["diagnosis"] == "healthy"


def told(columns, roles=OUTCOME, **fields):
    learner = Learner(ModelSpec(**roles, network={"hidden_size": 8}, **fields))
    learner.observe("s", columns)
    found = learner.gradients()
    return found["diagnosis"], found["advice"]


def test_a_tiny_rate_is_blamed_rather_than_the_window():
    diagnosis, advice = told({"x": NOISE, "y": np.roll(NOISE, 2)}, training={"learning_rate": 1e-6})
    assert diagnosis == "not_learning"
    assert (
        "learning_rate of 1e-06" in advice and 'PATCH the model with {"training": {"learning_rate": 0.003}}' in advice
    )


def test_a_tiny_clip_norm_is_blamed_under_sgd():
    training = {"optimizer": "sgd", "learning_rate": 0.03, "clip_norm": 1e-6}
    diagnosis, advice = told({"x": NOISE, "y": NOISE}, training=training)
    assert (diagnosis, advised_change(advice)) == ("not_learning", {"training": {"clip_norm": 1.0}})


def test_inputs_that_never_change_are_blamed():
    diagnosis, advice = told({"x": np.ones(len(NOISE)), "y": NOISE})
    assert diagnosis == "not_learning" and "No input has ever changed" in advice


def test_the_constant_is_the_best_one():
    labels = np.where(NOISE > 1, "rare", "usual")
    learner = Learner(ModelSpec(**OUTCOME, categorical=["y"], network={"hidden_size": 8}, training={"replay": 0}))
    learner.observe("s", {"x": NOISE, "y": labels})
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    constant_loss = float(learner.gradients()["advice"].split("constant's is ")[1].split(". ")[0])
    assert constant_loss == pytest.approx(-shares @ np.log(shares), rel=0.1)


@pytest.mark.parametrize(
    ("columns", "roles", "fields", "expected", "words"),
    [
        ({"y": NOISE[:200]}, {}, {"learning": False}, "healthy", '{"learning": true}'),
        ({"y": np.ones(200)}, {}, {}, "healthy", "constant"),
        ({"y": NOISE[:200]}, {}, {"training": {"method": "full"}}, "healthy", "end_sequence=true"),
        ({"y": NOISE[:55]}, {}, {}, "healthy", "has 56 steps"),
        ({"x": NOISE[:960], "y": np.full(960, np.nan)}, OUTCOME, {}, "not_learning", "960 steps so far had a label"),
    ],
    ids=["frozen", "constant", "full", "young", "unlabelled"],
)
def test_a_model_without_updates_is_told_why(columns, roles, fields, expected, words):
    diagnosis, advice = told(columns, roles, **fields)
    assert diagnosis == expected and words in advice


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    cell=st.sampled_from(BUILT_IN_CELLS),
    method=st.sampled_from(["truncated", "truncated", "full", "rtrl"]),
    optimizer=st.sampled_from(["adamw", "adamw", "sgd", "rprop"]),
    rate=st.sampled_from([1e-6, 0.003, 0.03, 1.0]),
    window=st.sampled_from([2, 32, 1024]),
    fading=st.sampled_from([0.01, 0.7, 1.0, 1.5]),
    loss=st.sampled_from([0.1, 0.5, 1.0, 9.0]),
    longest_sequence=st.sampled_from([0, 20, 100, 10**6]),
)
def test_any_advised_change_is_accepted_and_is_a_change(
    cell, method, optimizer, rate, window, fading, loss, longest_sequence
):
    training = {"method": method, "optimizer": optimizer, "learning_rate": rate, "window_steps": window}
    try:
        spec = ModelSpec.parse(OUTCOME | {"network": {"cell": cell}, "training": training})
    except DataError:
        assume(False)
    trial = Trial(rate, 999, updates=999, labels=999, loss=loss, constant_loss=1, inputs_vary=True)
    profile = {"by_lag": [fading**lag for lag in range(32)], "profiled_losses": [loss, 1.0], "share_cut": 1.0}
    report = Report(updates=999, maturity=999, trial=trial, longest_sequence=longest_sequence, **profile)
    diagnosis, advice = diagnose(report, spec)
    assert diagnosis != "healthy" or loss < 1
    if change := advised_change(advice):
        fields = spec.model_dump()
        assert ModelSpec.parse(fields | {section: fields[section] | change[section] for section in change}) != spec
        if "PATCH" in advice:
            assert spec.patched(change) != spec
