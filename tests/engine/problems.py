"""Three classic tests of memory, as batches of sequences that end, and a user who does as advised."""

import json
import re
from typing import ClassVar

import numpy as np

from bptt_engine import Learner, ModelSpec

SEQUENCES_A_BATCH = 16
REBER = {0: {"T": 1, "P": 2}, 1: {"S": 1, "X": 3}, 2: {"T": 2, "V": 4}, 3: {"X": 2, "S": 5}, 4: {"P": 3, "V": 5}}


class Problem:
    """Each is judged by its error on one step of each sequence, as a share of guessing's."""

    judged_step = -1

    def __init__(self, steps=None):
        self.steps = steps

    def train(self, learner, batches, seed=0):
        """Return the error of the last batches, whose labels were predicted before they were learned."""
        rng, errors = np.random.default_rng(seed), []
        for batch in range(batches):
            sequences = {f"{seed}-{batch}-{index}": self.sequence(rng) for index in range(SEQUENCES_A_BATCH)}
            events = {name: [v for one in sequences.values() for v in one[name]] for name in learner.spec.columns}
            events["stream"] = [name for name, one in sequences.items() for _ in one["y"]]
            learner.observe(None, events, end_sequence=True)
            if batch >= batches - 4:
                for name, one in sequences.items():
                    expected = learner.scores(name)["columns"]["y"]["expected"][: len(one["y"])]
                    errors.append(self.error(expected[self.judged_step], one["y"][self.judged_step]))
        return np.mean(errors)

    def error(self, expected, actual):
        return 2 * (expected != actual)

    def learner(self, *changes):
        fields = {"network": {"hidden_size": 32}, "training": {}}
        for change in changes:
            fields = {section: fields[section] | change.get(section, {}) for section in fields}
        return Learner(ModelSpec(**self.roles, **fields))

    def labelled(self, label):
        return [None] * (self.steps - 1) + [label]


class Adding(Problem):
    """The sum of two marked numbers, one from each half."""

    roles: ClassVar = {"targets": [], "covariates": ["x", "marked"], "outcomes": ["y"]}

    def sequence(self, rng):
        values, marked, half = rng.random(self.steps), np.zeros(self.steps), self.steps // 2
        marked[[rng.integers(half), half + rng.integers(half)]] = 1
        return {"x": values.tolist(), "marked": marked.tolist(), "y": self.labelled(float(values @ marked))}

    def error(self, expected, actual):
        return 6 * (expected - actual) ** 2


class DelayedXor(Problem):
    """Whether two signs differ, which come early in a silence."""

    roles: ClassVar = {"targets": [], "covariates": ["x"], "outcomes": ["y"], "categorical": ["y"]}

    def sequence(self, rng):
        values = np.zeros(self.steps)
        values[[0, self.steps // 4]] = first, second = rng.choice([-1.0, 1.0], 2)
        return {"x": values.tolist(), "y": self.labelled("same" if first == second else "different")}


class EmbeddedReber(Problem):
    """The symbol before the last repeats the second, with a string of Reber's grammar between them."""

    roles: ClassVar = {"targets": ["y"], "categorical": ["y"]}
    judged_step = -2

    def sequence(self, rng):
        inner, node = [], 0
        while node in REBER:
            inner.append(list(REBER[node])[rng.integers(2)])
            node = REBER[node][inner[-1]]
        arm = "TP"[rng.integers(2)]
        return {"y": ["B", arm, "B", *inner, "E", arm, "E"]}


def advised_change(advice):
    found = re.search(r"\{.*\}", advice)
    return found and json.loads(found[0])


def follow(problem, learner, settings):
    """The model that the advice leads to."""
    advice = learner.gradients()["advice"]
    if "Create a new model" in advice:
        return problem.learner(settings, advised_change(advice))
    learner.revise(learner.spec.patched(advised_change(advice)))
    return learner
