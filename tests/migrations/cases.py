"""The models that are recorded: every kind of column, step, cell, method and optimizer."""

from typing import NamedTuple

import numpy as np

from tests.migrations.recording import Chunk

HORIZON = 6
TRAINED, QUEUED, LATER = 300, 340, 420
"""The rows that a stream has had by the end of each stage."""
ROWS = LATER + HORIZON
SEQUENCE_ROWS = 20
ACTIONS = ["open", "read", "read", "write", "sync", "schließen"]


class Case(NamedTuple):
    spec: dict
    trained: list[Chunk]
    queued: list[Chunk]
    later: list[Chunk]
    truth: dict


def spec(cell="lstm", layers=1, readout="moore", training=None, **fields):
    network = {"cell": cell, "hidden_size": 6, "layers": layers, "readout": readout}
    training = {"window_steps": 8, **(training or {})}
    if training.get("optimizer") not in ("rprop", "lbfgs"):
        training = {"learning_rate": 0.02, **training}
    if training.get("method") != "rtrl":
        training = {"replay": 1, **training}  # More would only make the tests slow.
    return {"horizon": HORIZON, "network": network, "training": training, **fields}


def times(rows=ROWS, seconds=3600):
    return [f"{moment}Z" for moment in np.datetime64("2024-01-01", "s") + seconds * np.arange(rows)]


def wave(seed=0, rows=ROWS, period=24):
    noise = np.random.default_rng(seed).normal(size=rows)
    return (10 + np.sin(np.arange(rows) * 2 * np.pi / period + seed) + 0.1 * noise).round(2).tolist()


def actions(rows=ROWS, length=ROWS):
    """A cycle that takes memory to predict, begun anew with each sequence."""
    return [ACTIONS[row % length % len(ACTIONS)] for row in range(rows)]


def hourly(seed=0):
    return {"time": times(), "y": wave(seed)}


def troubled():
    """Spikes, missing values and a gap in time."""
    columns = hourly()
    columns["y"][200], columns["y"][260], columns["y"][100:103] = 60.0, -40.0, [None] * 3
    columns["time"] = times(ROWS + 5)[:150] + times(ROWS + 5)[155:]
    columns["y"] = columns["y"][:150] + columns["y"][155:] + wave(rows=ROWS + 5)[ROWS:]
    return columns


def with_covariates():
    heat, shift = wave(1, period=12), ["day" if row % 24 < 12 else "night" for row in range(ROWS)]
    return hourly() | {"heat": heat, "shift": shift}


def with_outcomes():
    signal = np.random.default_rng(2).normal(size=ROWS).round(2).tolist()
    life = [None if row % 7 == 0 else round(50 + 10 * value, 1) for row, value in enumerate(signal)]
    return {"signal": signal, "life": life, "side": ["up" if value > 0 else "down" for value in signal]}


def cut(columns, start, stop):
    return {name: cells[start:stop] for name, cells in columns.items()}


def case(fields, streams, sequence_rows=None, stages=(TRAINED, QUEUED, LATER)):
    def chunks(start, stop):
        length = sequence_rows or stop - start
        return [
            Chunk(name, cut(columns, first, min(stop, first + length)), bool(sequence_rows))
            for first in range(start, stop, length)
            for name, columns in streams.items()
        ]

    trained, queued, later = stages
    truth = {name: cut(columns, later, later + HORIZON) for name, columns in streams.items() if not sequence_rows}
    return Case(fields, chunks(0, trained), chunks(trained, queued), chunks(queued, later), truth)


def numeric(**settings):
    return case(spec(**settings), {"s": hourly()})


def events(**settings):
    return case(spec(**settings), {"s": {"action": actions()}})


def whole_sequences(optimizer, **settings):
    fields = spec(training={"method": "full", "optimizer": optimizer}, **settings)
    return case(fields, {"s": {"action": actions(length=SEQUENCE_ROWS)}}, SEQUENCE_ROWS)


def open_whole_sequence():
    """Stored in the middle of a sequence that `full` has yet to learn."""
    whole = whole_sequences("adamw", cell="gru")
    begun, half = whole.queued[0].columns, SEQUENCE_ROWS // 2
    trained = [*whole.trained, Chunk("s", cut(begun, 0, half))]
    return whole._replace(trained=trained, queued=[Chunk("s", cut(begun, half, None), True), *whole.queued[1:]])


def aggregated(how):
    """Three rows an hour, with each stage ending inside a step."""
    rows = 3 * LATER
    columns = {"time": times(rows, 1200), "y": wave(rows=rows, period=72)}
    stages = (3 * TRAINED + 1, 3 * QUEUED + 2, rows - 1)
    return case(spec(interval="1h", aggregate=how), {"s": columns}, stages=stages)._replace(truth={})


def with_held_rows():
    """`new` has too few rows to show its interval, and `leap` ends on a row that no other has vouched for."""
    whole, new, leap = numeric(), hourly(1), hourly(2)
    stray = {"time": ["2025-01-01T00:00:00Z"], "y": [10.0]}
    return whole._replace(
        trained=[*whole.trained, Chunk("new", cut(new, 0, 5)), Chunk("leap", cut(leap, 0, 60)), Chunk("leap", stray)],
        queued=[*whole.queued, Chunk("new", cut(new, 5, 9))],
        later=[*whole.later, Chunk("new", cut(new, 9, 30)), Chunk("leap", cut(leap, 60, 70))],
    )


def chaotic():
    """The logistic map has no season or trend, so only what the weights have learned can forecast it."""
    values = [0.3]
    while len(values) < 3 * TRAINED:
        values.append(3.9 * values[-1] * (1 - values[-1]))
    stages = (len(values) - 60, len(values) - 50, len(values))
    fields = spec(readout="mealy", training={"replay": 4}) | {"horizon": 1}
    return case(fields, {"s": {"y": np.round(values, 4).tolist()}}, stages=stages)._replace(truth={})


def idle(whole):
    return whole._replace(queued=[], later=whole.queued + whole.later)


MIXED = {"s": hourly() | {"action": actions()}}
OUTCOMES = {"targets": [], "covariates": ["signal"], "outcomes": ["life", "side"], "categorical": ["side"]}

CASES = {
    "default": case({"horizon": HORIZON, "network": {"hidden_size": 8}}, {"s": hourly()}),
    "idle": idle(numeric()),
    "anomalies": case(spec(), {"s": troubled()}),
    "fleet": case(spec(), {"north": hourly(1), "süd/2": hourly(2), "west": hourly(3)}),
    "two_targets": case(spec(seasons=[24], quantiles=[0.2, 0.8]), {"s": hourly() | {"z": wave(4)}}),
    "daily": case(spec(timezone="Europe/Berlin"), {"s": {"time": times(seconds=86_400), "y": wave(period=7)}}),
    "untimed": case(spec(), {"s": {"y": wave()}}),
    "chaotic": chaotic(),
    "short_history": numeric(history_steps=50),
    "covariates": case(
        spec(targets=["y"], covariates=["heat", "shift"], categorical=["shift"]), {"s": with_covariates()}
    ),
    "mixed": case(spec(targets=["y", "action"], categorical=["action"]), MIXED),
    "outcomes": case(spec(readout="mealy", **OUTCOMES), {"s": with_outcomes()}),
    "outcomes_of_sequences": case(spec("gru", **OUTCOMES), {"s": with_outcomes()}, SEQUENCE_ROWS),
    "sum": aggregated("sum"),
    "mean": aggregated("mean"),
    "held": with_held_rows(),
    "numeric_sequences": case(spec(), {"s": hourly()}, 5 * SEQUENCE_ROWS),
    "numeric_gru_sgd": numeric(cell="gru", layers=2, readout="mealy", training={"optimizer": "sgd"}),
    "numeric_rtrl": numeric(cell="lru", training={"method": "rtrl"}),
    "numeric_reservoir": numeric(cell="reservoir"),
    "numeric_full": case(spec("elman", training={"method": "full"}), {"s": hourly()}, 5 * SEQUENCE_ROWS),
    "log": case(spec(), {"s": {"time": times(seconds=7), "action": actions()}}),
    "idle_log": idle(events()),
    "sessions": case(spec(), {name: {"action": actions(length=SEQUENCE_ROWS)} for name in "ab"}, SEQUENCE_ROWS),
    "gru": events(cell="gru", training={"backprop_steps": 24, "recompute_steps": 4}),
    "elman_sgd": events(cell="elman", training={"optimizer": "sgd", "learning_rate": 0.1}),
    "lru": events(cell="lru", training={"backprop_steps": "auto"}),
    "reservoir": events(cell="reservoir"),
    "two_layers_mealy": events(layers=2, readout="mealy"),
    "rtrl_elman": events(cell="elman", training={"method": "rtrl"}),
    "rtrl_lru": events(cell="lru", training={"method": "rtrl"}),
    "full": open_whole_sequence(),
    "rprop": whole_sequences("rprop"),
    "lbfgs": whole_sequences("lbfgs"),
}
SNAPSHOTS = ["default", "covariates", "mixed", "outcomes", "log", "elman_sgd", "two_layers_mealy", "rprop", "lbfgs"]
