"""`bptt backtest`: the learner on a file, against naive forecasts."""

import sys
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from bptt_engine.backtest import WARM_UP_SHARE, Backtest, backtest
from bptt_engine.epoch_trial import ONE_TESTED_IN
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import BAND
from bptt_engine.tables.formats import read_file
from service.cli import plots
from service.cli.terminal import print_table, printable

LEAST_PLOTTED_STEPS, PLOTTED_HORIZONS = 100, 10


def run(file: Path, spec_fields: dict[str, Any], plot: Path | None) -> None:
    plots.check_path(plot)
    spec, table = ModelSpec.parse(spec_fields), read_file(file)
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Learning", total=None)
        result = backtest(table, spec, lambda done, total: progress.update(task, completed=done, total=total))
    for note in result.notes:
        print(printable(note), file=sys.stderr)
    _print(result)
    if plot:
        _draw(result, file.name, plot)


def _print(result: Backtest) -> None:
    spec = result.spec
    checked = f"{len(result.tracks):,} of {result.streams:,} streams" if result.streams > 1 else "one stream"
    print(f"{result.rows:,} rows, {checked}, horizon {spec.horizon}; the first {WARM_UP_SHARE:.0%} only train.")
    if spec.future_covariates:
        print(printable(f"Each forecast knew the true {', '.join(spec.future_covariates)}; real plans can be off."))
    print("Errors are mean absolute errors, or for categories the share of wrong guesses.\n")
    if targets := [score for score in result.scores if score.column not in spec.outcomes]:
        print_table(
            ["column", "bptt", "last value", "last season", "skill", "80% band covers"],
            [(*score[:4], _percent(score.skill), _percent(score.coverage)) for score in targets],
        )
    if outcomes := [score for score in result.scores if score.column in spec.outcomes]:
        rows = [(*score[:3], _percent(score.skill)) for score in outcomes]
        print_table(["outcome", "bptt", "best constant", "skill"], rows)
    if result.by_epochs:
        print(f"\nWith `bptt send --epochs`, on one in {ONE_TESTED_IN} sequences that were left out of training:\n")
        names = list(next(iter(result.by_epochs.values())))
        print_table(["epochs", *names], [(epochs, *errors.values()) for epochs, errors in result.by_epochs.items()])


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"


def _draw(result: Backtest, title: str, path: Path) -> None:
    """The end of the first stream, with forecasts that do not overlap."""
    track, horizon = next(iter(result.tracks.values())), result.spec.horizon
    scores = {score.column: score for score in result.scores}
    steps = track.scores["step"][-max(LEAST_PLOTTED_STEPS, PLOTTED_HORIZONS * horizon) :]
    with plots.panels(title, list(scores), path) as panels:
        for name, axes in panels.items():
            if name in (result.spec.categorical or []):
                naive = "best constant" if name in result.spec.outcomes else "last value"
                axes.barh([naive, "bptt"], [scores[name].last_value, scores[name].model])
                axes.set_xlabel("share of wrong guesses")
                continue
            cells = track.scores["columns"][name]
            plots.draw_actual(axes, steps, cells["actual"][-len(steps) :])
            if name in result.spec.outcomes:
                axes.plot(steps, cells["expected"][-len(steps) :], color="C0", label="predicted")
            free_from = steps[0]
            for forecast in track.forecasts if name in (result.spec.targets or []) else ():
                if free_from <= (first := forecast["first_step"]) <= steps[-1]:
                    free_from = first + horizon
                    plots.draw_forecast(axes, range(first, free_from), forecast["columns"][name], list(map(str, BAND)))
            axes.set_xlabel("step")
    print(f"\nWrote {printable(str(path))}.")
