"""The last steps of a sequence that ends reach as far back as a full window's."""

import numpy as np
import pytest

from bptt_engine import Learner, ModelSpec
from bptt_engine.errors import DataError

ROLES = {"targets": [], "covariates": ["x"], "outcomes": ["y"]}


def new(roles=ROLES, **training):
    return Learner(ModelSpec(**roles, horizon=3, network={"cell": "gru", "hidden_size": 16}, training=training))


def sequences(count, steps, seed=0):
    """Each has one label, at its end: the input of four steps before."""
    inputs = np.random.default_rng(seed).normal(size=(count, steps))
    labels = np.full_like(inputs, np.nan)
    labels[:, -1] = inputs[:, -5]
    names = np.repeat([f"{seed}-{index}" for index in range(count)], steps)
    return {"stream": names, "x": inputs.ravel(), "y": labels.ravel()}


@pytest.mark.parametrize(
    ("steps", "backprop_steps", "reach"),
    [(5, None, 5), (8, None, 8), (9, None, 8), (15, None, 8), (17, None, 8), (17, 20, 17), (25, 20, 20), (33, 11, 11)],
)
def test_the_last_label_reaches_a_whole_pass_back(steps, backprop_steps, reach):
    learner = new(window_steps=8, backprop_steps=backprop_steps, replay=0)
    for seed in range(8):
        learner.observe(None, sequences(4, steps, seed), end_sequence=True)
    assert len(learner.gradients()["by_lag"]) == reach


def test_the_reach_changes_in_the_middle_of_a_sequence():
    learner, inputs = new(window_steps=8, replay=2), np.random.default_rng(0).normal(size=(3, 1200))
    for reach, part in zip((None, 200, 12), inputs, strict=True):
        learner.revise(learner.spec.patched({"training": {"backprop_steps": reach}}))
        learner.observe("s", {"x": part, "y": np.roll(part, 1)})
        assert len(learner.gradients()["by_lag"]) == (reach or 8)
    assert learner.status()["metrics"]["y"]["mae"] < 0.3
    with pytest.raises(DataError, match="only up to 2,048"):
        learner.spec.patched({"training": {"backprop_steps": 4000}})


def test_a_label_sent_after_the_end_reaches_as_far():
    learner = new(window_steps=8, replay=0)
    for seed in range(8):
        columns = sequences(4, 17, seed)
        learner.observe(None, {"stream": columns["stream"], "x": columns["x"]}, end_sequence=True)
        learner.observe(None, {"stream": columns["stream"][16::17], "y": columns["y"][16::17]})
    assert len(learner.gradients()["by_lag"]) == 8


def test_a_cause_just_before_the_last_window_is_learned():
    """However many sequences are open, so few labels call for replay."""
    learner = new(window_steps=8, learning_rate=0.01)
    for seed in range(4):
        learner.observe(None, sequences(800, 9, seed), end_sequence=True)
    learner.observe(None, sequences(64, 9, seed=4), end_sequence=True)
    newest = [learner.scores(f"4-{index}")["columns"]["y"] for index in range(64)]
    errors = [column["expected"][-1] - column["actual"][-1] for column in newest]
    assert np.sqrt(np.mean(np.square(errors))) < 0.4


def test_the_last_window_begins_from_the_true_state_and_learns_no_label_twice():
    """With weights that stand still, each label's loss is what one pass over the whole sequence gives."""
    taught, columns = new(window_steps=8, learning_rate=0.01), sequences(1, 19, seed=99)
    for seed in range(4):
        taught.observe(None, sequences(16, 9, seed), end_sequence=True)
    columns["y"][14] = 5.0
    losses = []
    for training in ({"window_steps": 8}, {"window_steps": 16}):
        learner = new(learning_rate=1e-12, replay=0, **training)
        learner.observe("first", {"x": [0.0], "y": [np.nan]})
        learner.restore(taught.snapshot())
        learner.observe(None, columns, end_sequence=True)
        losses.append([point["loss"] for point in learner.gradients()["history"]])
    assert len(losses[0]) == 2
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


@pytest.mark.parametrize("roles", [ROLES, {"targets": ["x"], "outcomes": ["y"]}], ids=["outcomes", "beside a series"])
@pytest.mark.parametrize("backprop_steps", [None, 12, "auto"])
def test_neither_chunks_nor_a_restart_change_the_result(tmp_path, roles, backprop_steps):
    whole, chunked = (new(roles, window_steps=8, backprop_steps=backprop_steps, replay=2) for _ in range(2))
    for seed, cuts in enumerate([[8], [3, 16, 17], [18], [9, 10]]):
        columns = sequences(1, 19, seed)
        whole.observe(None, columns, end_sequence=True)
        for rows in np.split(np.arange(19), cuts):
            chunked.observe(None, {name: values[rows] for name, values in columns.items()}, end_sequence=rows[-1] == 18)
            chunked.save(tmp_path / "model")
            chunked = Learner.load(tmp_path / "model")
    assert chunked.snapshot() == whole.snapshot()
