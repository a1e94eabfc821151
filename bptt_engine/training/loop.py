"""Gather the windows that have fallen due into batches, with replayed ones, and take the updates."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from bptt_engine.models.events.network import EventWindow
from bptt_engine.models.events.task import EventTask
from bptt_engine.models.task import Excerpts, Span, on_device
from bptt_engine.spec import MAX_LIVE_BACKPROP_STEPS
from bptt_engine.state.cache import StreamCache, by_lane
from bptt_engine.state.layout import Progress
from bptt_engine.state.report import Report
from bptt_engine.state.storage import Changes, Storage
from bptt_engine.training import health, reach, schedule, trial
from bptt_engine.training.methods import Carried
from bptt_engine.training.model import Branch, Model
from bptt_engine.training.optimizer import Update
from bptt_engine.training.replay import Owners, PoolShape, ReplayPool
from bptt_engine.training.step import train_step, unroll

_NO_STRIDES = np.zeros(0, np.int64)


class Batch(NamedTuple):
    """Lanes for one update: first the fresh ones, if any, and then replayed ones."""

    excerpts: Excerpts
    states: np.ndarray
    sensitivities: np.ndarray | None
    strides: np.ndarray
    """For each fresh lane, the steps after which its next window begins."""

    def joined(self, past: "Batch | None") -> "Batch":
        if past is None:
            return self
        return Batch(
            self.excerpts.joined(past.excerpts), np.concatenate([self.states, past.states]), None, self.strides
        )

    def without(self, spoiled: np.ndarray) -> "Batch":
        """The spoiled lanes keep their places, but have no steps and a fresh state."""
        sensitivities = None if self.sensitivities is None else np.where(spoiled[:, None], 0, self.sensitivities)
        strides = np.where(spoiled[: len(self.strides)], 0, self.strides)
        return Batch(self.excerpts.without(spoiled), np.where(spoiled[:, None], 0, self.states), sensitivities, strides)


class TrainingLoop:
    def __init__(self, model: Model, progress: Progress, report: Report, storage: Storage) -> None:
        self._model, self._progress, self._report, self._storage = model, progress, report, storage
        self._pools: dict[str, ReplayPool] = {}

    @property
    def _crowd(self) -> int:
        """About how many of the whole model's sequences are open."""
        return self._progress.open_sequences * self._model.spec.shards

    def due_at(self, cache: StreamCache, streams: np.ndarray) -> np.ndarray:
        """How many steps each stream must have for its next window. It depends on step numbers alone."""
        return cache.learned.view.until[streams] + self._model.method.window_steps + cache.layout.lookahead

    def learn(self, cache: StreamCache, streams: np.ndarray, due: np.ndarray, closing: np.ndarray) -> Iterator[None]:
        """Learn a window of each stream that is `due`, and all that is left of those whose sequence is `closing`.

        It pauses after each batch.
        """
        if not self._model.spec.learning:
            self.skip(cache, streams[due])
            return
        if len(ended := streams[closing]):
            lengths = cache.position.view.steps[ended] - cache.position.view.sequence_start[ended]
            self._report.longest_sequence = max(self._report.longest_sequence, int(lengths.max()))
        for batch, stops in self.batches(cache, streams, due, closing):
            self._report.steps_trained += int((stops - cache.learned.view.until[batch]).sum())
            self.take_windows(cache, batch, stops)
            yield

    def batches(
        self, cache: StreamCache, streams: np.ndarray, due: np.ndarray, closing: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Streams, and the steps before which their next windows end. Each batch must be taken before the next."""
        model, steps, learned = self._model, cache.position.view.steps, cache.learned.view
        while len(ready := streams[(due | closing) & (learned.until[streams] < steps[streams])]):
            stops = np.minimum(learned.until[ready] + model.method.window_steps, steps[ready])
            longest = int((stops - learned.cursor[ready] + self._steps_short(cache, ready, stops)).max())
            size = schedule.streams_a_batch(model.spec, model.lanes, longest, model.most_classes)
            for start in range(0, len(ready), size):
                yield ready[start : start + size], stops[start : start + size]
            due = closing

    def skip(self, cache: StreamCache, streams: np.ndarray) -> None:
        """Pass over unlearned steps, so that learning can resume from the present."""
        learned = cache.learned.edit(streams)
        learned.until[streams] = learned.cursor[streams] = cache.position.view.steps[streams]
        cache.previous_window.reset(streams)
        for task, _ in self._model.branches:
            state = cache.networks[task.name]
            state.training.copy(streams, state.serving, streams)
            state.sensitivity.reset(streams)
            task.skip(cache, streams)

    def take_windows(
        self,
        cache: StreamCache,
        streams: np.ndarray,
        stops: np.ndarray,
        *,
        update: bool = True,
        most_replay: float = np.inf,
        repeated: bool = False,
    ) -> None:
        """Move each stream's training state over one window, and keep that window for replay.

        `most_replay` bounds what `"replay": "auto"` comes to. A `repeated` window has been learned before.
        """
        model, learned = self._model, cache.learned.edit(streams)
        training, until = model.spec.training, learned.until[streams]
        # Just after backprop_steps was lowered, the cursor can lie before what the ring holds.
        first = np.maximum(learned.cursor[streams], until - max(1, training.longest_pass - training.window_steps))
        span = Span(streams, first, stops - first)
        strides = np.maximum(span.counts - model.method.overlap(self._progress.by_lag), 0)
        plans = []
        for branch in model.branches:
            own = self._with_full_reach(branch, cache, span, strides) if isinstance(branch.task, EventTask) else span
            fresh = self._fresh_batch(branch, cache, own, until - own.first, first + strides - own.first)
            if update and not repeated:  # Scales that moved would leave the averaged weights behind.
                branch.task.note(fresh.excerpts)
            plans.append(self._take_batch(branch, cache, own, fresh, update, most_replay))
        learned.until[streams], learned.cursor[streams] = stops, first + strides
        if not update:
            return
        self._recognize_categories(cache, Span(streams, until, stops - until))
        model.changed = True
        if self._report.trial:
            self._report.trial.repeated = repeated
        for branch, plan in zip(model.branches, plans, strict=True):
            for _ in range(plan.updates - 1):
                if past := self._recall(branch, plan.replayed):
                    self._update(branch, past)

    def _steps_short(self, cache: StreamCache, streams: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """How much earlier each window could begin, since its sequence ended before it was full."""
        missing = cache.learned.view.until[streams] + self._model.method.window_steps - stops
        return np.minimum(missing, cache.previous_window.view.stride[streams])

    def _with_full_reach(self, branch: Branch, cache: StreamCache, span: Span, strides: np.ndarray) -> Span:
        if self._model.spec.training.method != "truncated":
            return span
        back = self._steps_short(cache, span.streams, span.first + span.counts)
        if back.any():
            with self._seeded(branch):
                reach.move_states_back(branch, cache, span, back, self._model.device)
        reach.keep_beginnings(branch, cache, span.streams, strides + back)
        return Span(span.streams, span.first - back, span.counts + back)

    def _fresh_batch(
        self, branch: Branch, cache: StreamCache, span: Span, skips: np.ndarray, strides: np.ndarray
    ) -> Batch:
        task = branch.task
        state, lanes = cache.networks[task.name], task.lanes_of(span.streams)
        sensitivities = by_lane(state.sensitivity.view.packed)
        return Batch(
            task.excerpts(cache, span, skips, strides, self._crowd, branch.optimizer.updates),
            by_lane(state.training.view.packed)[lanes],
            sensitivities[lanes] if sensitivities.shape[1] else None,
            strides.repeat(task.lanes),
        )

    def _take_batch(
        self, branch: Branch, cache: StreamCache, span: Span, fresh: Batch, update: bool, most_replay: float
    ) -> schedule.Plan:
        """Return what replay these windows have earned."""
        task, model, lanes = branch.task, self._model, len(fresh.strides)
        labelled_share = task.labelled_share(fresh.excerpts)
        crowd = max(1, round(self._crowd * labelled_share))
        auto_rate = task.replay_rate(crowd) if model.method.can_replay else 0
        age = branch.optimizer.updates // model.spec.shards + 1  # Updates that are taken side by side teach less.
        rate = schedule.replay_rate(model.spec, min(auto_rate, most_replay), age, task.appetite)
        new = schedule.Fresh(lanes, int(fresh.excerpts.lengths.sum()), labelled_share)
        plan = schedule.plan_updates(model.spec, new, rate, age, task.appetite)
        if update:
            following, targets = self._update(branch, fresh.joined(self._recall(branch, plan.replayed)))
        else:
            following, targets = self._look(branch, fresh)

        state = cache.networks[task.name]
        for cached, tensor in ((state.training, following.state), (state.sensitivity, following.sensitivity)):
            if tensor is not None:
                values = tensor.numpy(force=True)
                sound = np.isfinite(values.sum(axis=1, keepdims=True))
                by_lane(cached.edit(span.streams).packed)[task.lanes_of(span.streams)] = np.where(sound, values, 0)

        if not (useful := targets[:lanes] > 0).any():
            return schedule.Plan(replayed=0, updates=1)
        if rate:
            slots, stops = cache.slots[span.streams], span.first + span.counts
            owners = Owners(slots.repeat(task.lanes)[useful], stops.repeat(task.lanes)[useful])
            self._pool(branch).add(fresh.excerpts.lanes(useful), fresh.states[useful], owners)
        return plan

    def _update(self, branch: Branch, batch: Batch) -> tuple[Carried, np.ndarray]:
        """Return where the fresh lanes go on from, and how many targets each lane had."""
        following, update = self._step(branch, batch)
        if not np.isfinite(update.norm):
            spoiled = ~np.isfinite(update.loss.by_lane + batch.states.sum(axis=1))
            if spoiled.any():
                self._report.lanes_skipped += int(spoiled.sum())
                following, update = self._step(branch, batch.without(spoiled))
        health.note_update(self._report, branch, update)
        self._report.maturity = self._model.maturity
        return following, update.loss.targets

    def _step(self, branch: Branch, batch: Batch) -> tuple[Carried, Update]:
        model, optimizer = self._model, branch.optimizer
        window, carried = branch.task.window(batch.excerpts, model.device), self._carried(batch)
        with self._seeded(branch):
            if branch is model.branches[0] and len(batch.strides):
                health.profile_if_due(
                    self._progress, self._report, optimizer, window, carried.state, len(batch.strides)
                )
            following, update = train_step(optimizer.network, model.method, optimizer, window, carried, batch.strides)
        if isinstance(window, EventWindow) and np.isfinite(update.norm):
            trial.note_update(self._report, branch, window, update, len(batch.strides))
        return following, update

    @torch.no_grad()
    def _look(self, branch: Branch, batch: Batch) -> tuple[Carried, np.ndarray]:
        """What `_update` returns, without the update."""
        network, method = branch.optimizer.network, self._model.method
        steps_alone = batch.excerpts._replace(origins=batch.excerpts.origins[:, :0])  # Origins move no state.
        window, carried = branch.task.window(steps_alone, self._model.device), self._carried(batch)
        with self._seeded(branch):
            loss, final = unroll(network, window, carried.state, method.recompute_steps)
            return method.carry(network, window, carried, final, batch.strides), loss.targets

    def _carried(self, batch: Batch) -> Carried:
        device = self._model.device
        sensitivities = None if batch.sensitivities is None else on_device(batch.sensitivities, device)
        return Carried(on_device(batch.states, device), sensitivities)

    def _seed(self, branch: Branch) -> list[int]:
        """All chance is drawn afresh from the count of updates, so there is no random state to lose in a restart."""
        return [self._model.spec.seed, branch.optimizer.updates]

    @contextmanager
    def _seeded(self, branch: Branch) -> Iterator[None]:
        if not branch.optimizer.network.is_random:
            yield
            return
        with torch.random.fork_rng(devices=[self._model.device] if self._model.device.type == "cuda" else []):
            torch.manual_seed(np.random.SeedSequence(self._seed(branch)).generate_state(1).item())
            yield

    def _recall(self, branch: Branch, wanted: int) -> Batch | None:
        if not wanted or not len(pool := self._pool(branch)):
            return None
        room = schedule.most_lanes(self._model.spec, pool.longest_held, self._model.most_classes)
        excerpts, states = pool.sample(min(wanted, len(pool), room), np.random.default_rng(self._seed(branch)))
        return Batch(excerpts, states, None, _NO_STRIDES)

    def _recognize_categories(self, cache: StreamCache, span: Span) -> None:
        """Categories count as known once a window that has them was learned."""
        if len(categorical := cache.layout.categorical):
            steps = span.first[:, None] + np.minimum(np.arange(span.counts.max()), span.counts[:, None] - 1)
            for column in categorical.tolist():
                ids = cache.ring[span.streams[:, None], column, steps % cache.layout.ring_steps]
                self._model.recognize(column, int(np.fmax.reduce(ids, axis=None, initial=0)) + 1)

    def _pool(self, branch: Branch) -> ReplayPool:
        task, training = branch.task, self._model.spec.training
        if task.name not in self._pools:
            state_size = branch.optimizer.network.core.state_size
            shape = PoolShape(
                width=task.width,
                margin=task.margin,
                state_size=state_size,
                usual_steps=training.window_steps,
                longest_steps=max(training.longest_pass, MAX_LIVE_BACKPROP_STEPS) + 1,
                item=task.feature_type,
                origins=np.dtype((task.origin_type, (task.origins,))),
            )
            self._pools[task.name] = ReplayPool(task.name, self._storage, shape)
        return self._pools[task.name]

    def forget(self, slots: np.ndarray, after: np.ndarray) -> None:
        """Never replay these streams' windows that end past these steps."""
        for branch in self._model.branches:
            self._pool(branch).forget(slots, after)

    def forget_all(self) -> None:
        for branch in self._model.branches:
            self._pool(branch).clear()

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pool in self._pools.values())

    @property
    def unexported_bytes(self) -> int:
        return sum(pool.unexported_bytes for pool in self._pools.values())

    def export(self, changes: Changes) -> None:
        for pool in self._pools.values():
            pool.export(changes)
