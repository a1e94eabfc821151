"""What more epochs would give: learn most of a table's sequences again and again, and test on the others."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from bptt_engine.learner import Learner
from bptt_engine.spec import ModelSpec

TRIED_EPOCHS = (1, 5, 20)
LEAST_SEQUENCES, MOST_ROWS = 8, 50_000
ONE_TESTED_IN = 4


def try_epochs(spec: ModelSpec, table: pl.DataFrame) -> dict[int, dict[str, float]]:
    """By epochs, each outcome's mean absolute error or share of wrong guesses. Empty without enough streams."""
    column = spec.stream_column
    if not spec.outcomes or not spec.learning or column not in table.columns or column in spec.columns:
        return {}
    sizes = table.group_by(column, maintain_order=True).len(name=f"{column} rows")
    sizes = sizes.sample(fraction=1, shuffle=True, seed=spec.seed)
    names = sizes[column].filter(sizes[f"{column} rows"].cum_sum() <= MOST_ROWS)
    if len(names) < LEAST_SEQUENCES:
        return {}
    tested = names.gather_every(ONE_TESTED_IN)
    is_tested = table[column].is_in(tested.implode())
    learned = table.filter(table[column].is_in(names.implode()) & ~is_tested)
    errors = {}
    for epochs in TRIED_EPOCHS:
        learner = Learner(spec)
        learner.observe(None, learned, end_sequence=True, epochs=epochs)
        errors[epochs] = dict(_test(learner, table.filter(is_tested), tested.to_list()))
    return errors


def _test(learner: Learner, table: pl.DataFrame, names: list[str]) -> Iterator[tuple[str, float]]:
    spec = learner.spec
    learner.revise(spec.patched({"learning": False}))
    learner.observe(None, table, end_sequence=True)
    scores = [learner.scores(name, limit=spec.history_steps)["columns"] for name in names]
    for outcome in spec.outcomes:
        pairs = [
            pair for each in scores for pair in zip(each[outcome]["actual"], each[outcome]["expected"], strict=True)
        ]
        if not (known := [pair for pair in pairs if None not in pair]):
            continue
        actual, expected = np.array(known).T
        missed = actual != expected if outcome in (spec.categorical or []) else np.abs(actual - expected)
        yield outcome, float(missed.mean())
