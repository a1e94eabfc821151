"""Bring what is stored up to date: from an earlier release's format, and to a spec that has gained covariates."""

from collections.abc import Iterator

import safetensors.numpy

from bptt_engine.migrations import format_1, widening
from bptt_engine.network.cores import CoreFactory
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import FORMAT_FILE, WEIGHTS_FILE
from bptt_engine.state.shape import Shape
from bptt_engine.state.snapshot import Snapshot, check_fit
from bptt_engine.state.storage import Changes, Storage


def migrate(spec: ModelSpec, storage: Storage, slots: int, core: CoreFactory | None = None) -> Iterator[Changes]:
    """Short pieces of work, each of which must be stored before the next is asked for. A new call resumes the rest.

    `slots` is one more than the highest slot of any stream.
    """
    shape = Shape.read(spec, storage)
    if shape.version == 1 or shape.stage == "learning":
        yield from format_1.upgrade(shape.narrowed(spec), storage, slots)
    if shape.narrowed(spec).columns != spec.columns:
        yield from widening.widen(spec, storage, slots, core)


def fitted(data: bytes, spec: ModelSpec, core: CoreFactory | None = None) -> Snapshot:
    """A snapshot of any format, or from before covariates were added, as a model with this spec can restore it."""
    snapshot = Snapshot.unpack_model(data)
    check_fit(snapshot.spec, spec)
    weights = safetensors.numpy.load(bytes(snapshot.files[WEIGHTS_FILE]))
    if snapshot.version == 1:
        weights = format_1.upgraded_weights(snapshot, weights)
    if snapshot.spec.columns != spec.columns:
        weights = widening.widened_weights(weights, snapshot.spec, spec, core)
    return Snapshot(spec, {**snapshot.files, WEIGHTS_FILE: safetensors.numpy.save(weights)})


def stored_files(snapshot: Snapshot) -> dict[str, bytes | bytearray]:
    """A snapshot's files as a storage would hold them."""
    shape = {} if snapshot.version == 1 else {FORMAT_FILE: Shape.of(snapshot.spec).encode()}
    return {**shape, **snapshot.files}
