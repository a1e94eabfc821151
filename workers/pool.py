"""The Ray driver: it keeps a fixed number of trainers running, and exits if Ray fails so as to start afresh."""

import json
import logging
import os
import signal
import textwrap
import threading
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from bptt_engine.errors import DeviceLostError
from workers import ray_node
from workers.actor import TrainerActor
from workers.startup import log_to_terminal
from workers.supervisor import Part, python_command

log = logging.getLogger(__name__)

OPTIONS_VARIABLE = "BPTT_POOL"
MOST_DEFAULT_TRAINERS = 8
CHECK_SECONDS = 0.25
QUIET_SECONDS = 3
SILENT_SECONDS = 30
STOP_SECONDS = 5
PLACING_SECONDS = 10
COMPLAINT_GAP_SECONDS = 60
LONGEST_CAUSE = 320


@dataclass(frozen=True)
class PoolOptions:
    redis_url: str = field(repr=False)
    trainer: dict[str, Any]
    """Keyword arguments of `Trainer`."""
    size: int | None = None
    ray_address: str | None = None
    """None starts a private cluster, `host:port` adds this machine to one, `auto` uses this machine's node."""
    alone: bool = False
    """No other pool can reach this Redis, so any lease in it is a dead trainer's."""
    accept_data_loss: bool = False


def pool_part(options: PoolOptions, run_folder: Path, env: dict[str, str]) -> Part:
    # Options go by the environment, since anyone can read a command line. Ray puts the working
    # directory first on its workers' import path, so it must be one that holds no stray modules.
    env = env | {OPTIONS_VARIABLE: json.dumps(asdict(options)), "OPENBLAS_NUM_THREADS": "1"}
    return Part("the trainer pool", python_command(__name__), run_folder, env, stop_seconds=STOP_SECONDS + 1)


def plan_pool(cores: int, size: int | None) -> tuple[int, int]:
    """How many trainers to run, and with how many threads each."""
    size = size or max(1, min(cores // 2, MOST_DEFAULT_TRAINERS))
    return size, max(1, cores // size)


def _cause_of_death(error: Exception) -> str:
    """Ray's account, without the ids that precede it or the list of the machine's processes that can follow."""
    return textwrap.shorten(str(error).rpartition("Worker exit detail:")[2], LONGEST_CAUSE)


class _Seat:
    """One place in the pool, and the trainer that fills it now."""

    def __init__(self, options: PoolOptions, threads: int, placement: dict[str, Any]) -> None:
        self._options, self._threads, self._placement = options, threads, placement
        self._hire()

    def _hire(self) -> None:
        import ray

        actor_class: Any = ray.remote(TrainerActor)
        self.actor = actor_class.options(num_cpus=1, **self._placement).remote()
        self._placed = self.actor.__ray_ready__.remote()
        self._loaded = self.actor.load.remote(self._threads, self._options.trainer["device"])
        self._complain_at = time.monotonic() + PLACING_SECONDS
        self._answer: Any = None
        self._heard_at: float | None = None

    def tend(self) -> None:
        import ray

        if self._answer is None:
            self.actor.start.remote(self._options.redis_url, self._options.trainer)
            self._answer = self.actor.report.remote()
        if self._heard_at is None:
            self._complain_if_unplaced()
        if fault := self._fault():
            log.warning("Replacing a trainer that %s.", fault)
            ray.kill(self.actor)
            self._hire()

    def _complain_if_unplaced(self) -> None:
        import ray

        if time.monotonic() < self._complain_at or ray.wait([self._placed], timeout=0)[0]:
            return
        self._complain_at += COMPLAINT_GAP_SECONDS
        log.warning(
            "A trainer is waiting for Ray to place it. It needs 1 CPU, and %g of the cluster's %g are free. "
            "If none is, add a node or lower --workers.",
            ray.available_resources().get("CPU", 0),
            ray.cluster_resources().get("CPU", 0),
        )

    def _fault(self) -> str | None:
        import ray

        if not ray.wait([self._answer], timeout=0)[0]:
            patience = max(SILENT_SECONDS, 3 * self._options.trainer["lease_seconds"])
            silent = self._heard_at is not None and time.monotonic() - self._heard_at > patience
            return f"has not answered for {patience:.0f} s" if silent else None
        try:
            if self._heard_at is None:
                ray.get(self._loaded)
            fault, records = ray.get(self._answer)
        except ray.exceptions.ActorUnschedulableError:
            # Ray says so at once, and would again for the next one.
            patient = time.monotonic() < self._complain_at
            return None if patient else "Ray cannot place: this machine's node has no CPUs, or has left the cluster"
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, DeviceLostError):
                return f"cannot train ({error.cause})"
            raise  # Its libraries do not load, and no other trainer's would.
        except ray.exceptions.OutOfMemoryError as error:
            return f"Ray killed ({_cause_of_death(error)}). Add memory, or lower BPTT_CACHE_BYTES or --workers"
        except ray.exceptions.RayError as error:
            return f"died ({_cause_of_death(error)})"
        for level, message in records:
            log.log(level, message)
        self._heard_at, self._answer = time.monotonic(), self.actor.report.remote()
        return fault


def _connect(options: PoolOptions) -> tuple[int, int]:
    """Connect to Ray. Returns the number of trainers to run, and the threads of each."""
    addresses = None
    if options.ray_address == "auto":
        ray_node.prepare_driver()
    else:
        addresses = ray_node.prepare_member(options.ray_address) if options.ray_address else ray_node.prepare_private()
    import ray

    size, threads = plan_pool(ray_node.count_cores(), options.size)
    where: dict[str, Any] = {"address": "auto"}
    if addresses:
        node = ray_node.start(addresses, cpus=size)
        where = {"address": node.address, "_temp_dir": node.temp_dir, "_node_ip_address": node.node_ip_address}
    ray.init(**where, log_to_driver=False, logging_level=logging.ERROR)
    return size, threads


def _meet_redis(options: PoolOptions, stop: threading.Event) -> None:
    """Wait for Redis, saying why if that takes long, and fence an earlier run's trainers."""
    from workers.store import connect_if_fit, release_all_leases
    from workers.store.errors import RedisError

    complain_at = time.monotonic() + QUIET_SECONDS
    while not stop.is_set():
        try:
            with connect_if_fit(options.redis_url, accept_data_loss=options.accept_data_loss) as client:
                client.ping()
            if options.alone:
                release_all_leases(options.redis_url)
            return
        except RedisError as error:
            if time.monotonic() > complain_at:
                log.warning("Waiting for Redis: %s", error)
                complain_at += COMPLAINT_GAP_SECONDS
            stop.wait(0.1)


def main() -> None:
    log_to_terminal()
    options = PoolOptions(**json.loads(os.environ.pop(OPTIONS_VARIABLE)))
    try:
        size, threads = _connect(options)
    except Exception as error:  # Ray raises plain exceptions too.
        log.error("Cannot start Ray at %s: %s", options.ray_address or "127.0.0.1", " ".join(str(error).split()))
        os._exit(1)
    import ray

    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    here = {"label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}
    spread = options.ray_address == "auto" and not options.redis_url.startswith("unix:")
    seats = [_Seat(options, threads, {"scheduling_strategy": "SPREAD"} if spread else here) for _ in range(size)]
    _meet_redis(options, stop)
    while not stop.is_set():
        for seat in seats:
            seat.tend()
        stop.wait(CHECK_SECONDS)
    ray.wait([seat.actor.stop.remote() for seat in seats], num_returns=size, timeout=STOP_SECONDS)
    for seat in seats:
        ray.kill(seat.actor)
    os._exit(0)  # The supervisor ends Ray's processes, faster than Ray would.


if __name__ == "__main__":
    main()
