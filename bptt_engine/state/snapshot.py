"""A learner's files in one portable, checksummed safetensors file."""

import hashlib
from collections.abc import Mapping

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from bptt_engine.errors import ConflictError, DataError
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import VOCABULARY_FILE, WEIGHTS_FILE
from bptt_engine.state.storage import FORMAT_VERSION, Storage
from bptt_engine.state.vocabulary import Vocabulary

_VERSION, _SPEC, _CHECKSUM = "format_version", "spec", "sha256"


def _checksum(files: Mapping[str, bytes | bytearray]) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(files):
        digest.update(f"{name}:{len(files[name])}:".encode())
        digest.update(files[name])
    return digest.digest()


def pack(spec: ModelSpec, files: Mapping[str, bytes | bytearray]) -> bytes:
    contents = {**files, _VERSION: str(FORMAT_VERSION).encode(), _SPEC: spec.model_dump_json().encode()}
    contents[_CHECKSUM] = _checksum(contents)
    return safetensors.numpy.save({name: np.frombuffer(data, np.uint8) for name, data in contents.items()})


def unpack(data: bytes) -> tuple[ModelSpec, dict[str, bytes]]:
    damaged = DataError("This snapshot is damaged, or is not a bptt snapshot. Download or save it again.")
    try:
        files = {name: bytes(tensor["data"]) for name, tensor in safetensors.deserialize(data)}
        version = int(files[_VERSION])
    except (SafetensorError, KeyError, ValueError):
        raise damaged from None
    if version > FORMAT_VERSION:
        raise DataError(
            f"This snapshot has format {version}, newer than format {FORMAT_VERSION} of this release. Upgrade bptt."
        )
    if files.pop(_CHECKSUM, None) != _checksum(files):
        raise damaged
    del files[_VERSION]
    try:
        return ModelSpec.model_validate_json(files.pop(_SPEC)), files
    except (KeyError, ValueError):
        raise damaged from None


def take_snapshot(spec: ModelSpec, storage: Storage) -> bytes:
    """The weights, optimizer and vocabulary as last committed; no stream's state."""
    weights, vocabulary = storage.read([(WEIGHTS_FILE, 0, None), (VOCABULARY_FILE, 0, None)])
    if not weights:
        raise ConflictError("This model has no weights to save yet. Send it events with wait=true first.")
    return pack(spec, {WEIGHTS_FILE: weights, VOCABULARY_FILE: vocabulary})


def snapshot_spec(data: bytes) -> ModelSpec:
    return _unpack_model(data)[0]


def _unpack_model(data: bytes) -> tuple[ModelSpec, dict[str, bytes]]:
    spec, files = unpack(data)
    if not spec.settled or not files.get(WEIGHTS_FILE):
        raise DataError("This snapshot holds no weights. Save it again after the model has had events.")
    return spec, files


def _shape(spec: ModelSpec) -> dict[str, object]:
    """The settings that decide which weights there are and what they mean."""
    return {
        "targets": spec.targets,
        "covariates": spec.covariates,
        "outcomes": spec.outcomes,
        "categorical": sorted(spec.categorical or []),
        "horizon": spec.horizon,
        "number of seasons": 2 if spec.seasons is None else len(spec.seasons),
        "network": spec.network.model_dump(),
        "training.optimizer": spec.training.optimizer,
    }


def fit_snapshot(data: bytes, spec: ModelSpec, vocabulary: Vocabulary) -> tuple[bytes, Vocabulary]:
    """Return the snapshot's weights, and the vocabulary that serves both them and the model's history."""
    saved_spec, files = _unpack_model(data)
    for (name, ours), theirs in zip(_shape(spec).items(), _shape(saved_spec).values(), strict=True):
        if ours != theirs:
            raise DataError(
                f"This snapshot has {name} {theirs}, but the model has {ours}. Restore it into a new model instead."
            )
    merged = Vocabulary(spec, vocabulary.encode()).merged(Vocabulary(spec, files.get(VOCABULARY_FILE, b"")))
    if merged is None:
        raise DataError("This snapshot numbers its categories unlike the model. Restore it into a new model instead.")
    return files[WEIGHTS_FILE], merged


def check_restorable(data: bytes, spec: ModelSpec, storage: Storage) -> None:
    fit_snapshot(data, spec, Vocabulary(spec, storage.read([(VOCABULARY_FILE, 0, None)])[0]))
