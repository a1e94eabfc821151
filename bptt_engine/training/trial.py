"""Hold the event network against the best constant, on labels that neither has learned yet."""

import numpy as np

from bptt_engine.models.events.network import EventWindow
from bptt_engine.state.report import LEAST_USUAL_LOSS, USUAL_RATES, Report, Trial
from bptt_engine.state.vocabulary import END, FIRST_LABEL
from bptt_engine.training.health import WORST_LOSS_TIMES
from bptt_engine.training.model import Branch
from bptt_engine.training.optimizer import Update

RECENT_SHARE, RECENT_LABELS = 0.2, (100, 4000)
"""Losses are averaged over about this share of the labels so far, within these bounds."""
CONSTANT_MEMORY = 20_000
"""Labels over which the constant is fitted."""


def note_update(report: Report, branch: Branch, window: EventWindow, update: Update, fresh: int) -> None:
    """The window's first `fresh` lanes had not been learned when the update's loss was measured."""
    training = branch.optimizer.training
    trial = report.trial = report.trial or Trial(training.learning_rate, practice=branch.optimizer.updates - 1)
    if trial.learning_rate != training.learning_rate:  # A new rate is not judged by what the old one did.
        trial = report.trial = Trial(training.learning_rate, trial.practice)
    trial.updates += 1
    trial.practice += min(1, training.learning_rate / USUAL_RATES.get(training.optimizer, training.learning_rate))
    if not (labels := int(update.loss.targets[:fresh].sum())):
        return

    constant_loss = _try_constant(trial, window, fresh) / labels
    worst = WORST_LOSS_TIMES * max(constant_loss, LEAST_USUAL_LOSS)
    loss = min(float(update.loss.by_lane[:fresh].sum()) / labels, worst)
    trial.labels += labels
    least, most = RECENT_LABELS
    rate = min(1, labels / min(trial.labels, max(least, RECENT_SHARE * trial.labels), most))
    trial.loss += rate * (loss - trial.loss)
    trial.constant_loss += rate * (constant_loss - trial.constant_loss)
    trial.inputs_vary = trial.inputs_vary or _inputs_vary(branch)


def _try_constant(trial: Trial, window: EventWindow, fresh: int) -> float:
    """The constant's summed loss on the fresh labels. It is then fitted to them, as the network is."""
    counted = window.counted().numpy(force=True)[:, :fresh]
    classes, outcomes = (labels.numpy(force=True)[:, :fresh][counted].T for labels in (window.classes, window.outcomes))
    trial.class_counts = trial.class_counts or [b""] * len(classes)
    trial.levels = trial.levels or [(0.0, 0)] * len(outcomes)
    total = 0.0
    for column, came in enumerate(classes):
        room = window.known[column] - END
        loss, trial.class_counts[column] = _try_shares(trial.class_counts[column], came[came >= 0], room)
        total += loss
    for column, values in enumerate(outcomes):
        loss, trial.levels[column] = _try_level(*trial.levels[column], values[~np.isnan(values)])
        total += loss
    return total


def _try_shares(stored: bytes, came: np.ndarray, classes: int) -> tuple[float, bytes]:
    """Cross-entropy of each class's share so far. All classes share one imagined label, so that none is impossible."""
    counts = np.zeros(classes, np.float32)
    counts[: len(stored) // counts.itemsize] = np.frombuffer(stored, np.float32)
    loss = -np.log((counts[came] + 1 / classes) / (counts.sum() + 1)).sum()
    counts *= np.exp(-len(came) / CONSTANT_MEMORY)
    counts += np.bincount(came, minlength=classes)
    return float(loss), counts.tobytes()


def _try_level(level: float, seen: int, values: np.ndarray) -> tuple[float, tuple[float, int]]:
    """The network's Huber loss for one level, and that level a step nearer to the least loss."""
    errors = values - level
    slopes = errors.clip(-1, 1)
    seen = min(seen, CONSTANT_MEMORY) + len(values)
    return float(slopes @ (errors - slopes / 2)), (level + float(slopes.sum()) / max(seen, 1), seen)


def _inputs_vary(branch: Branch) -> bool:
    stats, spec = branch.task.stats, branch.task.spec
    inputs = np.s_[: len(spec.columns) - len(spec.outcomes)]
    _, _, spreads = stats.moments[inputs].T
    return bool(spreads.any() or (stats.known[inputs] > FIRST_LABEL + 1).any())
