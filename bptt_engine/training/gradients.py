"""Keep the profile of gradient by lag, and set the reach of backpropagation from it."""

import numpy as np

from bptt_engine.data.report import Report
from bptt_engine.data.spec import TrainingSpec

PROFILE_EVERY = 64
LAYERS_EVERY = 16
PROFILE_RATE = 0.25
NEGLIGIBLE = 0.05
"""Share of the peak below which gradient is not worth following further back."""


def profile_due(report: Report) -> bool:
    """Often at first, and then rarely enough to cost under 2%."""
    return report.updates - report.profiled_at >= min(PROFILE_EVERY, report.profiled_at)


def note_profile(report: Report, profile: np.ndarray | None) -> None:
    if profile is None:  # The sampled step had no target: try again soon, but not at every update.
        report.profiled_at = min(report.profiled_at + 4, report.updates + 1)
        return
    known = np.array(report.by_lag)
    shared = min(len(known), len(profile))
    blend = known[:shared] + PROFILE_RATE * (profile[:shared] - known[:shared])
    report.by_lag = np.concatenate([blend, profile[shared:], known[shared:] * (1 - PROFILE_RATE)]).tolist()
    report.profiled_at = report.updates + 1


def context_steps(training: TrainingSpec, report: Report) -> int:
    """How far before a window its gradients reach."""
    if training.backprop_steps != "auto":
        return training.backprop_steps - training.window_steps if training.backprop_steps else 0
    profile = np.array(report.by_lag)
    reached = np.flatnonzero(profile > NEGLIGIBLE * profile.max(initial=0)).max(initial=0)
    return min(int(reached), training.longest_pass - training.window_steps)
