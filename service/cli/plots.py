"""The figure that the commands draw in: one panel a column."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from service.cli.terminal import CommandError, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
MOST_PANELS = 12
WIDTH_INCHES, TITLE_INCHES, PANEL_INCHES = 10, 0.6, 2.6


def check_path(path: Path | None) -> None:
    """Before the work, not after it."""
    if path and path.suffix.lower() not in FORMATS:
        raise CommandError(f"--plot needs a file name that ends in one of {', '.join(FORMATS)}.")
    if path and not path.parent.is_dir():
        raise CommandError(f"--plot cannot write into {printable(str(path.parent))}: there is no such folder.")


@contextmanager
def panels(title: str, columns: list[str], path: Path) -> Iterator[dict[str, "Axes"]]:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update(
        {"text.parse_math": False, "date.converter": "concise", "axes.formatter.useoffset": False}
    )
    columns = columns[:MOST_PANELS]
    figure = Figure(figsize=(WIDTH_INCHES, TITLE_INCHES + PANEL_INCHES * len(columns)), layout="constrained")
    figure.suptitle(printable(title))
    drawn = dict(zip(columns, figure.subplots(len(columns), squeeze=False)[:, 0], strict=True))
    yield drawn
    for name, axes in drawn.items():
        axes.set_title(printable(name), loc="left")
        axes.spines[["top", "right"]].set_visible(False)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=6, frameon=False, fontsize="small", borderpad=0)
    figure.savefig(path, dpi=120)


def _floats(values: Sequence[float | None]) -> list[float]:
    return [math.nan if value is None else value for value in values]


def draw_actual(axes: "Axes", positions: Any, values: Sequence[float | None], anomalies: Sequence[bool] = ()) -> None:
    axes.plot(positions, _floats(values), color="0.2", linewidth=1, label="actual")
    if any(anomalies):
        odd = [value if is_odd else None for value, is_odd in zip(values, anomalies, strict=True)]
        axes.plot(positions, _floats(odd), "o", color="C3", label="anomaly")


def draw_forecast(axes: "Axes", positions: Any, column: dict[str, Any], levels: list[str]) -> None:
    """The median, and a band for each pair of the ascending `levels`. Only a panel's first is in the legend."""
    hidden = "_" if "forecast" in axes.get_legend_handles_labels()[1] else ""
    axes.plot(positions, _floats(column["median"]), ".-", color="C0", markersize=3, label=f"{hidden}forecast")
    for low, high in zip(levels[: len(levels) // 2], reversed(levels), strict=False):
        bottom, top = (_floats(column["quantiles"][level]) for level in (low, high))
        label = f"{hidden}{100 * float(low):g}% to {100 * float(high):g}%"
        axes.fill_between(positions, bottom, top, color="C0", alpha=0.18, linewidth=0, label=label)
