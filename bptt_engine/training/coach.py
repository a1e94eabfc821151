"""Decide when windows fall due, batch them with replayed ones, and take the updates."""

import math

import numpy as np
from torch import Tensor

from bptt_engine.model import Model
from bptt_engine.state.report import Report
from bptt_engine.state.storage import Changes, Storage
from bptt_engine.streams.cache import StreamCache
from bptt_engine.towers.base import Tower, Windows
from bptt_engine.training import bptt, gradients
from bptt_engine.training.replay import ReplayPool

PAST_FOR_EACH_FRESH, PAST_IN_ALL, MOST_UPDATES_A_WINDOW = 8, 32, 4
"""Replayed windows beyond either bound for one update are spread over several, which learns faster."""
YOUTH_UPDATES, YOUTH_BOOST = 256, 4
"""A new model replays so much more, or a series of a few hundred steps would barely train it."""
MOST_ACTIVATIONS = 2**24
"""Steps times width in one pass: long sequences are learned in smaller batches."""


class Coach:
    def __init__(self, model: Model, cache: StreamCache, report: Report, storage: Storage) -> None:
        self.model, self.cache, self.report, self._storage = model, cache, report, storage
        self._pools: dict[str, ReplayPool] = {}

    @property
    def _stride(self) -> int:
        training = self.model.spec.training
        # One more for `full`, since the end of a sequence may be a step itself.
        return training.max_sequence_steps + 1 if training.method == "full" else training.window_steps

    def due_at(self, rows: np.ndarray) -> np.ndarray:
        """How many steps each stream must have for its next window. It depends on step numbers alone."""
        return self.cache["trained"][rows] + self._stride + self.cache.layout.lookahead

    def learn(self, rows: np.ndarray, due: np.ndarray, closing: np.ndarray) -> None:
        """Learn a window of each stream that is `due`, and all that is left of those whose sequence is `closing`."""
        cache = self.cache
        if not self.model.spec.learning:
            self._skip(rows[due])
            return
        while len(ready := rows[(due | closing) & (cache["trained"][rows] < cache["steps"][rows])]):
            stops = np.minimum(cache["trained"][ready] + self._stride, cache["steps"][ready])
            lanes = sum(tower.lanes for tower in self.model.towers)
            most_lanes = min(
                self.model.spec.training.batch_size, self._room(int((stops - cache["cursor"][ready]).max()))
            )
            size = max(1, most_lanes // lanes)
            for start in range(0, len(ready), size):
                self._learn(ready[start : start + size], stops[start : start + size])
            due = closing

    def _room(self, steps: int) -> int:
        """How many lanes of this length fit in one pass."""
        spec = self.model.spec
        width = max(spec.network.hidden_size * spec.network.layers, spec.horizon, int(self.model.stats.known.max()))
        return max(1, MOST_ACTIVATIONS // (min(steps, spec.training.recompute_steps or steps) * width))

    def _skip(self, rows: np.ndarray) -> None:
        """Pass over unlearned steps, so that learning can resume from the present."""
        cache = self.cache
        cache["trained"][rows] = cache["cursor"][rows] = cache["steps"][rows]
        for tower in self.model.towers:
            for name in ("state", *(field[0] for field in tower.carried_fields())):
                cache[f"training.{tower.name}.{name}"][rows] = cache[f"serving.{tower.name}.{name}"][rows]
            if self.model.spec.training.method == "rtrl":
                cache[f"training.{tower.name}.sensitivity"][rows] = 0
        cache.touch_training(rows)

    def _learn(self, rows: np.ndarray, stops: np.ndarray) -> None:
        """One window of each stream, ending before `stops`."""
        cache, model, training = self.cache, self.model, self.model.spec.training
        first, trained = cache["cursor"][rows], cache["trained"][rows]
        keep = np.maximum(stops - first - gradients.context_steps(model.spec, self.report), 0)
        fresh = {
            tower: self._windows(tower, rows, first, stops - first, trained - first, keep) for tower in model.towers
        }
        for tower, windows in fresh.items():
            tower.note(model.stats, windows)

        # Where the next window starts from. Plain truncation gets that from the update's own pass.
        plain = training.method != "rtrl" and np.array_equal(keep, stops - first)
        carried = {
            tower: bptt.carry(model.training[tower.name], windows, np.repeat(keep, tower.lanes))
            for tower, windows in fresh.items()
            if not plain
        }
        rates = {tower: self._replay_rate(tower) for tower in fresh}
        splits = (rate * max(1 / PAST_FOR_EACH_FRESH, len(fresh[tower]) / PAST_IN_ALL) for tower, rate in rates.items())
        updates = min(max(1, math.ceil(max(splits))), MOST_UPDATES_A_WINDOW)
        wanted = {tower: round(rate * len(fresh[tower]) / updates) for tower, rate in rates.items()}
        past = self._recall(wanted)
        batches = {tower: w.joined(past[tower]) if tower in past else w for tower, w in fresh.items()}
        passes = self._update(batches, fresh_streams=len(rows))

        for tower, windows in fresh.items():
            lanes, done = tower.lanes_of(rows), passes[tower]
            state, sensitivity = carried.get(tower) or (done.state.detach().numpy()[: len(windows)], None)
            for name, values in (("state", state), ("sensitivity", sensitivity)):
                if values is not None:
                    sound = np.isfinite(values.sum(axis=1, keepdims=True))
                    cache.by_lane(f"training.{tower.name}.{name}")[lanes] = np.where(sound, values, 0)
            if rates[tower] and (useful := done.loss.targets[: len(windows)] > 0).any():
                self._pools[tower.name].add(windows.lanes(useful))
        self._recognize(rows, trained, stops)
        cache["trained"][rows], cache["cursor"][rows] = stops, first + keep
        cache.touch_training(rows)
        self.report.steps_trained += int((stops - trained).sum())
        model.changed = True

        if any(done.loss.targets[: len(fresh[tower])].any() for tower, done in passes.items()):
            young = training.replay == "auto" and any(wanted.values()) and self.report.maturity < YOUTH_UPDATES
            for _ in range(updates * (YOUTH_BOOST if young else 1) - 1):
                self._update(self._recall(wanted))

    def _windows(
        self,
        tower: Tower,
        rows: np.ndarray,
        first: np.ndarray,
        lengths: np.ndarray,
        skips: np.ndarray,
        keep: np.ndarray,
    ) -> Windows:
        cache, lanes, prefix = self.cache, tower.lanes_of(rows), f"training.{tower.name}"
        rtrl = self.model.spec.training.method == "rtrl"
        windows = Windows(
            tower.encode(cache, "training", rows, first, lengths, keep),
            np.repeat(lengths, tower.lanes),
            np.repeat(skips, tower.lanes),
            cache.by_lane(f"{prefix}.state")[lanes],
            cache.by_lane(f"{prefix}.sensitivity")[lanes] if rtrl else None,
        )
        if tower.name not in self._pools and self._replay_rate(tower):
            network, training = self.model.training[tower.name], self.model.spec.training
            self._pools[tower.name] = ReplayPool(
                tower.name, self._storage, width=windows.rows.shape[2], margin=network.margin,
                state_size=network.core.state_size, usual_steps=training.window_steps,
                longest=training.longest_pass + 1,
            )  # fmt: skip
        return windows

    def _replay_rate(self, tower: Tower) -> float:
        """Past windows for each fresh one. A model with many lanes has fresh variety enough."""
        training = self.model.spec.training
        if training.replay != "auto":
            return training.replay
        rate = tower.replay_rate(max(1, self.report.open_sequences))
        return rate if rate >= 0.5 and training.method != "rtrl" else 0

    def _recall(self, wanted: dict[Tower, int]) -> dict[Tower, Windows]:
        if not any(wanted.values()):
            return {}
        # Drawn afresh from the count of updates, so that there is no random state to lose in a restart.
        random = np.random.default_rng([self.model.spec.seed, self.report.updates])
        pools = {tower: self._pools[tower.name] for tower, count in wanted.items() if count}
        return {
            tower: pool.sample(min(wanted[tower], len(pool), self._room(pool.longest_held)), random)
            for tower, pool in pools.items()
            if len(pool)
        }

    def _update(self, batches: dict[Tower, Windows], fresh_streams: int = 0) -> dict[Tower, bptt.Pass]:
        model, report, training = self.model, self.report, self.model.spec.training

        def run(tower: Tower) -> bptt.Pass:
            return bptt.forward(model.training[tower.name], batches[tower], training.recompute_steps)

        passes = {tower: run(tower) for tower in batches}
        for tower, windows in batches.items():
            if (spoiled := ~np.isfinite(passes[tower].loss.by_lane + windows.state.sum(axis=1))).any():
                report.lanes_skipped += int(spoiled.sum())
                batches[tower] = windows.without(spoiled)
                passes[tower] = run(tower)
        taught = [tower for tower in batches if passes[tower].loss.targets.any()]
        if not taught:
            return passes

        def mean_loss(done: list[bptt.Pass]) -> Tensor:
            means = [loss.total / loss.targets.sum() for loss, _ in done]
            return sum(means[1:], means[0])

        tower = taught[0]
        targets, fresh = passes[tower].loss.targets, fresh_streams * tower.lanes
        if profiling := gradients.profile_due(report) and targets[:fresh].any():
            network = model.training[tower.name]
            gradients.note_profile(report, gradients.take_profile(network, batches[tower], targets, fresh))
        step = model.updater.step(
            mean_loss([passes[tower] for tower in taught]), lambda: mean_loss([*map(run, taught)])
        )
        if not np.isfinite(step.norm):
            report.lanes_skipped += sum(len(batches[tower]) for tower in taught)
            report.note_overflow()
            return passes
        report.note_update(step.norm, step.loss, training.clip_norm)
        if profiling or report.updates % gradients.LAYERS_EVERY == 0:
            report.by_layer = model.updater.layer_norms(step)
        return passes

    def _recognize(self, rows: np.ndarray, first: np.ndarray, stops: np.ndarray) -> None:
        """Categories count as known once a window that has them was learned."""
        layout = self.cache.layout
        if len(layout.categorical):
            steps = np.minimum(first[:, None] + np.arange((stops - first).max()), stops[:, None] - 1)
            for column in layout.categorical.tolist():
                ids = self.cache["ring"][rows[:, None], column, steps % layout.ring_steps]
                self.model.recognize(column, int(np.fmax.reduce(ids, axis=None, initial=0)) + 1)

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pool in self._pools.values())

    @property
    def unexported_bytes(self) -> int:
        return sum(pool.unexported_bytes for pool in self._pools.values())

    def export(self, changes: Changes) -> None:
        for pool in self._pools.values():
            pool.export(changes)
