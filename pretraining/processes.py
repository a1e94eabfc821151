"""Random processes that generated series are made of. Unless it says otherwise, each has a spread of about one."""

import math

import numpy as np
from numpy.random import Generator

from bptt_engine.jit import exact


def between(random: Generator, low: float, high: float) -> float:
    """Uniform in the log."""
    return low * (high / low) ** random.random()


def chance(random: Generator, probability: float) -> bool:
    return random.random() < probability


def standard(values: np.ndarray) -> np.ndarray:
    centred = values - values.sum() / len(values)
    return centred / (math.sqrt(centred @ centred / len(values)) + 1e-9)


@exact
def filtered(pushes: np.ndarray, first: float, second: float, start: float) -> np.ndarray:
    """Each value is its push, plus `first` of the last value and `second` of the one before."""
    values, last, before = np.empty_like(pushes), start, start
    for step in range(len(pushes)):
        last, before = pushes[step] + first * last + second * before, last
        values[step] = last
    return values


def smoothed(values: np.ndarray, steps: float) -> np.ndarray:
    return filtered(values / (1 + steps), steps / (1 + steps), 0.0, values[0])


def shocks(random: Generator, steps: int, heavy: float = 0.0) -> np.ndarray:
    """White noise, of which a share `heavy` is several times as large."""
    values = random.standard_normal(steps)
    if heavy and (count := random.binomial(steps, heavy)):
        values[random.integers(steps, size=count)] *= 2 + 10 * random.random(count) ** 3
    return values


def wander(random: Generator, steps: int, memory: float, heavy: float = 0.0) -> np.ndarray:
    """It returns to zero over about `memory` steps."""
    kept = math.exp(-1 / memory)
    return filtered(shocks(random, steps, heavy) * math.sqrt(1 - kept * kept), kept, 0.0, random.standard_normal())


def oscillation(random: Generator, steps: int) -> np.ndarray:
    """A cycle that keeps to no calendar, and whose phase drifts."""
    period = between(random, 3, max(8, min(steps / 2, 300)))
    radius = math.exp(-1 / (period * between(random, 0.3, 50)))
    return standard(
        filtered(shocks(random, steps + 200), 2 * radius * math.cos(2 * math.pi / period), -(radius**2), 0.0)[200:]
    )


def events(random: Generator, steps: int, rate: float) -> np.ndarray:
    """The steps of events that come by chance."""
    return random.integers(steps, size=random.poisson(rate * steps))


def level_shifts(random: Generator, steps: int) -> np.ndarray:
    jumps, places = np.zeros(steps), events(random, steps, between(random, 0.3, 6) / steps)
    jumps[places] = random.standard_normal(len(places))
    return jumps.cumsum()


def bursts(random: Generator, steps: int) -> np.ndarray:
    """Spikes of one sign, which may fade slowly."""
    pushes, places = np.zeros(steps), events(random, steps, between(random, 0.002, 0.08))
    pushes[places] = random.exponential(size=len(places)) * (1 if chance(random, 0.7) else -1)
    values = filtered(pushes, random.uniform(0.3, 0.97) if chance(random, 0.6) else 0.0, 0.0, 0.0)
    return smoothed(values, between(random, 0.3, 3)) if chance(random, 0.4) else values


def episodes(random: Generator, steps: int, length: float) -> np.ndarray:
    """Stretches of about `length` steps at another level, such as outages, vacations and campaigns."""
    values, sign = np.zeros(steps), 1 if chance(random, 0.4) else -1
    for start in events(random, steps, between(random, 0.01, 0.12) / length)[:40]:
        values[start : start + 1 + int(length * between(random, 0.4, 2))] = sign * random.uniform(0.4, 1.4)
    return values


def regimes(random: Generator, steps: int) -> np.ndarray:
    levels = random.standard_normal(random.integers(2, 5))
    spells = (random.random(steps) < 1 / between(random, 3, 200)).cumsum()
    return levels[random.integers(len(levels), size=spells[-1] + 1)][spells]


def saw_teeth(random: Generator, steps: int) -> np.ndarray:
    """It fills up and is emptied, as a disk or a counter is."""
    period = between(random, 5, 400)
    lengths = np.ceil(
        period * np.exp(between(random, 0.001, 0.6) * random.standard_normal(int(2 * steps / period) + 3))
    )
    resets, now = np.append(0, lengths.cumsum()), np.arange(steps) + random.uniform(0, lengths[0])
    return 3 * (now - resets[np.searchsorted(resets, now, side="right") - 1]) / period


def life_cycle(random: Generator, steps: int) -> np.ndarray:
    """Positive growth that levels off and may then fade, as a product's sales or an epidemic's cases do."""
    ages = (np.arange(steps) / steps - random.uniform(0.3, 1)) * between(random, 4, 30)
    reached = 1 / (1 + np.exp(-ages))
    fading = (1 - reached) ** between(random, 0.1, 1) if chance(random, 0.4) else 1
    return reached * fading + between(random, 0.001, 0.5)


def profile(random: Generator, period: int) -> np.ndarray:
    """The shape of one season."""
    phases, kind = np.arange(period) / period, random.random()
    if period <= 12 and kind < 0.55:
        shape = random.standard_normal(period)
        shape[random.integers(period)] += 4 * random.standard_normal() * chance(random, 0.5)
    elif kind < 0.7:
        orders = np.arange(1, min(max(period // 2, 1), int(random.integers(1, 9))) + 1)
        sizes = random.standard_normal(len(orders)) / orders ** random.uniform(0.8, 2.6)
        shape = sizes @ np.cos(2 * np.pi * (orders[:, None] * phases + random.random((len(orders), 1))))
    elif kind < 0.86:
        shape = np.zeros(period)
        for _ in range(random.integers(1, 4)):
            width = between(random, max(0.015, 0.4 / period), 0.2)
            shape += random.uniform(-0.3, 1) * np.exp(-np.square(((phases - random.random()) % 1 - 0.5) / width))
    else:
        distances = np.abs((phases - random.random()) % 1 - 0.5)
        shape = 1 - np.tanh((distances - random.uniform(0.08, 0.38)) / between(random, 0.008, 0.1))
        shape *= 1 + random.uniform(0, 0.4) * np.cos(2 * np.pi * (random.integers(1, 4) * phases + random.random()))
    shape = standard(shape)
    return shape + random.standard_normal(period) * between(random, 0.02, 0.4) if chance(random, 0.35) else shape
