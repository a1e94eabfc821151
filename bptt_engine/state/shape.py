"""What a model's files are laid out for. That lags behind its spec until a migration has run."""

from typing import Literal

import msgspec

from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import FORMAT_FILE, FORMAT_VERSION, WEIGHTS_FILE
from bptt_engine.state.storage import Range, Storage

SHAPE_RANGES: list[Range] = [(FORMAT_FILE, 0, None), (WEIGHTS_FILE, 0, 1)]


class Shape(msgspec.Struct, frozen=True):
    covariates: list[str]
    future_covariates: list[str]
    version: int = FORMAT_VERSION
    """The format of the weights."""
    stage: Literal["moving", "learning", "ready"] = "ready"
    """While streams are `moving`, nothing of them can be read. While the model is `learning`, all but forecasts can."""
    unmoved_slots: int = 0
    """While columns are added, the slots below this one still have the old layout."""

    @staticmethod
    def of(spec: ModelSpec) -> "Shape":
        return Shape(spec.covariates, spec.future_covariates)

    @staticmethod
    def decode(spec: ModelSpec, stored: bytes, has_weights: bool) -> "Shape":
        """Format 1 had no file for this, and neither has a model that was never stored."""
        if stored:
            return msgspec.json.decode(stored, type=Shape)
        return Shape(spec.covariates, [], version=1, stage="moving") if has_weights else Shape.of(spec)

    @staticmethod
    def read(spec: ModelSpec, storage: Storage) -> "Shape":
        stored, weights = storage.read(SHAPE_RANGES)
        return Shape.decode(spec, stored, bool(weights))

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    def narrowed(self, spec: ModelSpec) -> ModelSpec:
        """The spec without the covariates that the files have no place for yet."""
        return spec.with_covariates(self.covariates, self.future_covariates)
