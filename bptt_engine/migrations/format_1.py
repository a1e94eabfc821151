"""Format 1 to 2. Streams' records and histories are the same in both."""

import msgspec
import numpy as np
import safetensors.numpy

from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import PROGRESS_FILE, REPORT_FILE, UNKNOWN_SLOT, WEIGHTS_FILE, Progress, ReplayFiles
from bptt_engine.state.storage import RecordFile, Storage

_NETWORKS = ("series", "events")
_STATE_PARTS = {"lstm": 2, "gru": 1, "elman": 1, "reservoir": 1, "lru": 3}


class _Report(msgspec.Struct):
    """The part of the report that training depended on."""

    open_sequences: int = 0
    by_lag: list[float] = []
    updates: int = 0
    maturity: int = 0
    profiled_at: int = 0
    habits: list[list[float]] = []


def upgrade_files(spec: ModelSpec, storage: Storage) -> dict[str, bytes]:
    weights, report = storage.read([(WEIGHTS_FILE, 0, None), (REPORT_FILE, 0, None)])
    files = {WEIGHTS_FILE: upgrade_weights(weights)}
    if report:
        files[PROGRESS_FILE] = _progress(msgspec.msgpack.decode(report, type=_Report))
    for network in _NETWORKS:
        files |= _replayed_windows(spec, storage, network)
    return files


def upgrade_weights(weights: bytes) -> bytes:
    """One optimizer served both networks; now each has its own."""
    old = safetensors.numpy.load(weights)
    networks = [name for name in _NETWORKS if any(key.startswith(f"weights/{name}.") for key in old)]
    new: dict[str, np.ndarray] = {}
    for key, array in old.items():
        key = "updates" if key == "steps" else key.removeprefix("weights/").replace("optimizer.", "optimizer/")
        shared = key == "updates" or (key.startswith("optimizer/") and key.count("/") == 1)
        new |= {f"{key}/{network}": array for network in networks} if shared else {key: array}
    return safetensors.numpy.save(new)


def _progress(report: _Report) -> bytes:
    # Profiles were timed by the model's updates, which went on through a restore. Now it is by the weights' own.
    profiled_at = max(0, report.maturity - (report.updates - report.profiled_at)) if report.profiled_at else 0
    usual_surprises = np.array(report.habits, np.float64).tobytes()
    return msgspec.msgpack.encode(Progress(report.open_sequences, report.by_lag, profiled_at, usual_surprises))


def _replayed_windows(spec: ModelSpec, storage: Storage, network: str) -> dict[str, bytes]:
    """Windows did not know their streams."""
    state_size = spec.network.layers * _STATE_PARTS[spec.network.cell] * spec.network.hidden_size
    files = ReplayFiles(network, width=1, state_size=state_size)
    old_type = np.dtype([("first", "i8"), ("length", "i8"), ("skip", "i8"), ("state", "f2", (state_size,))])
    old_file = RecordFile(f"replay/{network}/windows", old_type)
    parts: list[bytes] = []
    while part := storage.read([(f"{old_file.name}/{len(parts)}", 0, None)])[0]:
        parts.append(part)
    old = np.frombuffer(b"".join(parts), old_type)
    new = np.zeros(len(old), files.windows.dtype)
    for name in old_file.fields:
        new[name] = old[name]
    new["slot"] = UNKNOWN_SLOT
    # The new records are larger, so their files replace every old one.
    return {name: data for name, _, data in files.windows.writes(np.arange(len(new)), new)}
