"""The stored types of the forecaster's trackers: apart from `layout`, so that an edit there recompiles no kernel."""

import numpy as np

PREDICTORS = 9
TRACKER = np.dtype(
    [
        ("seen", "f8"),  # Values in this sequence.
        ("last", "f8"),
        ("fast", "f8"),  # Moving means.
        ("slow", "f8"),
        ("drift", "f8"),
        ("short_last", "f8"),  # The last value, carried on through missing steps by each season's usual changes.
        ("long_last", "f8"),
        ("short_level", "f8"),  # Moving means that are carried on in the same way.
        ("long_level", "f8"),
        ("centre", "f8"),  # A very slow mean, and the mean distance from it.
        ("spread", "f8"),
        ("jitter", "f8"),  # The mean absolute change.
        ("error", "f8"),  # Of the guess.
        ("recent_error", "f8"),
        ("errors", "f8", (PREDICTORS,)),
        ("surprise", "f4"),  # The newest step's error, in the unit that it was guessed in.
        ("calm", "u1"),  # Changes in a row that were negligible beside the jitter.
        ("missing", "?"),
        ("wild", "?"),
        ("negative", "?"),  # Whether any value was.
        ("special", "i1"),  # The sign of a date's effect that the newest step bore out, or zero.
    ],
    align=True,
)
"""What a numeric target's lane carries from step to step, beside the hidden state. All zeros is a fresh one."""
COLUMN_TRACKER = np.dtype([(name, "f8") for name in ("seen", "last", "mean", "spread", "jitter", "calm")])
"""The same for a numeric column that other lanes read."""
