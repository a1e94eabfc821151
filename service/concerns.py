"""What is wrong with a model, if anything, and how grave it is."""

import time
from collections.abc import Iterable
from typing import Literal, get_args

from bptt_engine.diagnosis import diagnose
from workers.store.model_state import ModelState

Concern = Literal[
    "exploding", "set_aside", "dropped", "vanishing", "not_learning", "worse_than_naive", "window_too_short"
]
"""Gravest first."""
CONCERNS: tuple[Concern, ...] = get_args(Concern)

LEAST_SOUND_SKILL = -0.05
"""As in the alert rule: on a random walk nothing beats naive, and skill hovers around 0."""
DROPPED_SECONDS = 24 * 3600
"""How long dropped events stay a concern."""


def concerns(model: ModelState) -> list[Concern]:
    report = model.report
    found: set[str] = {diagnose(report, model.spec).diagnosis}
    if model.set_aside:
        found.add("set_aside")
    if time.time() - model.dropped_at < DROPPED_SECONDS:
        found.add("dropped")
    if report.status == "ready" and (report.skill or 0) < LEAST_SOUND_SKILL:
        found.add("worse_than_naive")
    return [concern for concern in CONCERNS if concern in found]


def gravest_first(models: Iterable[ModelState]) -> list[str]:
    """The models' names. Equals keep their order."""
    ranks = {model.name: min(map(CONCERNS.index, concerns(model)), default=len(CONCERNS)) for model in models}
    return sorted(ranks, key=ranks.__getitem__)
