"""A column that climbs steadily and falls back at once, as a heap does at each collection, or the reverse.

Its first jump is an incident, whose reference goes on climbing and so is never met again. The second one tells.
"""

import numpy as np

from bptt_engine.jit import inlined
from bptt_engine.scoring.incidents import JUMP, Incident, settle
from bptt_engine.state.watching import ACCEPTED, OPEN

END_SHARE, LEAST_SHARE = 0.25, 0.5
"""As shares of the first jump: how near to the last one's end another must end, and how large it must be."""
CLIMBED_SHARE = 0.25
"""The drift alone must have undone this much of the first, or the second is an outage that flaps."""


@inlined
def _is_like(end: float, jump: float, previous: float, value: float) -> bool:
    return abs(value - end) < END_SHARE * abs(jump) and np.sign(jump) * (value - previous) > LEAST_SHARE * abs(jump)


@inlined
def take_tooth(incident: Incident, previous: float, value: float) -> bool:
    """Whether a step is a sawtooth's jump. Its own incident ends then, and any other goes on."""
    has_climbed = -np.sign(incident.reach) * incident.drift * incident.age > CLIMBED_SHARE * abs(incident.reach)
    may_be_second = incident.state == OPEN and incident.cause == JUMP and has_climbed
    if may_be_second and _is_like(incident.first_value, incident.reach, previous, value):
        incident.tooth_jump, incident.state = incident.reach, ACCEPTED
    elif not _is_like(incident.tooth_end, incident.tooth_jump, previous, value):
        return False
    incident.tooth_end = value
    settle(incident)
    return True
