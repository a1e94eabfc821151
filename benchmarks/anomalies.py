"""Score the default model on the Numenta Anomaly Benchmark (Lavin and Ahmad, 2015), under its standard profile.

python benchmarks/anomalies.py [FOLDER]

FOLDER/nab/windows.json maps the path of each CSV file beside it to its labelled windows, as pairs of times.
Without a folder, count false alarms on generated streams that have no anomaly.
"""

import argparse
import csv
import json
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bptt_engine import Learner, ModelSpec

FALSE_ALARM_COST, MISS_COST = 0.11, 1.0
RESAMPLES = 1000
ORDINARY_STEPS, ORDINARY_SEEDS = 10_000, 4


class Scored(NamedTuple):
    scores: np.ndarray
    windows: list[tuple[int, int]]
    """First and last rows."""

    @property
    def probation(self) -> int:
        """Rows that a detector may learn from without being judged."""
        return min(len(self.scores) * 15 // 100, 750)

    @property
    def judged_windows(self) -> list[tuple[int, int]]:
        return [(first, last) for first, last in self.windows if last >= self.probation]


def run(path: Path, windows: list[list[str]]) -> Scored:
    """Feed a file to a new model. Each row takes the score of the step nearest in time."""
    with path.open() as file:
        times, values = zip(*list(csv.reader(file))[1:], strict=True)
    learner = Learner(ModelSpec(history_steps=100_000))
    learner.observe("only", {"time": list(times), "value": np.array(values, float)})
    page = learner.scores("only", limit=100_000)
    row_times = np.array(times, "datetime64[s]")
    step_times = np.array([time.removesuffix("Z") for time in page["time"]], "datetime64[s]")
    steps = np.searchsorted(step_times[:-1] + np.diff(step_times) / 2, row_times)
    inside = [(np.datetime64(start) <= row_times) & (row_times <= np.datetime64(end)) for start, end in windows]
    spans = sorted((int(rows[0]), int(rows[-1])) for rows in map(np.flatnonzero, inside))
    return Scored(np.nan_to_num(np.array(page["anomaly_score"], float))[steps], spans)


def timeliness(widths_after_end: float) -> float:
    """The paper's scaled sigmoid: near 1 at a window's start, 0 at its end, and near -1 well after it."""
    return 2 / (1 + np.exp(5 * min(widths_after_end, 10))) - 1


def judge(file: Scored, threshold: float) -> tuple[float, int, int]:
    """Points above those of raising no alarm, windows found, and false alarms."""
    points, found, false_alarms = 0.0, set(), 0
    for row in np.flatnonzero(file.scores[file.probation :] >= threshold) + file.probation:
        first, last = max((window for window in file.windows if window[0] <= row), default=(-1, -1))
        if row > last:
            points += FALSE_ALARM_COST * (timeliness((row - last) / max(last - first, 1)) if first >= 0 else -1)
            false_alarms += 1
        elif first not in found:
            points += MISS_COST + timeliness((row - last - 1) / (last - first + 1)) / timeliness(-1)
            found.add(first)
    return points, len(found), false_alarms


def report(files: list[Scored], label: str, threshold: float) -> None:
    points, found, false_alarms = np.array([judge(file, threshold) for file in files]).T
    windows = np.array([len(file.judged_windows) for file in files])
    perfect = (1 + MISS_COST) * windows
    draws = np.random.default_rng(0).integers(len(files), size=(RESAMPLES, len(files)))
    low, high = np.percentile(100 * points[draws].sum(1) / np.maximum(perfect[draws].sum(1), 1), [5, 95])
    print(
        f"{label} threshold {threshold:.3f}: score {100 * points.sum() / perfect.sum():.1f} "
        f"({low:.0f} to {high:.0f} in 90% of resamples of the {len(files)} files), "
        f"{found.sum():.0f} of {windows.sum()} windows found, {false_alarms.sum():.0f} false alarms"
    )


def ordinary_streams(seed: int) -> dict[str, np.ndarray]:
    rng, steps = np.random.default_rng(seed), np.arange(ORDINARY_STEPS)
    noise = rng.normal(size=ORDINARY_STEPS)
    return {
        "seasonal": 10 + np.sin(steps * 2 * np.pi / 24) + 0.1 * noise,
        "noise": noise,
        "trend": 0.05 * steps + noise,
        "counter": 1e9 + rng.poisson(5, ORDINARY_STEPS).cumsum(),
        "constant": np.full(ORDINARY_STEPS, 7.0),
        "random walk": noise.cumsum(),
        "heavy tails": rng.standard_t(3, ORDINARY_STEPS),
        "intermittent": (rng.random(ORDINARY_STEPS) < 0.05) * (1.0 + rng.poisson(3, ORDINARY_STEPS)),
    }


def count_false_alarms() -> None:
    alarms: Counter[str] = Counter()
    for seed in range(ORDINARY_SEEDS):
        for kind, values in ordinary_streams(seed).items():
            learner = Learner(ModelSpec(history_steps=ORDINARY_STEPS))
            learner.observe("only", {"value": values})
            alarms[kind] += sum(learner.scores("only", limit=ORDINARY_STEPS)["is_anomaly"])
    for kind, count in alarms.items():
        print(f"{kind}: {count / ORDINARY_SEEDS:.2f} alarms in the first {ORDINARY_STEPS:,} steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    if (folder := parser.parse_args().folder) is None:
        count_false_alarms()
        return
    corpus = folder / "nab"
    if not (labels := corpus / "windows.json").is_file():
        parser.error(f"{labels} does not exist. Name the folder that holds nab/.")
    files = [run(corpus / name, windows) for name, windows in json.loads(labels.read_text()).items()]
    highest = np.unique(np.concatenate([file.scores for file in files]))[-1000:]
    report(files, "Best", max(highest, key=lambda threshold: sum(judge(file, threshold)[0] for file in files)))
    report(files, "Default", ModelSpec().anomaly_threshold)


if __name__ == "__main__":
    main()
