"""A series to learn, and the comparison of two models that were fed it."""

import numpy as np


def wave(steps, seed=0):
    noise = np.random.default_rng(seed).normal(size=steps)
    return (10 + np.sin(np.arange(steps) * 2 * np.pi / 24 + seed) + 0.1 * noise).tolist()


def hours(steps):
    return [f"{moment}Z" for moment in np.datetime64("2024-01-01", "s") + 3600 * np.arange(steps)]


def assert_twins(client, model, twin, stream="s"):
    def results(name):
        expected = client.scores(name, stream, limit=4000)["columns"]["y"]["expected"]
        return np.array(expected + client.forecast(name, stream)["columns"]["y"]["median"], dtype=float)

    np.testing.assert_allclose(results(model), results(twin), atol=1e-3)
