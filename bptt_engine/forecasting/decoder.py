"""One decoder for every horizon: from an origin's description and the core's output to a distribution.

It attends over seasonal lags, and then chooses among candidates instead of making values up: a mean of candidate
levels, plus a mean of trends, plus a mean of the dates' effects. Such means can leave out a wild candidate exactly, and
reach a spike of any height. Small free gates then correct the result.

Every product keeps an axis of origins in front, so in numpy an origin's bits do not depend on the others.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bptt_engine.forecasting.arrays import Array, Operations
from bptt_engine.forecasting.features import candidates, lags, like_days, shapes, summary
from bptt_engine.forecasting.features.origins import Origins
from bptt_engine.forecasting.features.others import ECHO_LAGS
from bptt_engine.forecasting.knots import HIGH, KNOTS, MASSES, MEDIAN, laplace_quantiles

HEADS, STATE, KEYS, WIDTH = 3, 64, 24, 128
SHORT_HARMONICS, LONG_HARMONICS = 6, 4
ECHO_FADES = np.array([0.0, 0.7, 1.0])
"""How much of another column's push on one step is left at the next."""
GAIN, SCORE_GAIN, FREE_GAIN = 2, 3, 0.2
"""How far a unit of output moves a logit or a log, a lag's score, and a free gate."""
FIRST_FAVOUR, FIRST_PENALTY, FIRST_COHERENCE = 3.0, 1, -0.5
"""Logits at zero weights: for no date's effect and for the quantiles' own mean, against a mark, and of coherence."""
FREE_BOUND, ROOM_BOUND = 4.0, 12.0
"""In scales: the most that a free gate moves the forecast, and the most room that is shown up to a limit."""
LOG_SCALE_BOUNDS = (-8.0, 8.0)
MEAN_BOUND = 3.0
"""In scales: how far a long mean of the series may lie from the mean of the quantiles."""
RESTING_SHARE = 0.1
"""A quantile within this share of the highest one's distance from the floor rests on the floor."""
_ABSENT = -30.0
_LONG_MEANS = [candidates.LONG_MEAN, candidates.LONGEST_MEAN, candidates.SLOWEST_MEAN - 1, candidates.SLOWEST_MEAN]

_ATTENDED = HEADS * (1 + lags.OFFSETS)
_CHOICES = candidates.LEVELS + _ATTENDED
_CORRECTIONS = HEADS * (lags.DISSENT - lags.SMOOTHING)
_EFFECTS = like_days.KINDS + 1
_FREE = _CHOICES + _EFFECTS
_PATH_FEATURES = _CHOICES + _CORRECTIONS + candidates.TRENDS + _EFFECTS + HEADS + 2
_LAG_ERRORS = lags.LAG_FEATURES - lags.ERRORS
_OUTPUTS = {
    "levels": _CHOICES,
    "corrections": _CORRECTIONS,
    "trends": candidates.TRENDS,
    "dates": 1 + like_days.KINDS,
    "free": _FREE,
    "gaps": len(KNOTS) - 1,
    "scale": 1,
    "shift": 1,
    "shapes": 1 + shapes.SHAPES,
    "mean": len(_LONG_MEANS),
    "coherence": 1,
}

SHAPES = {
    "summary": (summary.FEATURES, STATE),
    "summary_bias": (STATE,),
    "lag_keys": (lags.LAG_FEATURES, KEYS),
    "query": (STATE, KEYS + HEADS * lags.MARKS),
    "query_bias": (KEYS + HEADS * lags.MARKS,),
    "scores": (KEYS, HEADS),
    "state": (STATE, WIDTH),
    "horizon_bias": (WIDTH,),
    "horizon": (candidates.FEATURES + _PATH_FEATURES + HEADS * _LAG_ERRORS, WIDTH),
    "middle": (WIDTH, WIDTH),
    "middle_bias": (WIDTH,),
    "output": (WIDTH, sum(_OUTPUTS.values())),
    "output_bias": (sum(_OUTPUTS.values()),),
}
"""The weights that any model starts from, whatever its core and columns."""


def own_shapes(hidden_size: int, targets: int) -> dict[str, tuple[int, ...]]:
    """The weights that start at zero, but for the `link` of the pretrained core."""
    return {
        "link": (hidden_size, STATE),
        "phases": (2 * (SHORT_HARMONICS + LONG_HARMONICS), WIDTH),
        "targets": (targets, WIDTH),
        "echo_gates": (WIDTH, len(ECHO_FADES)),
    }


class Lanes(NamedTuple):
    """What the decoder takes from each origin's lane."""

    hidden: Array
    """(origins, hidden_size): the core's output."""
    targets: Array
    """(origins,) integers: which of the model's numeric targets it is."""
    pushes: Array | None
    """(origins, ECHO_LAGS): what other columns' recent values add to each of the next steps."""


class Answer(NamedTuple):
    """In the units of `Origins`, and not yet held to their limits."""

    quantiles: Array
    """(origins, horizons, KNOTS)"""
    mean: Array
    """(origins, horizons)"""
    coherence: Array
    """(origins, horizons): the mean correlation among the errors up to that horizon, from 0 to 1."""


class Attended(NamedTuple):
    """Each is (origins, horizons, HEADS, ...)."""

    levels: Array
    corrections: Array
    dissent: Array
    errors: Array


_USUAL_GAPS = np.diff(laplace_quantiles(KNOTS))
_BELOW = np.arange(len(KNOTS) - 1)[:, None] < np.arange(len(KNOTS))
_FROM_MEDIAN = (_BELOW.astype(float) - _BELOW[:, MEDIAN, None]) * _USUAL_GAPS[:, None]
"""Sums gaps between knots into distances from the median."""
_HARMONICS = np.zeros((2, SHORT_HARMONICS + LONG_HARMONICS))
_HARMONICS[0, :SHORT_HARMONICS] = 2 * np.pi * np.arange(1, SHORT_HARMONICS + 1)
_HARMONICS[1, SHORT_HARMONICS:] = 2 * np.pi * np.arange(1, LONG_HARMONICS + 1)
_NO_DATE = np.array([FIRST_FAVOUR] + [0.0] * like_days.KINDS)


def decode(ops: Operations, weights: Mapping[str, Array], origins: Origins, lanes: Lanes) -> Answer:
    state = origins.summary[:, None] @ weights["summary"] + lanes.hidden[:, None] @ weights["link"]
    state = ops.silu(state + weights["summary_bias"])
    attended = _attend(ops, weights, origins, state)
    levels = ops.join([origins.levels, _flat(attended.levels)])

    hidden = ops.affine(_describe(ops, origins, attended, levels), weights["horizon"], weights["horizon_bias"])
    from_origin = state @ weights["state"] + weights["targets"][lanes.targets][:, None]
    hidden = ops.silu(hidden + from_origin + _own_inputs(ops, weights, origins))
    hidden = hidden + ops.silu(ops.affine(hidden, weights["middle"], weights["middle_bias"]))
    outputs = _named(ops, ops.affine(hidden, weights["output"], weights["output_bias"]))

    scale = origins.scale[..., None] * ops.module.exp((GAIN * outputs["scale"]).clip(*LOG_SCALE_BOUNDS))
    median = _choose(ops, origins, attended, levels, outputs) + scale * outputs["shift"]
    if lanes.pushes is not None:
        gates = 1 / len(ECHO_FADES) + hidden @ weights["echo_gates"]
        median = median + _dot(gates, _echoes(ops, origins.horizons, lanes.pushes))
    gaps = ops.module.exp(outputs["gaps"].clip(*LOG_SCALE_BOUNDS))
    own_share, past_shares = ops.split(ops.softmax(GAIN * outputs["shapes"]), [1, shapes.SHAPES])
    shape = own_share * (gaps @ ops.constant(_FROM_MEDIAN, gaps)) + past_shares @ origins.shapes
    quantiles = median + scale * shape
    coherence = 0.5 + 0.5 * ops.module.tanh(GAIN * outputs["coherence"][..., 0] + FIRST_COHERENCE)
    return Answer(quantiles, _mean(ops, origins, quantiles, outputs["mean"]), coherence)


def _flat(values: Array) -> Array:
    return values.reshape(*values.shape[:2], values.shape[2] * values.shape[3])


def _dot(first: Array, second: Array) -> Array:
    return (first * second).sum(-1)[..., None]


def _named(ops: Operations, outputs: Array) -> dict[str, Array]:
    return dict(zip(_OUTPUTS, ops.split(outputs, list(_OUTPUTS.values())), strict=True))


def _attend(ops: Operations, weights: Mapping[str, Array], origins: Origins, state: Array) -> Attended:
    """Each head scores the lags by how they have done, and marks a source down where it is odd or was unlike."""
    count, horizons = origins.horizons.shape
    query, penalties = ops.split(state @ weights["query"] + weights["query_bias"], [KEYS, HEADS * lags.MARKS])
    exists = origins.lag_features[..., lags.EXISTS, None]
    keys = SCORE_GAIN * ops.relu(origins.lag_features @ weights["lag_keys"] + query)
    scores = keys @ weights["scores"] + _ABSENT * (1 - exists)
    logits = scores.swapaxes(1, 2)[:, None]
    for mark, penalty in enumerate(ops.split(penalties, [HEADS] * lags.MARKS)):
        logits = logits + (GAIN * penalty[..., None] - FIRST_PENALTY) * origins.marks[:, :, None, mark]
    attention = ops.softmax(logits)

    value, corrections, dissent = ops.split(attention @ origins.sources, [1, lags.DISSENT - lags.SMOOTHING, 1])
    by_lag = ops.join([0 * exists, origins.offsets, origins.lag_features[..., lags.ERRORS :]])
    means = (attention.reshape(count, horizons * HEADS, lags.LAGS) @ by_lag).reshape(count, horizons, HEADS, -1)
    offsets, errors = ops.split(means, [1 + lags.OFFSETS, _LAG_ERRORS])
    return Attended(value + offsets, corrections, dissent, errors)


def _describe(ops: Operations, origins: Origins, attended: Attended, levels: Array) -> Array:
    """The candidates are shown as distances from a sound one, in scales and squashed."""
    base = origins.levels[..., candidates.ADJUSTED_MEANS + 1, None]
    scale = origins.scale[..., None]
    room = (origins.limits - base).clip(-ROOM_BOUND * scale, ROOM_BOUND * scale)
    paths = [levels - base, _flat(attended.corrections), origins.trends, origins.effects, _flat(attended.dissent), room]
    distances = ops.detach(ops.join(paths)) / scale
    squashed = ops.module.sign(distances) * ops.module.log1p(abs(distances))
    return ops.join([origins.features, squashed, ops.detach(_flat(attended.errors))])


def _own_inputs(ops: Operations, weights: Mapping[str, Array], origins: Origins) -> Array:
    """The phase of the step ahead and its plans, whose meaning only a model's own data can teach."""
    harmonics = ops.constant(_HARMONICS, origins.phases)
    angles = origins.phases @ harmonics
    present = angles >= 0
    waves = ops.join([ops.module.sin(angles) * present, ops.module.cos(angles) * present])
    added = waves @ weights["phases"]
    return added + _flat(origins.plans) @ weights["plans"] if len(weights["plans"]) else added


def _choose(ops: Operations, origins: Origins, attended: Attended, levels: Array, outputs: dict[str, Array]) -> Array:
    shares = ops.softmax(GAIN * outputs["levels"])
    level = _dot(shares, levels)
    by_head = shares[..., candidates.LEVELS :].reshape(attended.levels.shape).sum(-1)[..., None]
    correction = _dot(outputs["corrections"], _flat(by_head * attended.corrections))
    trend = _dot(ops.softmax(GAIN * outputs["trends"]), origins.trends)
    date_shares = ops.softmax(GAIN * outputs["dates"] + ops.constant(_NO_DATE, level))
    date = _dot(date_shares[..., 1:], origins.effects[..., : like_days.KINDS])

    reach = FREE_BOUND * origins.scale[..., None]
    free = ops.detach(ops.join([levels - level, origins.effects])).clip(-reach, reach)
    return level + correction + trend + date + FREE_GAIN * _dot(outputs["free"], free)


def _echoes(ops: Operations, horizons: Array, pushes: Array) -> Array:
    """(origins, horizons, fades): the pushes that have arrived by each horizon, and what is left of them."""
    since = horizons[..., None, None] - ops.constant(np.arange(1, ECHO_LAGS + 1), pushes)
    left = ops.constant(ECHO_FADES[:, None], pushes) ** since.clip(0, None) * (since >= 0)
    return (left * pushes[:, None, None]).sum(-1)


def _mean(ops: Operations, origins: Origins, quantiles: Array, outputs: Array) -> Array:
    """Quantiles miss what is rare, such as a slow seller's sales. Long means of the series make up for that."""
    held = ops.detach(quantiles).clip(origins.limits[..., :1], origins.limits[..., 1:])
    mean = _dot(held, ops.constant(MASSES, held))
    # Where only the last two knots leave the floor, they cannot tell how rarely the series does.
    usual = ops.module.maximum(*ops.split(origins.levels[..., _LONG_MEANS[:2]], [1, 1]))
    high, highest, floor = held[..., HIGH, None], held[..., -1:], origins.limits[..., :1]
    is_unresolved = high - floor <= RESTING_SHARE * (highest - floor)
    mean = ops.module.where(is_unresolved, ops.module.minimum(mean, usual), mean)
    reach = MEAN_BOUND * origins.scale[..., None]
    long_means = origins.levels[..., _LONG_MEANS].clip(mean - reach, mean + reach)
    shares = ops.softmax(ops.join([0 * mean + FIRST_FAVOUR, GAIN * outputs]))
    return _dot(shares, ops.join([mean, long_means]))[..., 0]
