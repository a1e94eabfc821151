"""Compare the training methods: memory under checkpointing, speed, the cost of gradient health, and long recall.

python benchmarks/methods.py [memory] [speed] [health] [recall] [--plot docs/recall.png]
"""

import argparse
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
import torch
from matplotlib.figure import Figure

from bptt_engine import Learner, ModelSpec
from bptt_engine.training import health as gradient_health

Recipe = tuple[dict[str, Any], dict[str, Any]]
"""A spec's `network` and `training`."""

LRU = {"cell": "lru"}
SPEED_RECIPES: dict[str, Recipe] = {
    "truncated, lstm": ({}, {}),
    **{f"truncated, {cell}": ({"cell": cell}, {}) for cell in ("gru", "elman", "lru", "reservoir")},
    "backprop_steps 128": ({}, {"backprop_steps": 128}),
    "backprop_steps auto": ({}, {"backprop_steps": "auto"}),
    "full": ({}, {"method": "full"}),
    "full, recompute_steps 32": ({}, {"method": "full", "recompute_steps": 32}),
    "full, rprop": ({}, {"method": "full", "optimizer": "rprop"}),
    "full, lbfgs": ({}, {"method": "full", "optimizer": "lbfgs"}),
    "rtrl, lru": (LRU, {"method": "rtrl"}),
    "rtrl, elman of 16": ({"cell": "elman", "hidden_size": 16}, {"method": "rtrl"}),
    "rtrl, elman": ({"cell": "elman"}, {"method": "rtrl"}),
}
RECALL_WINDOW, RECALL_DELAY, RECALL_STEPS, RECALL_LOOKS, RECALL_SEEDS = 4, 40, 24_000, 24, 3
RECALL_RECIPES: dict[str, Recipe] = {
    "truncated, lstm": ({}, {}),
    "truncated, lru": (LRU, {}),
    "rtrl, lru": (LRU, {"method": "rtrl"}),
}


def new_learner(network: dict[str, Any], training: dict[str, Any], seed: int = 0) -> Learner:
    roles = {"targets": [], "covariates": ["x"], "outcomes": ["y"], "categorical": [], "interval": "event"}
    return Learner(ModelSpec.parse(roles | {"seed": seed, "network": network, "training": training}), device="cpu")


def echo(streams: int, steps: int, delay: int = 3, seed: int = 0) -> dict[str, np.ndarray]:
    """The outcome is the random sign that came `delay` steps before."""
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], (streams, steps + delay))
    names = np.repeat(np.arange(streams), steps).astype(str)
    return {"stream": names, "x": signs[:, delay:].ravel(), "y": signs[:, :-delay].ravel()}


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def peak_bytes(steps: int, recompute_steps: int | None, sequences: int = 8) -> int:
    """How far the process's resident memory rises while it learns from ended sequences. Run it in a new process."""
    training = {"method": "full", "replay": 0, "recompute_steps": recompute_steps}
    learner = new_learner({}, training)
    for length in (200, 200, steps):  # Short ones first, which load the code and bring a profile due.
        learner.observe(None, echo(sequences, length))
        ends = {"stream": np.arange(sequences).astype(str), "x": np.ones(sequences), "y": np.ones(sequences)}
        before = psutil.Process().memory_info().rss
        learner.observe(None, ends, end_sequence=True)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) - before


def memory() -> None:
    print("Peak memory of one update, 8 sequences of 10,000 steps")
    with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        plain, recomputed = (pool.apply(peak_bytes, (9_999, every)) for every in (None, 100))
    print(f"  all kept {plain / 1e6:.0f} MB, recompute_steps 100 {recomputed / 1e6:.0f} MB: {plain / recomputed:.1f}x")


def speed(streams: int = 32, steps: int = 1024, rounds: int = 4) -> None:
    print(f"Speed against the first row, {streams} streams in sequences of {steps} steps, no replay")
    learners = {name: new_learner(net, training | {"replay": 0}) for name, (net, training) in SPEED_RECIPES.items()}
    events, best = echo(streams, steps), dict.fromkeys(learners, np.inf)
    for _ in range(rounds):
        for name, learner in learners.items():
            best[name] = min(best[name], seconds(partial(learner.observe, None, events, end_sequence=True)))
    for name, spent in best.items():
        print(f"  {name:26}{next(iter(best.values())) / spent:5.2f}")


@contextmanager
def timing_health() -> Iterator[list[float]]:
    """Collect the time of each call that serves only to report on gradients."""
    spent: list[float] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start, result = time.thread_time(), function(*arguments)
            spent.append(time.thread_time() - start)
            return result

        return call

    calls = (gradient_health, "profile_if_due"), (gradient_health, "note_update")
    with ExitStack() as stack:
        for owner, name in calls:
            stack.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        yield spent


def health() -> None:
    print("Share of learning's time that goes to gradient health")
    walks = np.random.default_rng(0).normal(size=(1024, 256)).cumsum(axis=1)
    cases: dict[str, tuple[Learner, dict[str, Any]]] = {
        "one series": (Learner(), {"stream": ["0"] * 4096, "y": walks[:16].ravel()}),
        "1,024 series": (Learner(), {"stream": np.repeat(np.arange(1024), 256).astype(str), "y": walks.ravel()}),
        "one stream, no replay": (new_learner({}, {"replay": 0}), echo(1, 16_384)),
        "one stream, rtrl": (new_learner(LRU, {"method": "rtrl"}), echo(1, 16_384)),
    }
    for name, (learner, events) in cases.items():
        learner.observe(None, events)  # A new model is profiled more often.
        with timing_health() as spent:
            start = time.thread_time()
            learner.observe(None, events)
            print(f"  {name:26}{sum(spent) / (time.thread_time() - start):.1%}")


def recall_errors(recipe: Recipe, seed: int) -> list[float]:
    """The mean absolute error of each stretch, predicted before it was learned. Guessing zero scores 1."""
    learner = new_learner(recipe[0], recipe[1] | {"window_steps": RECALL_WINDOW}, seed)
    events, errors, stretch = echo(1, RECALL_STEPS, RECALL_DELAY, seed), [], RECALL_STEPS // RECALL_LOOKS
    for first in range(0, RECALL_STEPS, stretch):
        learner.observe(None, {name: values[first : first + stretch] for name, values in events.items()})
        scores = learner.scores("0", first, stretch)["columns"]["y"]
        errors.append(float(np.nanmean(np.abs(np.array(scores["expected"], float) - scores["actual"]))))
    return errors


def recall(plot: Path | None) -> None:
    title = f"Recall a sign after {RECALL_DELAY} steps, with windows of {RECALL_WINDOW}"
    print(f"{title}: final error for {RECALL_SEEDS} seeds")
    figure = Figure(figsize=(7, 3.4), dpi=130, layout="constrained")
    axes, steps = figure.subplots(), np.linspace(0, RECALL_STEPS, RECALL_LOOKS + 1)[1:]
    for name, recipe in RECALL_RECIPES.items():
        errors = np.array([recall_errors(recipe, seed) for seed in range(RECALL_SEEDS)])
        print(f"  {name:26}{errors[:, -1].round(2)}")
        axes.plot(steps, errors.mean(axis=0))
        axes.fill_between(steps, errors.min(axis=0), errors.max(axis=0), alpha=0.2)
        color = axes.lines[-1].get_color()
        axes.annotate(name, (steps[-1], errors[:, -1].mean()), (5, -3), textcoords="offset points", color=color)
    axes.set(title=title, xlabel="Steps seen", ylabel="Mean absolute error", xlim=(0, RECALL_STEPS), ylim=(0, 1.1))
    axes.spines[["top", "right"]].set_visible(False)
    if plot:
        figure.savefig(plot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="all, if none is named")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    parts = {"memory": memory, "speed": speed, "health": health, "recall": partial(recall, options.plot)}
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)!r}: choose from {', '.join(parts)}")
    for name in options.parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
