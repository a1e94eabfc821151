"""The library's manners."""

import doctest

import numpy as np
import pytest
import torch

import bptt_engine.learner
from bptt_engine import Learner, ModelSpec
from bptt_engine.errors import ConflictError, DataError, NotFoundError


def test_a_learner_answers_before_any_event_and_goes_on(tmp_path):
    learner = Learner()
    assert (learner.status()["status"], learner.status()["updates"]) == ("warming_up", 0)
    assert learner.gradients()["diagnosis"] == "healthy"
    for read in (learner.forecast, learner.scores, learner.status):
        with pytest.raises(NotFoundError, match=r"'north' has had no events. Call observe"):
            read("north")
    with pytest.raises(ConflictError, match=r"Use observe or Learner\.load"):
        learner.restore(b"")
    learner.save(tmp_path / "model")
    for each in (learner, Learner.load(tmp_path / "model")):
        each.observe(None, [{"stream": "a", "y": 1.0}, {"stream": "b", "y": 2.0}])
        assert [each.forecast(name)["columns"]["y"]["median"][0] for name in "ab"] == [1, 2]


@pytest.mark.parametrize(
    ("stream", "data", "reason"),
    [
        (None, {"y": [1.0]}, "No column 'stream' tells the streams apart"),
        ("new", {"y": ["many"]}, "many"),
        ("new", {"y": [np.inf]}, "inf"),
        ("new", {"y": []}, "no rows"),
    ],
)
def test_refused_events_name_their_fault_and_create_nothing(stream, data, reason):
    learner = Learner()
    learner.observe("s", {"y": [1.0, 2.0]})
    with pytest.raises(DataError, match=reason):
        learner.observe(stream, data)
    with pytest.raises(NotFoundError):
        learner.forecast("new")
    assert learner.scores("s")["step"] == [0, 1]


@pytest.mark.parametrize("fields", [{"horizon": 0}, {"horizont": 1}, {"quantiles": [1]}, {"timezone": "Mars"}], ids=str)
def test_a_bad_field_is_named(fields):
    for build in (lambda: ModelSpec(**fields), lambda: Learner(fields)):
        with pytest.raises(ValueError, match=next(iter(fields))):
            build()


def test_the_docstring_examples_run():
    assert tuple(doctest.testmod(bptt_engine.learner)) == (0, 3)


def test_a_deleted_stream_leaves_no_value_and_its_name_starts_afresh(tmp_path):
    learner, secret = Learner(ModelSpec(horizon=2, network={"hidden_size": 4})), 10.123456789
    for name in ("gone", "kept"):
        learner.observe(name, {"y": np.where(np.arange(300) % 3 | (name == "kept"), np.sin(np.arange(300)), secret)})
    learner.save(path := tmp_path / "model")
    assert np.float64(secret).tobytes() in path.read_bytes()
    kept = learner.scores("kept")

    learner.delete("gone")
    learner.save(path)
    assert np.float64(secret).tobytes() not in path.read_bytes()
    for each in (learner, Learner.load(path)):
        with pytest.raises(NotFoundError):
            each.delete("gone")
        each.observe(None, {"stream": ["new", "gone", "third"], "y": [1.0, 2.0, 3.0]})
        assert [each.scores(name)["columns"]["y"]["actual"] for name in ("new", "gone", "third")] == [[1], [2], [3]]
        assert each.scores("kept") == kept


def test_edits_to_the_network_are_saved(tmp_path):
    learner = Learner(ModelSpec(network={"hidden_size": 4}))
    learner.observe("s", {"event": ["a", "b"]})
    learner.status("s")
    torch.nn.init.ones_(learner.network.events.core.layers[0].weight)
    learner.save(tmp_path / "model")
    assert Learner.load(tmp_path / "model").network.events.core.layers[0].weight.eq(1).all()


@pytest.mark.parametrize("fields", [{}, {"targets": ["y"], "categorical": [], "training": {"window_steps": 8}}])
def test_a_revision_is_held_to_what_a_patch_may_change(fields):
    learner = Learner()
    learner.observe("s", {"y": [1.0, 2.0]})
    before = learner.spec
    with pytest.raises(DataError, match="cannot change in a live model"):
        learner.revise(ModelSpec(**fields, learning=False))
    assert learner.spec == before
