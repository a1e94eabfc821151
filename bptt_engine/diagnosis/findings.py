"""The causes that can be told apart, tried in turn: a wrong rate also bends the profile by lag, so it comes first.

A profile alone proves little. Gradient rightly fades where the past does not matter, and rightly peaks at the
window's edge where the cause lies there. So it is read in the light of what the model has learned.
"""

import math
from typing import Literal, NamedTuple, get_args

from bptt_engine.diagnosis import remedies
from bptt_engine.diagnosis.remedies import to_make, to_start_over
from bptt_engine.diagnosis.symptoms import ODD_RATE_TIMES, PATIENCE_UPDATES, Symptoms
from bptt_engine.spec import ModelSpec
from bptt_engine.state.report import Report

Diagnosis = Literal["healthy", "vanishing", "exploding", "window_too_short", "not_learning"]
DIAGNOSES: tuple[Diagnosis, ...] = get_args(Diagnosis)

PATIENCE_STEPS = 512
"""Steps without a label that are no cause for concern, since a sequence may have just one, at its end."""
WILD_NORM_TIMES = 100
LEAST_PRACTICE = 50
"""Updates at the usual rate, before which a model has not had its chance."""
STIFLED_CLIP_NORM, MOSTLY = 0.01, 0.9
UNGATED_CELLS = ("elman", "lru")
GROWTH_TIMES = 10
FADED_SHARE, GONE_SHARE, GONE_WITHIN_STEPS = 1e-3, 1e-7, 8


class Finding(NamedTuple):
    diagnosis: Diagnosis
    advice: str


def diagnose(report: Report, spec: ModelSpec) -> Finding:
    symptoms = Symptoms(report, spec)
    causes = (_frozen, _wild_norm, _no_update, _damage, _high_rate, _small_steps, _flat_inputs, _memory, _unexplained)
    return next((finding for cause in causes if (finding := cause(symptoms))), None) or _healthy(symptoms)


def _frozen(found: Symptoms) -> Finding | None:
    if found.spec.learning:
        return None
    if damage := found.damage:
        return Finding("exploding", f"{damage} Learning is off, so it cannot recover. Restore an earlier snapshot.")
    weights = "stay as they are" if found.report.maturity else "have learned nothing from its events"
    return Finding(
        "healthy", f'Learning is off, so the weights {weights}. To learn, PATCH it with {{"learning": true}}.'
    )


def _wild_norm(found: Symptoms) -> Finding | None:
    spec, norm = found.spec, math.exp(found.report.typical_log_norm or 0)
    if norm <= WILD_NORM_TIMES * max(1, spec.training.clip_norm):
        return None
    return _explosion(found, f"The gradient's usual norm is {norm:.2g}, and clip_norm is {spec.training.clip_norm:g}.")


def _no_update(found: Symptoms) -> Finding | None:
    spec, steps = found.spec, found.report.steps_trained
    if found.report.updates:
        return None
    if steps and not spec.targets:
        return Finding(
            "not_learning" if steps >= PATIENCE_STEPS else "healthy",
            f"None of the {steps:,} steps so far had a label. Send values of {', '.join(spec.outcomes)}.",
        )
    if steps:
        advice = f"The targets were constant or missing in all {steps:,} steps so far, so there was nothing to learn."
    elif spec.training.method == "full":
        advice = "Method 'full' learns a sequence once it has ended. Send its last events with end_sequence=true."
    else:
        has_forecasts = spec.targets is None or spec.numeric_targets
        needed = spec.training.window_steps + (spec.horizon if has_forecasts else 0)
        advice = f"Training begins once a stream has {needed:,} steps, or its sequence ends."
    return Finding("healthy", advice)


def _damage(found: Symptoms) -> Finding | None:
    return _explosion(found, found.damage) if found.damage else None


def _explosion(found: Symptoms, evidence: str) -> Finding:
    """Smaller steps do not undo what large ones did, so the weights must go too."""
    spec = found.spec
    if spec.network.cell == "elman" and found.rate_times <= 1:
        change = remedies.other_cell(spec, remedies.GATED_CELL, found.report.longest_sequence)
        return Finding("exploding", f"{evidence} An elman cell has no gate to damp that. {to_make(change)}.")
    return Finding("exploding", f"{evidence} {_with_calmer_steps(spec)}")


def _with_calmer_steps(spec: ModelSpec) -> str:
    way_back = "" if spec.training.chooses_steps else ", or PATCH this one with that and restore an earlier snapshot"
    return f"{to_start_over(remedies.calmer_steps(spec))}{way_back}."


def _high_rate(found: Symptoms) -> Finding | None:
    if not found.is_stuck or found.rate_times < ODD_RATE_TIMES:
        return None
    rate = f"Its learning_rate of {found.spec.training.learning_rate:g} is {found.rate_times:,.0f} times the usual one."
    return Finding("not_learning", f"{found.standing} {rate} {_with_calmer_steps(found.spec)}")


def _small_steps(found: Symptoms) -> Finding | None:
    spec, training, trial = found.spec, found.spec.training, found.trial
    if trial is None or found.has_learned:
        return None
    if found.rate_times * ODD_RATE_TIMES <= 1 and (found.is_stuck or trial.practice < LEAST_PRACTICE):
        rate = f"Its learning_rate of {training.learning_rate:g} barely moves the weights."
        return Finding("not_learning", f"{found.standing} {rate} {to_make(remedies.usual_rate(spec))}.")
    # Adam rescales a clipped gradient, and the other optimizers choose their own steps.
    is_stifled = training.optimizer == "sgd" and training.clip_norm <= STIFLED_CLIP_NORM
    if found.is_stuck and is_stifled and (share := found.report.share_clipped or 0) > MOSTLY:
        clipped = f"Its clip_norm of {training.clip_norm:g} shrinks {share:.0%} of the updates."
        return Finding("not_learning", f"{found.standing} {clipped} {to_make({'training': {'clip_norm': 1.0}})}.")
    return None


def _flat_inputs(found: Symptoms) -> Finding | None:
    if not found.misses_outcomes or found.trial is None or found.trial.inputs_vary:
        return None
    return Finding("not_learning", f"{found.standing} No input has ever changed. Send covariates that vary.")


def _memory(found: Symptoms) -> Finding | None:
    spec, by_lag = found.spec, found.report.by_lag
    if not found.is_profiled or found.has_learned or spec.network.cell == "reservoir":
        return None
    arriving = (
        f"{found.far_share:.2g} times as much gradient reaches {len(by_lag) - 1} steps back as the nearest steps."
    )
    if found.far_share > GROWTH_TIMES:
        return _explosion(found, arriving)

    is_stuck = found.misses_outcomes and found.profile_is_of_trial
    evidence = f"{found.standing} {arriving}" if is_stuck else arriving
    is_gone = max(by_lag[GONE_WITHIN_STEPS:], default=math.inf) < GONE_SHARE * found.near
    # An elman cell may beat the constant a little by what its last few steps hold.
    is_lame = spec.network.cell == "elman" and found.barely_explains_outcomes and found.far_share < GONE_SHARE
    if is_gone or is_lame or (is_stuck and found.far_share < FADED_SHARE):
        cell = "lru" if spec.network.cell == remedies.GATED_CELL else remedies.GATED_CELL
        change = remedies.other_cell(spec, cell, found.report.longest_sequence)
        return Finding("vanishing", f"{evidence} The cell forgets what came earlier. {to_make(change)}.")
    is_wanted = is_stuck or (found.is_mature and found.far_share > found.tolerated_far_share)
    if found.is_cut and is_wanted and (change := remedies.longer_reach(spec, found.report.longest_sequence)):
        cut = "It is cut off there, so an older cause gets no credit."
        if is_stuck and spec.network.cell in UNGATED_CELLS:  # With more reach alone, these stay stuck.
            change = {"network": {"cell": remedies.GATED_CELL}} | change
        return Finding("window_too_short", f"{evidence} {cut} {to_make(change)}.")
    return None


def _unexplained(found: Symptoms) -> Finding | None:
    spec = found.spec
    if not found.misses_outcomes:
        return None
    if spec.network.cell == "reservoir":
        limit = "A reservoir learns only its readout."
    elif spec.training.method == "rtrl":
        limit = "Method 'rtrl' learns each step once, with no replay and no gated cell."
    elif spec.network.cell in UNGATED_CELLS:
        limit = f"The cell {spec.network.cell!r} has no gate to choose what it keeps."
    else:
        rest = "No setting was found at fault. Send more labels, or add covariates that explain the outcomes."
        return Finding("not_learning", f"{found.standing} {rest}")
    change = remedies.other_cell(spec, remedies.GATED_CELL, found.report.longest_sequence)
    return Finding("not_learning", f"{found.standing} {limit} {to_make(change)}.")


def _healthy(found: Symptoms) -> Finding:
    if not found.is_mature and not found.has_learned:
        verdict = f"No fault shows so far. Slow learning is judged after {PATIENCE_UPDATES} updates."
    else:
        verdict = "No fault shows in the gradients."
    return Finding("healthy", f"{found.standing} {verdict}".lstrip())
