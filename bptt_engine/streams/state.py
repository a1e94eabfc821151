"""The records that only a learner reads, grouped by how often they change."""

import numpy as np

from bptt_engine import anomaly
from bptt_engine.model import Model
from bptt_engine.state.layout import Layout
from bptt_engine.state.storage import RecordFile
from bptt_engine.towers.base import Field
from bptt_engine.training import rtrl


def private_files(model: Model, layout: Layout) -> tuple[RecordFile, RecordFile, RecordFile]:
    """What changes with every step, with every window, and with a check on the stream's forecasts."""
    serving: list[Field] = [
        ("detectors", anomaly.DETECTOR, (layout.lanes + len(layout.numeric_outcomes),)),
        ("alarm", anomaly.ALARM, ()),
    ]
    training: list[Field] = [
        ("trained", "i8", ()),  # The first step whose loss is still to be learned.
        ("cursor", "i8", ()),  # The step before which the training state stands; earlier if gradients reach back.
    ]
    periodic: list[Field] = [("next_search", "i8", ())]  # For seasons.
    for tower in model.towers:
        core = model.training[tower.name].core
        carried = [("state", "f4", (tower.lanes, core.state_size)), *tower.carried_fields()]
        serving += [(f"serving.{tower.name}.{name}", kind, shape) for name, kind, shape in carried]
        training += [(f"training.{tower.name}.{name}", kind, shape) for name, kind, shape in carried]
        if model.spec.training.method == "rtrl":
            training.append((f"training.{tower.name}.sensitivity", "f4", (tower.lanes, rtrl.sensitivity_size(core))))
        serving += tower.serving_fields()
        periodic += tower.periodic_fields()
    return (
        RecordFile("streams/serving", np.dtype(serving)),
        RecordFile("streams/training", np.dtype(training)),
        RecordFile("streams/periodic", np.dtype(periodic)),
    )
