"""The few operations that numpy and torch spell differently, so that the decoder has one definition for both."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

Array = Any
"""Of numpy or of torch."""


class Operations(NamedTuple):
    module: Any
    """`numpy` or `torch`, for the functions that both have, such as `exp` and `where`."""
    constant: Callable[[np.ndarray, Array], Array]
    """An array of the second's precision, on its device."""
    affine: Callable[[Array, Array, Array], Array]
    """`inputs @ weight + bias`"""
    join: Callable[[Sequence[Array]], Array]
    """Along the last axis."""
    split: Callable[[Array, list[int]], Sequence[Array]]
    """Along the last axis, into parts of these sizes."""
    softmax: Callable[[Array], Array]
    silu: Callable[[Array], Array]
    relu: Callable[[Array], Array]
    detach: Callable[[Array], Array]


def _split(values: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
    return [values[..., stop - size : stop] for size, stop in zip(sizes, accumulate(sizes), strict=True)]


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


NUMPY = Operations(
    module=np,
    constant=lambda values, like: values.astype(like.dtype),
    affine=lambda inputs, weight, bias: inputs @ weight + bias,
    join=lambda parts: np.concatenate(parts, axis=-1),
    split=_split,
    softmax=_softmax,
    silu=lambda values: 0.5 * values * (1 + np.tanh(0.5 * values)),
    relu=lambda values: np.maximum(values, 0),
    detach=lambda values: values,
)
