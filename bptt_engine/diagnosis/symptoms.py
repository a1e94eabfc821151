"""A report's figures, as the questions that a diagnosis asks. The limits were fitted on generated problems."""

from statistics import fmean

from bptt_engine.spec import ModelSpec
from bptt_engine.state.report import LEAST_USUAL_LOSS, USUAL_RATES, Report

PATIENCE_UPDATES = 400
"""How long a model may learn nothing before that counts against it."""
LEAST_LABELS = 200
STUCK_SHARE, WEAK_SHARE, LEARNED_SHARE = 0.95, 0.8, 0.25
"""Of the best constant's loss."""
NEGLIGIBLE_LOSS = 1e-3
"""A constant with less leaves nothing to learn."""
ODD_RATE_TIMES = 10
"""A rate this far from the usual one can be blamed."""
DAMAGE_TIMES, YOUNG_DAMAGE_TIMES, HIGH_RATE_DAMAGE_TIMES = 2.0, 3.0, 1.25
LEAST_SHARE_CUT = 0.1
SHORT_REACH_STEPS = 16
TOLERATED_SHORT, TOLERATED_LONG, TOLERATED_WITH_TARGETS = 1 / 3, 0.5, 0.9
"""Of the nearest steps' gradient, what may be cut off. A sound forecaster's memory of the level keeps most alive."""


class Symptoms:
    def __init__(self, report: Report, spec: ModelSpec) -> None:
        self.report, self.spec = report, spec
        trial = report.trial
        is_current = trial and trial.learning_rate == spec.training.learning_rate
        has_grounds = trial and trial.labels >= LEAST_LABELS and report.status == "ready"
        self.trial = trial if is_current and has_grounds else None
        """The report's, if it says enough about the present weights and rate."""
        self.profile_is_of_trial = set(spec.targets or []) <= set(spec.categorical or [])
        """With numeric targets, the profile is of their network instead."""
        self.is_profiled = report.status == "ready" and bool(report.by_lag and report.profiled_losses)

    @property
    def is_mature(self) -> bool:
        if self.profile_is_of_trial:
            return self.trial is not None and self.trial.updates >= PATIENCE_UPDATES
        return self.report.maturity >= PATIENCE_UPDATES

    @property
    def rate_times(self) -> float:
        """The learning rate, as a multiple of the usual one."""
        training = self.spec.training
        return 1 if training.chooses_steps else training.learning_rate / USUAL_RATES[training.optimizer]

    def _stays_above(self, share: float) -> bool:
        if (trial := self.trial) is None or trial.updates < PATIENCE_UPDATES:
            return False
        return trial.constant_loss > NEGLIGIBLE_LOSS and trial.loss > share * trial.constant_loss

    @property
    def is_stuck(self) -> bool:
        return self._stays_above(STUCK_SHARE)

    @property
    def barely_explains_outcomes(self) -> bool:
        return self._stays_above(WEAK_SHARE) and not self.spec.targets

    @property
    def misses_outcomes(self) -> bool:
        """Targets may be pure chance, but whoever names outcomes expects the inputs to explain them."""
        return self.is_stuck and not self.spec.ends_take_a_step

    @property
    def has_learned(self) -> bool:
        if trial := self.trial:
            return trial.constant_loss <= NEGLIGIBLE_LOSS or trial.loss < LEARNED_SHARE * trial.constant_loss
        if not self.is_profiled:
            return False
        loss, untrained_loss = self.report.profiled_losses
        return loss < LEARNED_SHARE * untrained_loss

    @property
    def standing(self) -> str:
        """The trial in a sentence, if there is one."""
        if (trial := self.trial) is None:
            return ""
        if trial.constant_loss <= NEGLIGIBLE_LOSS:
            return "The labels are constant, so there is nothing more to learn."
        labels = "the labels of its epochs" if trial.repeated else "labels not yet learned"
        return (
            f"After {self.report.maturity:,} updates, its loss on {labels} is {trial.loss:.3g}, "
            f"and the best constant's is {trial.constant_loss:.3g}."
        )

    @property
    def damage(self) -> str:
        """A sentence, if training has made the model much worse than a new one."""
        if not self.is_profiled:
            return ""
        loss, untrained_loss = self.report.profiled_losses
        # One bad sample must not raise an alarm, so the loss of all recent updates has to agree.
        loss = min(loss, self.report.loss or loss)
        times = DAMAGE_TIMES if self.report.maturity >= PATIENCE_UPDATES else YOUNG_DAMAGE_TIMES
        if self.rate_times >= ODD_RATE_TIMES:
            times = HIGH_RATE_DAMAGE_TIMES
        if loss <= times * max(untrained_loss, LEAST_USUAL_LOSS):
            return ""
        return f"Training has raised the loss to {loss:.3g}, where an untrained model has {untrained_loss:.3g}."

    @property
    def near(self) -> float:
        """The most gradient in the profile's first quarter."""
        return max(self.report.by_lag[: self._quarter])

    @property
    def far_share(self) -> float:
        """The mean gradient in its last quarter, as a share of that."""
        return fmean(self.report.by_lag[-self._quarter :]) / self.near

    @property
    def _quarter(self) -> int:
        return max(1, len(self.report.by_lag) // 4)

    @property
    def tolerated_far_share(self) -> float:
        if len(self.report.by_lag) < SHORT_REACH_STEPS:
            return TOLERATED_SHORT
        return TOLERATED_WITH_TARGETS if self.spec.targets else TOLERATED_LONG

    @property
    def is_cut(self) -> bool:
        return self.spec.training.method == "truncated" and (self.report.share_cut or 0) > LEAST_SHARE_CUT
