"""What an engine stores is bounded, leaves when a stream does, and opens again."""

import msgspec
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from bptt_engine import Learner, ModelSpec
from bptt_engine.errors import DataError
from bptt_engine.migrations import fitted
from bptt_engine.state import snapshot
from bptt_engine.state.layout import PROGRESS_FILE, WEIGHTS_FILE, Progress
from bptt_engine.state.storage import Changes, MemoryStorage, RecordFile
from bptt_engine.training import replay
from tests.engine.driver import Driver

pytestmark = pytest.mark.usefixtures("rare_audits")

WAVE = np.sin(np.arange(10_000) * np.pi / 12) + np.random.default_rng(0).normal(0, 0.1, 10_000)


def test_memory_and_storage_are_flat():
    trainer, sizes = Driver(training={"replay": 0, "window_steps": 512}), []
    for _ in range(5):
        trainer.send(0, WAVE[:10_000])
        trainer.commit()
        sizes.append((trainer.engine.cached_bytes, trainer.stored_bytes()))
    assert trainer.results.streams(np.array([0]))[0]["steps"] == 50_000
    assert sizes[-1] == (sizes[0][0], pytest.approx(sizes[0][1], abs=8192))
    assert max(sizes[-1]) < 3_000_000  # Nearly all of it is the weights.


def test_the_replay_pool_keeps_to_its_budget(monkeypatch):
    monkeypatch.setattr(replay, "POOL_BYTES", 400_000)
    monkeypatch.setattr("bptt_engine.training.loop.MAX_LIVE_BACKPROP_STEPS", 32)  # Any pool has room for one such.
    trainer = Driver(training={"replay": 1})
    trainer.send(1, WAVE[:1])
    without_replay = 2 * trainer.engine.cached_bytes
    for part in np.split(WAVE[:6000], 2):
        trainer.send(0, part)
        trainer.commit()
        assert 0.9 * 400_000 < trainer.stored_bytes("replay/") <= 400_032 + 16 * 100  # Each window's owner
        assert trainer.engine.cached_bytes <= 400_000 + 16 * 100 + without_replay


@pytest.mark.parametrize("commits", [(), (0,), (0, 1), (0, 1, 2)])
def test_a_dropped_stream_leaves_nothing_and_its_slot_starts_clean(commits):
    used, fresh = (Driver(learning=False, training={"window_steps": 256}) for _ in range(2))
    for turn, act in enumerate((lambda: used.send(3, 50 * WAVE[:5000]), lambda: used.send(3, WAVE[:300]))):
        act()
        if turn in commits:
            used.commit()
    used.engine.drop(np.array([3]))
    if 2 in commits:
        used.commit()
        assert used.stream_files() == {}
        assert not [name for name in used.storage.files if name.startswith("history/")]
        assert used.results.forecast(3) is None

    for trainer in (used, fresh):
        trainer.send(3, WAVE[:100] + 7)
        trainer.commit()
    assert used.stream_files() == fresh.stream_files()
    assert msgspec.msgpack.decode(used.storage.files[PROGRESS_FILE], type=Progress).open_sequences == 1


@given(st.lists(st.integers(0, 20), min_size=1, unique=True), st.lists(st.integers(0, 20), min_size=1, unique=True))
def test_records_come_back_in_the_order_asked_and_are_zero_until_written(written, asked):
    file, storage = RecordFile("records", np.dtype([("number", "i8")])), MemoryStorage()
    file.per_file = 4
    storage.apply(Changes(writes=file.writes(np.array(written), (np.array(written) + 1).view(file.dtype))))
    assert file.read(storage, np.array(asked))["number"].tolist() == [(at + 1) * (at in written) for at in asked]


@pytest.fixture
def trained():
    trainer = Driver(training={"replay": 1})
    trainer.send(0, WAVE[:600])
    trainer.commit()
    return trainer, snapshot.take_snapshot(trainer.spec, trainer.storage)


def test_a_restore_rolls_back_the_weights_but_not_the_streams(trained):
    trainer, saved = trained
    weights = bytes(trainer.storage.files[WEIGHTS_FILE])
    trainer.send(0, WAVE[600:900])
    trainer.commit()
    assert trainer.storage.files[WEIGHTS_FILE] != weights
    trainer.engine.restore(fitted(saved, trainer.spec))
    trainer.commit()
    assert trainer.storage.files[WEIGHTS_FILE] == weights
    assert trainer.results.forecast(0)["first_step"] == 900


def test_a_downloaded_snapshot_opens_as_a_trained_learner_without_streams(trained, tmp_path):
    trainer, saved = trained
    (tmp_path / "snapshot").write_bytes(saved)
    learner = Learner.load(tmp_path / "snapshot")
    assert learner.status()["status"] == "ready"
    learner.observe("new", {"y": WAVE[:20]})
    trainer.engine.drop(np.array([0]))
    trainer.send(0, WAVE[:20])
    trainer.commit()
    assert learner.scores("new") == trainer.results.scores(0)


def test_a_snapshot_that_does_not_fit_is_refused_and_changes_nothing(trained):
    trainer, saved = trained
    arrays = safetensors.numpy.load(saved)
    newer = safetensors.numpy.save(arrays | {"format_version": np.frombuffer(b"3", np.uint8)})
    other = Driver(network={"cell": "gru"})
    other.commit()
    for data, reason in (
        (b"", "damaged"),
        (saved[:-1], "damaged"),
        (saved[:-500] + bytes([saved[-500] ^ 1]) + saved[-499:], "damaged"),
        (safetensors.numpy.save({"weight": np.zeros(3)}), "not a bptt snapshot"),
        (newer, "format 3, newer.*Upgrade"),
        (snapshot.take_snapshot(other.spec, other.storage), "has network .*gru.*, but the model has"),
    ):
        with pytest.raises(DataError, match=reason):
            trainer.engine.restore(fitted(data, trainer.spec))
    trainer.commit()
    assert snapshot.take_snapshot(trainer.spec, trainer.storage) == saved


def test_a_snapshot_names_its_tensors_as_the_network_does(trained):
    trainer, saved = trained
    tensors, network = safetensors.numpy.load(saved), trainer.engine.model.network
    for name, weight in network.state_dict().items():
        np.testing.assert_array_equal(tensors[name], weight)
        assert tensors[f"average/{name}"].shape == tensors[f"optimizer/exp_avg/{name}"].shape == weight.shape
    assert ModelSpec.model_validate_json(tensors["spec"].tobytes()) == trainer.spec


def test_nothing_is_replayed_after_a_restore(trained):
    trainer, saved = trained
    assert any(trainer.storage.files["replay/forecaster/rows/0"])
    trainer.engine.restore(fitted(saved, trainer.spec))
    trainer.commit()
    assert not any(trainer.storage.files["replay/forecaster/rows/0"])
