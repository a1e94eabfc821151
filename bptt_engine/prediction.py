"""Forecast from sequences that are neither stored nor learned."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bptt_engine.engine import Engine
from bptt_engine.events import Events
from bptt_engine.network.cores import CoreFactory
from bptt_engine.results import Results, numbers
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import OUTCOMES_FILE
from bptt_engine.state.storage import MemoryStorage

CACHE_BYTES = 2**28


def predict(
    spec: ModelSpec, files: Mapping[str, bytes], names: list[str], events: Events, core: CoreFactory | None = None
) -> dict[str, Any]:
    """Each stream's forecast from a fresh state, with its `hidden` state. `files` are the `PREDICTION_FILES`."""
    frozen, forecasts, first = spec.patched({"learning": False}), {}, 0
    while first < len(names):
        storage = MemoryStorage()
        storage.files = {name: bytearray(data) for name, data in files.items()}
        engine = Engine(frozen, storage, cache_bytes=CACHE_BYTES, device="cpu", core=core)
        slots = np.arange(min(len(names) - first, engine.streams_at_once))
        some = events.select(first + slots, np.zeros_like(slots), events.counts[first + slots])
        for chosen, part in some.in_turns(1, engine.rows_at_once, engine.streams_at_once):
            for _ in engine.processing(chosen, part, keeps_state=True):
                pass
            storage.apply(engine.export())
        storage.files[OUTCOMES_FILE] = bytearray(files[OUTCOMES_FILE])  # The body's labels must not shape the bands.
        hidden = engine.hidden_states(slots)
        for slot, forecast in Results(frozen, storage).forecast_each(slots).items():
            forecasts[names[first + slot]] = forecast | {"hidden": numbers(hidden[slot])}
        first += len(slots)
    return forecasts
