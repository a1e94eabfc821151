"""What a sender is told of its events, by the service and the library alike."""

from typing import Any

from bptt_engine.tables.columns import Reading
from bptt_engine.timeline.admission import Admission


def write_receipt(
    reading: Reading, admission: Admission, *, one_stream: bool, shows_reading: bool, epochs: int
) -> dict[str, Any]:
    receipt: dict[str, Any] = {
        "accepted": admission.accepted,
        "duplicates": admission.duplicates,
        "late": admission.late,
        "dropped": sum(admission.dropped.values()),
        "next_offset": int(admission.ledgers["next_offset"][0]) if one_stream else None,
        **reading.notices,
    }
    notes = [*reading.notes, *admission.notes]
    if reading.spec.future_covariates:
        receipt["plans"] = int(admission.plans.sum())
    if epochs > 1 and not admission.repeated(reading.spec).any():
        notes.append("These rows were sent before, so no epochs were run. Delete their streams and send them again.")
    if notes:
        receipt["notes"] = notes
    if shows_reading:
        receipt["read"] = reading.description
    return receipt
