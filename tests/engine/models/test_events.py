"""Categorical targets and outcomes."""

import numpy as np
import pytest
import safetensors.numpy

from bptt_engine import Learner, ModelSpec
from bptt_engine.errors import DataError
from bptt_engine.spec import MAX_CATEGORIES

pytestmark = pytest.mark.filterwarnings("error")


def following(learner, stream):
    return {choice["value"]: choice["probability"] for choice in learner.forecast(stream)["columns"]["event"]["next"]}


@pytest.fixture(scope="module", params=["moore", "mealy"])
def shop(request):
    learner, random = Learner(ModelSpec(network={"readout": request.param})), np.random.default_rng(0)
    for turn in range(150):
        visits = [["login", "browse", "pay" if random.random() < 0.75 else "leave"] for _ in range(16)]
        names = np.repeat([f"visit {turn} {number}" for number in range(16)], 3)
        learner.observe(None, {"stream": names, "event": np.ravel(visits)}, end_sequence=True)
    return learner


def test_next_events_get_their_probabilities_and_so_does_the_end(shop):
    shop.observe("new", {"event": ["login"]})
    assert following(shop, "new")["browse"] > 0.97
    shop.observe("new", {"event": ["browse"]})
    choices = following(shop, "new")
    assert (choices["pay"], choices["leave"]) == pytest.approx((0.75, 0.25), abs=0.05)
    assert sum(choices.values()) == pytest.approx(1, abs=1e-4)
    shop.observe("new", {"event": ["leave"]})
    assert following(shop, "new")[None] > 0.97
    assert shop.scores("new")["surprise"][2] == pytest.approx(-np.log(choices["leave"]), abs=0.002)


def test_after_an_end_the_forecast_is_of_a_new_sequences_first_event(shop):
    shop.revise(shop.spec.patched({"learning": False}))
    shop.observe("again", {"event": ["login", "browse", "pay"]}, end_sequence=True)
    opening = following(shop, "again")
    shop.observe("again", {"event": ["login"]})
    shop.revise(shop.spec.patched({"learning": True}))
    assert opening["login"] > 0.97
    assert shop.scores("again")["surprise"][4] == pytest.approx(-np.log(opening["login"]), abs=0.002)


def test_ending_too_soon_is_a_surprise(shop):
    shop.observe("short", {"event": ["login"]}, end_sequence=True)
    scores = shop.scores("short")
    assert (scores["columns"]["event"]["actual"], scores["columns"]["event"]["expected"]) == (
        ["login", None],
        ["login", "browse"],
    )
    assert scores["surprise"][1] > 4


@pytest.mark.parametrize("readout", ["moore", "mealy"])
def test_the_time_between_events_is_read_and_predicted(readout):
    """An answer is late if its question took long to come, and late ones come after an hour."""
    learner, random = Learner(ModelSpec(time_column="time", network={"readout": readout})), np.random.default_rng(0)
    slow = random.random(1500) < 0.5
    gaps = np.column_stack([np.where(slow, 50, 5) * random.uniform(1, 2, 1500), np.where(slow, 3600, 1)])
    events = np.column_stack([["ask"] * 1500, np.where(slow, "late", "prompt")])
    learner.observe("s", {"time": 1.7e9 + gaps.cumsum()[:-1], "event": events.ravel()[:-1]})
    assert learner.status()["metrics"]["event"]["accuracy"] > 0.97
    assert learner.forecast("s")["next_event"]["seconds"] == pytest.approx(gaps[-1, 1], rel=0.25)
    learner.revise(learner.spec.patched({"covariates": ["load"]}))
    learner.observe("t", {"time": 1.7e9 + np.array([0, 1, 71]), "event": ["ask", "prompt", "ask"]})
    assert following(learner, "t")["late"] > 0.8
    learner.observe("t", {"time": [1.7e9 + 3671], "event": ["late"]}, end_sequence=True)
    assert learner.forecast("t")["next_event"] is None


@pytest.mark.parametrize(
    "fields",
    [
        {"network": {"cell": "reservoir"}},
        {"network": {"cell": "lru"}, "training": {"method": "rtrl", "window_steps": 8}},
        {"network": {"cell": "elman"}, "training": {"window_steps": 8, "backprop_steps": 9, "replay": 0}},
    ],
    ids=["reservoir", "rtrl", "overlap"],
)
def test_every_method_remembers_the_time_between_events(fields):
    gaps = np.random.default_rng(0).choice([60, 7200], 2500)
    learner = Learner(ModelSpec(targets=[], covariates=["x"], outcomes=["y"], interval="event", **fields))
    learner.observe("s", {"time": 1.7e9 + gaps.cumsum(), "x": np.ones(2500), "y": np.roll(gaps, 2) // 7200})
    assert learner.status()["metrics"]["y"]["mae"] < 0.2


def test_the_vocabulary_grows_without_forgetting():
    learner = Learner()
    learner.observe("s", {"event": list("abc") * 200})
    learner.observe("t", {"event": [f"new {number}" for number in range(64)]})
    learner.observe("s", {"event": list("abc") * 4})
    assert learner.scores("s", 600)["columns"]["event"]["expected"] == list("abc") * 4
    learner.observe("t", {"event": ["new 7", "new 40"] * 600})
    assert following(learner, "t")["new 7"] > 0.9


def test_categories_past_the_cap_share_a_bucket():
    learner = Learner(ModelSpec(categorical=["event"], network={"hidden_size": 4}, training={"replay": 0}))
    learner.observe("s", {"event": [f"id {number}" for number in range(MAX_CATEGORIES + 100)]})
    learner.observe("s", {"event": ["id 0"]})
    actual = learner.scores("s", MAX_CATEGORIES - 1)["columns"]["event"]["actual"]
    assert actual == [f"id {MAX_CATEGORIES - 1}", *["(other)"] * 100, "id 0"]
    assert len(following(learner, "s")) == 16


def weights_of(learner):
    tensors = safetensors.numpy.load(learner.snapshot())
    return {
        name: tensor.tobytes() for name, tensor in tensors.items() if not name.startswith(("files/", "spec", "sha"))
    }


def test_learning_can_pause_and_resume():
    learner = Learner()
    learner.observe("s", {"event": list("ab") * 160})
    weights, trained = weights_of(learner), learner.status()["steps_trained"]
    learner.revise(learner.spec.patched({"learning": False}))
    learner.observe("s", {"event": list("axy") * 128})
    assert (weights_of(learner), learner.status()["steps_trained"]) == (weights, trained)
    assert learner.scores("s", 701)["columns"]["event"]["actual"] == list("axy")
    assert learner.scores("s", 702)["surprise"][0] > 3

    learner.revise(learner.spec.patched({"learning": True}))
    learner.observe("s", {"event": list("axy") * 384})
    assert learner.status()["steps_trained"] == trained + 1152
    assert learner.scores("s", 1853)["columns"]["event"]["expected"] == list("axy")


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_outcomes_known_only_at_the_end_are_predicted(scale):
    spec = ModelSpec(targets=[], covariates=["wear"], outcomes=["life", "grade"], categorical=["grade"])
    learner, random = Learner(spec), np.random.default_rng(0)
    for _ in range(100):
        wear = random.normal(size=(16, 5))
        life, grade = np.full((16, 5), np.nan), np.full((16, 5), None)
        life[:, -1], grade[:, -1] = 100 + 10 * wear.sum(axis=1), np.where(wear[:, 1] > 0, "worn", "good")
        columns = {"wear": wear.ravel() * scale, "life": life.ravel() * scale, "grade": grade.ravel().tolist()}
        learner.observe(None, {"stream": np.repeat(np.arange(16), 5), **columns}, end_sequence=True)
    last = [learner.scores(str(stream), 499)["columns"] for stream in range(16)]
    assert np.abs([cells["life"]["expected"][0] / scale for cells in last] - life[:, -1]).mean() < 3
    assert np.mean([cells["grade"]["expected"][0] for cells in last] == grade[:, -1]) > 0.9


def test_a_wild_outcome_or_covariate_spoils_nothing():
    heat = np.random.default_rng(0).normal(size=1500)
    table = {"heat": heat.copy(), "cost": 1e-3 * heat}
    table["heat"][[0, 400]], table["cost"][[1, 500]] = 1.79e308, -1.79e308
    learner = Learner(ModelSpec(targets=[], covariates=["heat"], outcomes=["cost"]))
    learner.observe("s", table)
    assert np.abs(learner.scores("s", 1400)["columns"]["cost"]["expected"] - table["cost"][1400:]).mean() < 1e-4
    assert learner._report.lanes_skipped == 0


def test_a_restore_keeps_later_labels_and_refuses_other_numbering(tmp_path):
    learner, other = Learner(), Learner()
    for each, labels in ((learner, "ab"), (other, "ba")):
        each.observe("s", {"event": list(labels) * 160})
        each.save(tmp_path / labels)
    learner.observe("t", {"event": [f"new {number}" for number in range(64)]})
    learner.restore((tmp_path / "ab").read_bytes())
    learner.observe("s", {"event": ["a"]})
    assert set(following(learner, "s")) == {"a", "b", "(other)", None}
    assert learner.scores("t", 63)["columns"]["event"]["actual"] == ["new 63"]
    with pytest.raises(DataError, match="numbers its categories unlike the model"):
        learner.restore((tmp_path / "ba").read_bytes())
