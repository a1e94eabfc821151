"""What a learner stores is bounded, leaves when a stream does, and opens again; and the library's manners."""

import doctest

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import bptt_engine.learner
from bptt_engine import Learner, ModelSpec
from bptt_engine.errors import ConflictError, DataError, NotFoundError
from bptt_engine.events import Events
from bptt_engine.state import snapshot
from bptt_engine.state.layout import WEIGHTS_FILE
from bptt_engine.state.results import Results
from bptt_engine.state.storage import Changes, MemoryStorage, RecordFile
from bptt_engine.training import replay

SMALL = {"targets": ["y"], "categorical": [], "interval": "event", "horizon": 2, "network": {"hidden_size": 4}}
WAVE = np.sin(np.arange(100_000) * np.pi / 12) + np.random.default_rng(0).normal(0, 0.1, 100_000)


class Trainer:
    """Drives a learner as the service does."""

    def __init__(self, **fields):
        self.storage = MemoryStorage()
        self.learner = Learner(ModelSpec(**SMALL | fields), self.storage)
        self.results = Results(self.learner.spec, self.storage)

    def send(self, slot, values):
        self.learner.process(np.array([slot]), Events(np.array([len(values)]), np.array([False]), values[:, None]))

    def commit(self):
        self.storage.apply(self.learner.export().changes)

    def stream_files(self):
        return {name: data for name, data in self.storage.files.items() if any(data) and not name.startswith("model/")}

    def stored_bytes(self, prefix=""):
        return sum(len(data) for name, data in self.storage.files.items() if name.startswith(prefix))


def test_memory_and_storage_are_flat_up_to_a_million_events():
    trainer, sizes = Trainer(training={"replay": 0, "window_steps": 512}), []
    for _ in range(10):
        trainer.send(0, WAVE)
        trainer.commit()
        sizes.append((trainer.learner.cached_bytes, trainer.stored_bytes()))
    assert trainer.results.streams(np.array([0]))[0]["steps"] == 1_000_000
    assert sizes[-1] == (sizes[0][0], pytest.approx(sizes[0][1], abs=8192))
    assert max(sizes[-1]) < 200_000


def test_the_replay_pool_keeps_to_its_budget(monkeypatch):
    monkeypatch.setattr(replay, "POOL_BYTES", 200_000)
    trainer = Trainer(training={"replay": 1})
    for part in np.split(WAVE[:4000], 4):
        trainer.send(0, part)
        trainer.commit()
        assert 180_000 < trainer.stored_bytes("replay/") <= 200_032
        assert trainer.learner._parts.coach.nbytes <= 200_000


@pytest.mark.parametrize("commits", [(), (0,), (0, 1), (0, 1, 2)])
def test_a_dropped_stream_leaves_nothing_and_its_slot_starts_clean(commits):
    used, fresh = Trainer(learning=False), Trainer(learning=False)
    for turn, act in enumerate((lambda: used.send(3, 50 * WAVE[:5000]), lambda: used.send(3, WAVE[:300]))):
        act()
        if turn in commits:
            used.commit()
    used.learner.drop(np.array([3]))
    if 2 in commits:
        used.commit()
        assert used.stream_files() == {}
        assert not [name for name in used.storage.files if name.startswith("history/")]
        assert used.results.forecast(3) is None

    for trainer in (used, fresh):
        trainer.send(3, WAVE[:100] + 7)
        trainer.commit()
    assert used.stream_files() == fresh.stream_files()
    assert used.learner._report.open_sequences == 1


@given(st.lists(st.integers(0, 20), min_size=1, unique=True), st.lists(st.integers(0, 20), min_size=1, unique=True))
def test_records_come_back_in_the_order_asked_and_are_zero_until_written(written, asked):
    file, storage = RecordFile("records", np.dtype([("number", "i8")])), MemoryStorage()
    file.per_file = 4
    storage.apply(Changes(writes=file.writes(np.array(written), (np.array(written) + 1).view(file.dtype))))
    assert file.read(storage, np.array(asked))["number"].tolist() == [(at + 1) * (at in written) for at in asked]


@pytest.fixture
def trained():
    trainer = Trainer()
    trainer.send(0, WAVE[:300])
    trainer.commit()
    return trainer, snapshot.take_snapshot(trainer.learner.spec, trainer.storage)


def test_a_restore_rolls_back_the_weights_but_not_the_streams(trained):
    trainer, saved = trained
    weights = bytes(trainer.storage.files[WEIGHTS_FILE])
    trainer.send(0, WAVE[300:600])
    trainer.commit()
    assert trainer.storage.files[WEIGHTS_FILE] != weights
    trainer.learner.restore(saved)
    trainer.commit()
    assert trainer.storage.files[WEIGHTS_FILE] == weights
    assert trainer.results.forecast(0)["first_step"] == 600


def test_a_downloaded_snapshot_opens_as_a_trained_learner_without_streams(trained, tmp_path):
    trainer, saved = trained
    (tmp_path / "snapshot").write_bytes(saved)
    learner = Learner.load(tmp_path / "snapshot")
    assert learner.status()["status"] == "ready"
    learner.observe("new", {"y": WAVE[:20]})
    trainer.learner.drop(np.array([0]))
    trainer.send(0, WAVE[:20])
    trainer.commit()
    assert learner.scores("new") == trainer.results.scores(0)


def test_a_snapshot_that_does_not_fit_is_refused_and_changes_nothing(trained):
    trainer, saved = trained
    arrays = safetensors.numpy.load(saved)
    newer = safetensors.numpy.save(arrays | {"format_version": np.frombuffer(b"2", np.uint8)})
    other = Trainer(horizon=3)
    other.commit()
    for data, reason in (
        (b"", "damaged"),
        (saved[:-1], "damaged"),
        (saved[:-500] + bytes([saved[-500] ^ 1]) + saved[-499:], "damaged"),
        (safetensors.numpy.save({"weight": np.zeros(3)}), "not a bptt snapshot"),
        (newer, "format 2, newer.*Upgrade"),
        (snapshot.take_snapshot(other.learner.spec, other.storage), "has horizon 3, but the model has 2"),
    ):
        with pytest.raises(DataError, match=reason):
            trainer.learner.restore(data)
    trainer.commit()
    assert snapshot.take_snapshot(trainer.learner.spec, trainer.storage) == saved


def test_a_learner_answers_before_any_event_and_goes_on(trained, tmp_path):
    learner = Learner()
    assert (learner.status()["status"], learner.status()["updates"]) == ("warming_up", 0)
    assert learner.gradients()["diagnosis"] == "healthy"
    for read in (learner.forecast, learner.scores, learner.status):
        with pytest.raises(NotFoundError, match=r"'north' has had no events. Call observe"):
            read("north")
    with pytest.raises(ConflictError, match=r"Use Learner\.load"):
        learner.restore(trained[1])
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
