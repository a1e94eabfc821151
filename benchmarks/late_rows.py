"""What late rows cost: the CPU time of a trickle in which one row in ten comes late, over that of a clean one."""

import time

import numpy as np

from bptt_engine import Learner

HISTORY_STEPS, TRICKLED_STEPS = 4096, 8000
LATE_EVERY, LATE_BY = 10, 25
START, HOUR = 1_500_001_200, 3600


def cpu_seconds(rows_a_request: int, has_late_rows: bool, trickled_steps: int = TRICKLED_STEPS) -> float:
    steps = np.arange(HISTORY_STEPS + trickled_steps)
    values = np.sin(steps * np.pi / 12) + np.random.default_rng(0).normal(0, 0.1, len(steps))
    learner, history, trickle = Learner(), steps[:HISTORY_STEPS], steps[HISTORY_STEPS:]
    learner.observe("s", {"time": START + HOUR * history, "y": values[history]})
    if has_late_rows:
        trickle = trickle[np.argsort(trickle + LATE_BY * (trickle % LATE_EVERY == 0), kind="stable")]
    started = time.process_time()
    for rows in trickle.reshape(-1, rows_a_request):
        learner.observe("s", {"time": START + HOUR * rows, "y": values[rows]})
    return time.process_time() - started


def main() -> None:
    cpu_seconds(10, has_late_rows=True, trickled_steps=100)  # This loads the kernels.
    for rows_a_request in (1, 10, 100):
        clean, late = (cpu_seconds(rows_a_request, has_late_rows) for has_late_rows in (False, True))
        print(f"{rows_a_request:3} rows a request: {clean:.2f} s clean, {late:.2f} s late, {late / clean:.2f} times")


if __name__ == "__main__":
    main()
