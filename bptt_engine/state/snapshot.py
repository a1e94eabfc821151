"""A model in one portable, checksummed safetensors file.

The weights are tensors under their own names, so that any reader of safetensors can use them. Everything else is a
tensor of bytes: the spec, the format's version, the checksum, and other files under `files/`.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from bptt_engine.errors import ConflictError, DataError
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import FORMAT_FILE, FORMAT_VERSION, OUTCOMES_FILE, VOCABULARY_FILE, WEIGHTS_FILE
from bptt_engine.state.shape import Shape
from bptt_engine.state.storage import Storage
from bptt_engine.state.vocabulary import Vocabulary

_VERSION, _SPEC, _CHECKSUM, _FILES = "format_version", "spec", "sha256", "files/"
_DAMAGED = "This snapshot is damaged, or is not a bptt snapshot. Download or save it again."


@dataclass(frozen=True)
class Snapshot:
    spec: ModelSpec
    files: Mapping[str, bytes | bytearray]
    version: int = FORMAT_VERSION
    """The format of the files. Under format 1, the weights are a file like any other."""

    def pack(self) -> bytes:
        files = {_VERSION: str(self.version).encode(), _SPEC: self.spec.model_dump_json().encode()}
        tensors: dict[str, np.ndarray] = {}
        for name, data in self.files.items():
            if self.version == 1:
                files[name] = bytes(data)
            elif name == WEIGHTS_FILE:
                tensors |= safetensors.numpy.load(bytes(data))
            else:
                tensors[_FILES + name] = np.frombuffer(data, np.uint8)
        tensors |= {name: np.frombuffer(data, np.uint8) for name, data in files.items()}
        return safetensors.numpy.save(tensors | {_CHECKSUM: np.frombuffer(_checksum(tensors), np.uint8)})

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        try:
            tensors = safetensors.numpy.load(data)
            version = int(tensors[_VERSION].tobytes())
        except (SafetensorError, KeyError, ValueError, TypeError):
            raise DataError(_DAMAGED) from None
        if version > FORMAT_VERSION:
            raise DataError(
                f"This snapshot has format {version}, newer than format {FORMAT_VERSION} of this release. Upgrade bptt."
            )
        try:
            if tensors.pop(_CHECKSUM).tobytes() != _checksum(tensors):
                raise DataError(_DAMAGED)
            spec = ModelSpec.from_stored(tensors.pop(_SPEC).tobytes())
        except (KeyError, ValueError):
            raise DataError(_DAMAGED) from None
        del tensors[_VERSION]
        names = [name for name in tensors if version == 1 or name.startswith(_FILES)]
        files = {name.removeprefix(_FILES): tensors.pop(name).tobytes() for name in names}
        return cls(spec, files | ({WEIGHTS_FILE: safetensors.numpy.save(tensors)} if tensors else {}), version)

    @classmethod
    def unpack_model(cls, data: bytes) -> Self:
        snapshot = cls.unpack(data)
        if not snapshot.spec.settled or not snapshot.files.get(WEIGHTS_FILE):
            raise DataError("This snapshot holds no weights. Save it again after the model has had events.")
        return snapshot


def _checksum(tensors: Mapping[str, np.ndarray]) -> bytes:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        kind = "" if tensor.dtype == np.uint8 else f"{tensor.dtype}{tensor.shape}"
        digest.update(f"{name}:{kind}{tensor.nbytes}:".encode())
        digest.update(tensor.tobytes())
    return digest.digest()


def take_snapshot(spec: ModelSpec, storage: Storage) -> bytes:
    """The weights, optimizer and vocabulary as last committed; no stream's state."""
    names = WEIGHTS_FILE, VOCABULARY_FILE, OUTCOMES_FILE, FORMAT_FILE
    weights, vocabulary, outcomes, stored_shape = storage.read([(name, 0, None) for name in names])
    if not weights:
        raise ConflictError("This model has no weights to save yet. Send it events with wait=true first.")
    shape = Shape.decode(spec, stored_shape, has_weights=True)
    files = {WEIGHTS_FILE: weights, VOCABULARY_FILE: vocabulary} | ({OUTCOMES_FILE: outcomes} if outcomes else {})
    return Snapshot(shape.narrowed(spec), files, shape.version).pack()


def snapshot_spec(data: bytes) -> ModelSpec:
    """The spec for a model that is made from this snapshot."""
    return ModelSpec.parse(Snapshot.unpack_model(data).spec.model_dump())


def _weight_settings(spec: ModelSpec) -> dict[str, object]:
    """The settings that decide which weights there are and what they mean."""
    return {
        "targets": spec.targets,
        "covariates": spec.covariates,
        "future_covariates": spec.future_covariates,
        "outcomes": spec.outcomes,
        "categorical": sorted(spec.categorical or []),
        "network": spec.network.model_dump(),
        "training.optimizer": spec.training.optimizer,
    }


def check_fit(saved: ModelSpec, spec: ModelSpec) -> None:
    """Refuse weights that are another kind of model's. They may lack covariates that it has gained since."""
    then = spec.with_covariates(
        spec.covariates[: len(saved.covariates)], spec.future_covariates[: len(saved.future_covariates)]
    )
    for (name, ours), theirs in zip(_weight_settings(then).items(), _weight_settings(saved).values(), strict=True):
        if ours != theirs:
            raise DataError(
                f"This snapshot has {name} {theirs}, but the model has {ours}. Restore it into a new model instead."
            )


def settled_by(saved: ModelSpec, spec: ModelSpec, first_spec: ModelSpec) -> ModelSpec:
    """A snapshot's spec, but for what was asked of a model when it was created as `first_spec`, or changed since."""
    fields, ours = saved.model_dump(), spec.model_dump()
    for asked in (first_spec.model_dump(exclude_unset=True), spec.model_dump(exclude_defaults=True)):
        for name, value in asked.items():
            if name in ("network", "training"):
                fields[name] |= {part: ours[name][part] for part in value}
            elif ours[name] is not None:
                fields[name] = ours[name]
    settled = ModelSpec.parse(fields)
    check_fit(saved, settled)
    if not settled.settled:
        raise DataError("The model aggregates, and neither it nor the snapshot has an interval. Create it with one.")
    return settled


def merged_vocabulary(snapshot: Snapshot, spec: ModelSpec, vocabulary: Vocabulary) -> Vocabulary:
    """One that serves both the snapshot's weights and the model's history."""
    saved = Vocabulary(spec, bytes(snapshot.files.get(VOCABULARY_FILE, b"")))
    if (merged := Vocabulary(spec, vocabulary.encode()).merged(saved)) is None:
        raise DataError("This snapshot numbers its categories unlike the model. Restore it into a new model instead.")
    return merged


def check_restorable(data: bytes, spec: ModelSpec, vocabulary: Vocabulary) -> Vocabulary:
    """Returns the vocabulary that the model will have afterwards."""
    snapshot = Snapshot.unpack_model(data)
    check_fit(snapshot.spec, spec)
    return merged_vocabulary(snapshot, spec, vocabulary)
