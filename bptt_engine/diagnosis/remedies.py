"""Changes to a spec, worded as what to send. Each is one that the spec accepts."""

import json
from typing import Any

from bptt_engine.errors import DataError
from bptt_engine.spec import LIVE_FIELDS, MAX_LIVE_BACKPROP_STEPS, ModelSpec
from bptt_engine.state.report import USUAL_RATES

Change = dict[str, dict[str, Any]]
"""Fields by their section of the spec."""

REACH_TIMES = 4
GATED_CELL = "gru"
"""Of the built-in cells, the first to learn the adding problem and delayed XOR."""
RATE_DIVISOR = 3


def to_make(change: Change) -> str:
    """The sentence that says how, without its full stop."""
    is_live = all(f"{section}.{name}" in LIVE_FIELDS for section, fields in change.items() for name in fields)
    return f"PATCH the model with {json.dumps(change)}" if is_live else to_start_over(change)


def to_start_over(change: Change) -> str:
    return f"Create a new model with {json.dumps(change)}"


def usual_rate(spec: ModelSpec) -> Change:
    return {"training": {"learning_rate": USUAL_RATES[spec.training.optimizer]}}


def calmer_steps(spec: ModelSpec) -> Change:
    training = spec.training
    if training.chooses_steps:
        return {"training": {"optimizer": "adamw", "learning_rate": USUAL_RATES["adamw"]}}
    rate = min(USUAL_RATES[training.optimizer], training.learning_rate / RATE_DIVISOR)
    return {"training": {"learning_rate": float(f"{rate:.1g}")}}


def longer_reach(spec: ModelSpec, longest_sequence: int) -> Change:
    """Over whole sequences where they end, and otherwise several times as far. Empty if it can go no further."""
    reach = spec.training.longest_pass
    ends_in_range = spec.training.window_steps < longest_sequence <= MAX_LIVE_BACKPROP_STEPS
    covers_more = longest_sequence > reach or spec.training.backprop_steps == "auto"
    steps = longest_sequence if ends_in_range and covers_more else REACH_TIMES * reach
    is_possible = spec.training.method == "truncated" and max(reach, steps) <= MAX_LIVE_BACKPROP_STEPS
    return _if_accepted(spec, {"training": {"backprop_steps": steps}}) if is_possible else {}


def other_cell(spec: ModelSpec, cell: str, longest_sequence: int) -> Change:
    """With a reach that lets it show its memory, where the present one would not."""
    change: Change = {"network": {"cell": cell}}
    if spec.training.method == "rtrl" and cell != "lru":
        change["training"] = {"method": "truncated"}
    changed = _applied(spec, change)
    if changed.training.longest_pass < longest_sequence and (reach := longer_reach(changed, longest_sequence)):
        change["training"] = change.get("training", {}) | reach["training"]
    return change


def _applied(spec: ModelSpec, change: Change) -> ModelSpec:
    fields = spec.model_dump()
    return spec.parse(fields | {section: fields[section] | change[section] for section in change}, stored=True)


def _if_accepted(spec: ModelSpec, change: Change) -> Change:
    try:
        _applied(spec, change)
    except DataError:
        return {}
    return change
