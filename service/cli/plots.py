"""The figure that the commands draw in: one panel a column."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from service.cli.terminal import CommandError, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
MOST_PANELS = 12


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
    figure = Figure(figsize=(10, 0.6 + 2.6 * len(columns)), layout="constrained")
    figure.suptitle(printable(title))
    drawn = dict(zip(columns, figure.subplots(len(columns), squeeze=False)[:, 0], strict=True))
    yield drawn
    for name, axes in drawn.items():
        axes.set_title(printable(name), loc="left")
        axes.spines[["top", "right"]].set_visible(False)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=6, frameon=False, fontsize="small", borderpad=0)
    figure.savefig(path, dpi=120)
