"""Run the averaged networks over streams' new steps: scores for each step, and what forecasts start from."""

from collections.abc import Callable

import numpy as np
import torch

from bptt_engine.models.task import Predictions, Span, on_device
from bptt_engine.scoring.checker import Checker
from bptt_engine.scoring.judge import Block, Judge, Listener
from bptt_engine.state.cache import StreamCache, by_lane
from bptt_engine.state.layout import AUDITS_IN_FLIGHT, Progress
from bptt_engine.state.pages import Runs
from bptt_engine.state.report import READY_AFTER_UPDATES, Report, smoothed
from bptt_engine.state.tallies import COUNT
from bptt_engine.training.model import Branch, Model

BLOCK_FLOATS = 2**19
"""Streams advance in blocks of about this many floats of network output, which stay in the processor's cache."""
FLOATS_A_COLUMN, SPARE_STEPS = 10, 8
"""What a step takes for each column that is read, and how many steps' worth a lane's records take."""
QUALITY_AUDITS = 200.0
"""How many checked forecasts a model's skill looks back over."""
GROWN_UPDATES, LEAST_GROWTH = 2000, 0.015
"""A model with fewer looks back less far, or the errors of its first hours would long hide what it can do now."""
HIDDEN_NORM_RATE = 0.1


class Scorer:
    def __init__(
        self,
        model: Model,
        cache: StreamCache,
        progress: Progress,
        report: Report,
        *,
        keep: Callable[[np.ndarray, Runs], None],
        checker: Checker | None = None,
        listener: Listener | None = None,
    ) -> None:
        """`keep` is given the streams of each block, and their scored steps. Only new steps need a `checker`."""
        self._checker = checker
        self._model, self._cache, self._progress, self._report, self._keep = model, cache, progress, report, keep
        self.judge = Judge(model, cache, progress, listener)

    def claim(self, streams: np.ndarray, counts: np.ndarray) -> Callable[[], None]:
        """Count the next steps in these streams' rings as theirs, and return the work of scoring them."""
        cache, model = self._cache, self._model
        position = cache.position.edit(streams)
        first, maturity = position.steps[streams], model.maturity
        if len(starting := streams[first == position.sequence_start[streams]]):
            self._progress.open_sequences += len(starting)
            for task, _ in model.branches:
                task.start(cache, starting)
        position.steps[streams] = first + counts
        width = max(model.spec.network.hidden_size, FLOATS_A_COLUMN * cache.layout.width, model.most_classes)
        lane_floats = (int(counts.max(initial=1)) + SPARE_STEPS) * width
        size = max(1, BLOCK_FLOATS // (lane_floats * model.lanes))
        parts = (np.s_[start : start + size] for start in range(0, len(streams), size))
        blocks = [self.judge.prepare(Span(streams[part], first[part], counts[part])) for part in parts]

        @torch.no_grad()
        def score() -> None:
            for block in blocks:
                self._score(block, maturity)

        return score

    def _score(self, block: Block, maturity: int) -> None:
        """`maturity` is as it was at the claim, since learning may go on beside this."""
        span = block.span
        predictions = Predictions(*np.full((2, span.counts.sum(), len(self._cache.layout.predicted)), np.nan))
        for branch in self._model.branches:
            tally = self._predict(branch, span, predictions)
            if tally is not None and tally[:, COUNT].any():
                self._note_quality(tally, maturity)
        steps, heard, turns = self.judge.judge(block, predictions, maturity >= READY_AFTER_UPDATES)
        if self._checker:
            self._checker.check(self._cache, span.streams, span.counts, heard, predictions)
        self._keep(span.streams, Runs(self._cache.slots[span.streams], span.first, span.counts, steps))
        self.judge.tell(span, turns)

    def _predict(self, branch: Branch, span: Span, predictions: Predictions) -> np.ndarray | None:
        cache, task, network = self._cache, branch.task, branch.optimizer.average
        lanes, states = (
            task.lanes_of(span.streams),
            by_lane(cache.networks[task.name].serving.edit(span.streams).packed),
        )
        state = on_device(states[lanes], self._model.device)
        final, tally = task.serve(network, cache, self._progress, span, state, predictions)

        norms = torch.linalg.vector_norm(network.core.hidden(final), dim=1).numpy(force=True)
        states[lanes] = final.numpy(force=True)
        if not np.isfinite(mean_norm := float(norms.sum()) / len(norms)):
            states[lanes[~np.isfinite(norms)]] = 0  # Or one overflow would spoil the lane for good.
        elif branch is self._model.branches[0]:
            cache.hidden_norm.edit(span.streams).norm[span.streams] = norms[:: task.lanes]
            self._report.hidden_norm = smoothed(self._report.hidden_norm, mean_norm, HIDDEN_NORM_RATE)
        return tally

    def _note_quality(self, tally: np.ndarray, maturity: int) -> None:
        spec, memory = self._model.spec, QUALITY_AUDITS
        checked = tally[:, COUNT].sum() / min(spec.horizon, AUDITS_IN_FLIGHT)
        if spec.learning:
            memory *= np.sqrt(min(max(maturity / GROWN_UPDATES, LEAST_GROWTH), 1))
        decay = np.exp(-checked / max(memory, self._progress.open_sequences))
        self._report.note_quality(tally, decay, spec.horizon)
