"""How good the default model's answers are on public data, strictly causally.

python -m benchmarks.accuracy FOLDER [forecasts] [dsof] [m4] [text] [logs]

docs/benchmarks.md lists the files that FOLDER must hold.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import polars as pl

from bptt_engine import Learner, ModelSpec

HORIZON, LAGS, MOST_STEPS = 24, 336, 17_520
ETT = ["HUFL", "HULL", "MUFL", "MULL", "LUFL", "LULL", "OT"]
SERIES = {
    "ETTh1": ("ETTh1.csv", ETT, "1h"),
    "ETTh2": ("ETTh2.csv", ETT, "1h"),
    "bike rentals": ("bike_sharing_dataset_clean.csv", ["users"], "1h"),
    "Victoria demand": ("vic_electricity.csv", ["Demand"], "30m"),
    "taxi rides": ("nyc_taxi.csv", ["value"], "30m"),
    "exchange rates": ("exchange_rate.txt.gz", None, None),
    "Victoria temperature": ("vic_electricity.csv", ["Temperature"], "30m"),
    "bike temperature": ("bike_sharing_dataset_clean.csv", ["temp"], "1h"),
    "office temperature": ("../nab/realKnownCause/ambient_temperature_system_failure.csv", ["value"], "1h"),
}


def load(folder: Path, name: str) -> pl.DataFrame:
    """Rows are taken as consecutive steps, as the ridge regression must take them."""
    file, columns, interval = SERIES[name]
    table = pl.read_csv(folder / "forecast" / file, has_header=columns is not None, infer_schema_length=None)[
        :MOST_STEPS
    ]
    if columns is None:
        return table
    start = np.datetime64(table[0, 0].rstrip("Z"), "us")
    step = np.timedelta64(int(interval[:-1]), interval[-1])
    return table.select(columns).with_columns(time=start + step * np.arange(len(table)))


def values_of(table: pl.DataFrame) -> np.ndarray:
    return table.drop("time", strict=False).to_numpy().astype(float)


def walk(table: pl.DataFrame, origins: Sequence[int], learning: bool = True) -> np.ndarray:
    """(3, origins, horizon, columns): the 10% quantile, the median and the 90% quantile, each issued in its time."""
    learner, issued = Learner(ModelSpec(learning=learning)), []
    for start, stop in zip([0, *origins], origins, strict=False):
        learner.observe("only", table[start:stop])
        columns = learner.forecast("only")["columns"].values()
        issued.append([[column["quantiles"][level] for column in columns] for level in ("0.1", "0.5", "0.9")])
    return np.moveaxis(np.array(issued), (1, 3), (0, 2))


def ridge(values: np.ndarray, origins: Sequence[int]) -> Iterator[np.ndarray]:
    """Changes over the horizon from the last 336 steps, one model for all columns, refitted at each origin."""
    products, fitted_to = np.zeros((LAGS, LAGS + HORIZON)), LAGS
    for origin in origins:
        ends = np.arange(fitted_to, origin - HORIZON + 1)
        examples = values[ends[:, None] + np.arange(-LAGS, HORIZON)] - values[ends - 1, None]
        examples = examples.swapaxes(1, 2).reshape(-1, LAGS + HORIZON)
        products += examples[:, :LAGS].T @ examples
        weights = np.linalg.solve(products[:, :LAGS] + 30 * np.eye(LAGS), products[:, LAGS:])
        fitted_to, level = ends[-1] + 1, values[origin - 1]
        yield level + weights.T @ (values[origin - LAGS : origin] - level)


def forecasts(folder: Path) -> None:
    print(f"{'Error over ridge':22} {'bptt':>6} {'frozen':>12} {'80% band':>9}")
    ratios = []
    for name in SERIES:
        table = load(folder, name)
        values, origins = values_of(table), range(len(table) // 4, len(table) - HORIZON, 23)
        unit, truth = values[: origins[0]].std(axis=0), values[np.add.outer(origins, np.arange(HORIZON))]
        low, median, high = walk(table, origins)
        ablated = walk(table, origins, learning=False)[1]
        linear = unit * np.array(list(ridge(values / unit, origins)))
        errors = [np.mean(np.abs(guess - truth) / unit) for guess in (median, ablated, linear)]
        ratios.append([errors[0] / errors[2], errors[1] / errors[2]])
        print(f"{name:22} {ratios[-1][0]:6.3f} {ratios[-1][1]:12.3f} {np.mean((low <= truth) & (truth <= high)):9.0%}")
    means = [geometric_mean(column) for column in zip(*ratios[:6], strict=True)]
    print(f"{'first six, geometric':22} {means[0]:6.3f} {means[1]:12.3f}")


def dsof(folder: Path) -> None:
    """The split and scaling of DSOF (ICLR 2025): 2,880 rows set the scale, and rows 3,600 to 14,400 are tested."""
    table, origins = load(folder, "ETTh2"), range(3600, 14_401 - HORIZON, 7)
    values = values_of(table)
    errors = (walk(table, origins)[1] - values[np.add.outer(origins, np.arange(HORIZON))]) / values[:2880].std(axis=0)
    print(f"ETTh2, horizon 24: mean squared error {np.mean(errors**2):.3f}")


def m4(folder: Path) -> None:
    """All series are streams of one model, aligned at their ends and arriving two days at a time."""
    past, future = (
        pl.read_csv(folder / f"forecast/M4-Hourly-{part}.csv", infer_schema=False).unpivot(index="V1").drop_nulls()
        .select(stream="V1", y=pl.col("value").cast(float, strict=False)).drop_nulls()
        for part in ("train", "test")
    )  # fmt: skip
    learner = Learner(ModelSpec(horizon=48, seasons=[24, 168]))
    left = past.select(pl.int_range(pl.len()).reverse().over("stream") // 48).to_series()
    for turn in range(left.max(), -1, -1):
        learner.observe(None, past.filter(left == turn))
    errors = []
    for (name,), rows in future.group_by("stream"):
        guess, truth = np.array(learner.forecast(name)["columns"]["y"]["median"]), rows["y"].to_numpy()
        errors.append(np.abs(guess - truth) / (np.abs(guess) + np.abs(truth)))
    print(f"M4 Hourly: sMAPE {200 * np.mean(errors):.2f}")


def text(folder: Path) -> None:
    symbols = [f"u{ord(letter)}" for letter in (folder / "events/tinyshakespeare_input.txt").read_text()]
    fields = {"targets": ["symbol"], "categorical": ["symbol"], "network": {"hidden_size": 256}}
    learner = Learner(ModelSpec(**fields, history_steps=len(symbols)))
    learner.observe("only", {"symbol": symbols})
    print(f"Text: {np.mean(learner.scores('only', 0, len(symbols))['surprise']) / np.log(2):.3f} bits a character")


def logs(folder: Path) -> None:
    """Learn normal HDFS sequences, stop learning, and judge a labelled sample."""
    learner = Learner(ModelSpec(targets=["key"], categorical=["key"]))

    def observe(kind: str, lines: list[str]) -> None:
        rows = pl.DataFrame({"key": [line.split() for line in lines]}).with_row_index("stream")
        for part in rows.with_columns(stream=kind + pl.col("stream").cast(str)).iter_slices(100):
            learner.observe(None, part.explode("key"), end_sequence=True)

    observe("normal", (folder / "events/hdfs_train").read_text().splitlines())
    learner.revise(learner.spec.patched({"learning": False}))
    sample = pl.read_csv(folder / "events/hdfs_robust_log_valid.csv", schema_overrides={"Sequence": pl.String})
    observe("sample", sample["Sequence"].to_list())
    scores, abnormal = [learner.scores(f"sample{n}") for n in range(len(sample))], sample["label"].to_numpy() == 1

    def f1(flagged: np.ndarray) -> float:
        return 2 * (flagged & abnormal).sum() / (flagged.sum() + abnormal.sum())

    peaks = np.array([max(each["surprise"]) for each in scores])
    best, default = (
        max(f1(peaks >= cut) for cut in np.unique(peaks)),
        f1(np.array([any(s["is_anomaly"]) for s in scores])),
    )
    print(f"HDFS: F1 {best:.3f} at the best threshold on surprise, {default:.3f} by is_anomaly")


if __name__ == "__main__":
    benchmarks = {each.__name__: each for each in (forecasts, dsof, m4, text, logs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="|".join(benchmarks))
    arguments = parser.parse_args()
    for name in arguments.names or benchmarks:
        benchmarks[name](arguments.folder)
