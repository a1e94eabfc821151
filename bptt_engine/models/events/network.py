"""The network that predicts categories and outcomes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bptt_engine.models.interface import Embeddings, Loss, Network, Readout, Window
from bptt_engine.network.cores import CoreFactory
from bptt_engine.sizes import embedding_size
from bptt_engine.spec import ModelSpec
from bptt_engine.state.vocabulary import END, OTHER

OPENING_STATE = 0.5
"""What a readout sees before a sequence's first step. From zeros, only its bias could learn how sequences open."""
GAP_GAIN = 4.0
"""The vectors for gaps begin near zero. This lets them grow as large as the other inputs in a hundred updates."""
FIRST_GAP_SIZE = 1e-3
"""Not zero, or no gradient would ever reach them beside inputs that do not vary."""


class EventSizes(NamedTuple):
    numbers: int
    embedded: Sequence[int]
    """For each categorical input, the ids that it has room for."""
    targets: Sequence[int]
    """The same for each categorical target, which is predicted before it is read."""
    labels: Sequence[int]
    """The same for each categorical outcome, which is never read."""
    numeric_outcomes: int
    gap_bins: int = 0
    """Zero if there is no time between events."""


@dataclass(frozen=True)
class EventWindow(Window):
    previous_numbers: Tensor
    previous_categories: Tensor
    """The inputs of the step before."""
    classes: Tensor
    """The class that came in each categorical target and outcome, or -1. A class is an id less `END`."""
    outcomes: Tensor
    """The numeric outcomes, scaled; NaN where unknown."""
    known: tuple[int, ...]
    """For each column of `classes`, how many ids are in use."""
    gaps: Tensor | None = None
    """The time since the step before, as a position among the bins; NaN where unknown."""


class EventOutputs(NamedTuple):
    log_probabilities: list[Tensor]
    """For each column of the window's `classes`, (steps, lanes, classes)."""
    outcomes: Tensor | None
    gaps: Tensor | None
    """(steps, lanes, bins): log-probabilities of each step's gap, from before that step."""


class EventNetwork(Network):
    weight_decay = 0.05

    def __init__(
        self, spec: ModelSpec, sizes: EventSizes, generator: torch.Generator, core: CoreFactory | None = None
    ) -> None:
        embeddings = Embeddings(sizes.embedded, embedding_size(spec.network.hidden_size), generator)
        super().__init__(spec, sizes.numbers, embeddings, generator, core)
        self.targets = len(sizes.targets)
        self.mealy = spec.network.readout == "mealy"
        self.classifiers = nn.ModuleList(
            Readout(spec, self.input_size, capacity) for capacity in (*sizes.targets, *sizes.labels)
        )
        self.regressor = Readout(spec, self.input_size, sizes.numeric_outcomes) if sizes.numeric_outcomes else None
        gap_vectors = FIRST_GAP_SIZE * torch.randn(sizes.gap_bins + 1, self.input_size, generator=generator)
        self.gap_vectors = nn.Parameter(gap_vectors) if sizes.gap_bins else None
        self.gap_readout = Readout(spec, self.input_size, sizes.gap_bins) if sizes.gap_bins and self.targets else None
        self.exact = spec.training.needs_exact_gradient

    def embed(self, window: Window) -> Tensor:
        """A gap adds a vector between those of the two nearest edges of bins."""
        assert isinstance(window, EventWindow)
        inputs = super().embed(window)
        if self.gap_vectors is None or window.gaps is None:
            return inputs
        gaps = window.gaps.nan_to_num()
        below, above = (nn.functional.embedding(gaps.long() + edge, self.gap_vectors) for edge in (0, 1))
        return inputs + GAP_GAIN * ~window.gaps.isnan()[..., None] * below.lerp(above, gaps.frac()[..., None])

    def read_out(self, window: EventWindow, inputs: Tensor, initial: Tensor, hidden: Tensor) -> EventOutputs:
        readings = [(hidden, inputs)] * len(self.classifiers)
        if self.targets:
            before = self.core.hidden(initial)
            before = before + OPENING_STATE * ~before.any(1, keepdim=True)
            previous = self.embeddings(window.previous_numbers, window.previous_categories) if self.mealy else inputs
            readings[: self.targets] = [(torch.cat([before[None], hidden[:-1]]), previous)] * self.targets
        return EventOutputs(
            [self.classify(index, window.known[index], *reading) for index, reading in enumerate(readings)],
            None if self.regressor is None else self.regressor(hidden, inputs),
            self.next_gap(*readings[0]) if self.gap_readout else None,
        )

    def next_gap(self, hidden: Tensor, inputs: Tensor) -> Tensor:
        """The state is there for the user's columns, so this reads it without shaping it."""
        assert self.gap_readout is not None
        if not self.exact:
            hidden, inputs = hidden.detach(), inputs.detach()
        return self.gap_readout(hidden, inputs).log_softmax(-1)

    def classify(self, index: int, known: int, hidden: Tensor, inputs: Tensor) -> Tensor:
        """Log-probabilities of a column's ids from `END` on: `MISSING` is no class."""
        return self.classifiers[index](hidden, inputs)[..., END:known].log_softmax(-1)

    def surprises(self, outputs: EventOutputs, window: EventWindow) -> list[Tensor]:
        """For each column of `classes`, (steps, lanes) in nats. They mean nothing where no class came."""
        came = window.classes.clamp(min=0)
        return [-found.gather(2, came[..., at, None])[..., 0] for at, found in enumerate(outputs.log_probabilities)]

    def loss(self, outputs: EventOutputs, window: EventWindow) -> Loss:
        counted = window.counted()[..., None]
        errors, known = self.surprises(outputs, window), counted & (window.classes >= 0)
        if outputs.outcomes is not None:
            actual = window.outcomes.nan_to_num()
            errors += nn.functional.smooth_l1_loss(outputs.outcomes, actual, reduction="none").unbind(2)
            known = torch.cat([known, counted & ~window.outcomes.isnan()], dim=2)
        terms = [error.where(mask, 0).sum(0) for error, mask in zip(errors, known.unbind(2), strict=True)]
        by_lane = sum(terms[1:], terms[0])
        total = by_lane.sum()
        if outputs.gaps is not None and window.gaps is not None:
            came = window.gaps.nan_to_num().long()[..., None]
            timing = -outputs.gaps.gather(2, came).where(counted & ~window.gaps.isnan()[..., None], 0).sum()
            total = total + (timing if self.exact else timing - timing.detach())  # The reported loss is the columns'.
        return Loss(total, by_lane.numpy(force=True), known.numpy(force=True).sum(axis=(0, 2)))

    @torch.no_grad()
    def split_other(self, index: int, ids: slice) -> None:
        """So far these ids were predicted as `OTHER`, which makes that the best first guess for each."""
        for weight in self.classifiers[index].parameters():
            weight[..., ids] = weight[..., OTHER, None]
