"""What keeps a model from learning, read from its report, and what would help."""

from typing import Any

import msgspec

from bptt_engine.diagnosis.findings import DIAGNOSES, Diagnosis, diagnose
from bptt_engine.spec import ModelSpec
from bptt_engine.state.report import Report

__all__ = ["DIAGNOSES", "Diagnosis", "diagnose", "gradients"]


def gradients(report: Report, spec: ModelSpec) -> dict[str, Any]:
    return {
        "norm": report.norm,
        "clip_norm": spec.training.clip_norm,
        "share_clipped": report.share_clipped,
        "hidden_norm": report.hidden_norm,
        "by_layer": report.by_layer,
        "by_lag": report.by_lag,
        **diagnose(report, spec)._asdict(),
        "history": msgspec.to_builtins(report.history),
    }
