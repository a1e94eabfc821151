"""Format 1 to 2. Histories stay as they are; the numeric forecaster is another, which learns from the old one."""

from collections.abc import Iterator

import numpy as np
import safetensors.numpy
from msgspec.structs import replace

from bptt_engine.engine import Engine
from bptt_engine.migrations.format_1 import files, teaching
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import FORMAT_FILE, VOCABULARY_FILE, WEIGHTS_FILE
from bptt_engine.state.shape import Shape
from bptt_engine.state.snapshot import Snapshot
from bptt_engine.state.storage import Changes, Storage

REBUILT_STEPS_AT_ONCE = 2048
CACHE_BYTES = 64 * 2**20


def upgrade(spec: ModelSpec, storage: Storage, slots: int) -> Iterator[Changes]:
    shape = Shape.read(spec, storage)
    if shape.stage == "moving":
        yield from files.move_streams(spec, storage, slots)
        changes = files.retire_old_files(spec, storage, slots)
        changes.replace(FORMAT_FILE, replace(shape, stage="learning").encode())
        yield changes

    if shape.version == 1:
        old, vocabulary = storage.read([(WEIGHTS_FILE, 0, None), (VOCABULARY_FILE, 0, None)])
        lesson = teaching.Lesson(
            spec, safetensors.numpy.load(old), vocabulary, files.usual_seasons(spec, storage, slots)
        )
        while lesson.go_on():
            yield Changes()
        changes = Changes()
        changes.replace(WEIGHTS_FILE, safetensors.numpy.save(files.renamed(lesson.old) | lesson.weights()))
        changes.replace(FORMAT_FILE, replace(Shape.of(spec), stage="learning").encode())
        yield changes

    engine = Engine(spec, storage, device="cpu", cache_bytes=CACHE_BYTES)
    while engine.rebuilding:
        engine.catch_up(REBUILT_STEPS_AT_ONCE)
        yield engine.export() if engine.needs_export else Changes()
    changes = engine.export()
    changes.replace(FORMAT_FILE, Shape.of(spec).encode())
    yield changes


def upgraded_weights(snapshot: Snapshot, old: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    lesson = teaching.Lesson(snapshot.spec, old, bytes(snapshot.files.get(VOCABULARY_FILE, b"")), seasons=None)
    while lesson.go_on():
        pass
    return files.renamed(old) | lesson.weights()
