"""The Ray driver: it keeps trainers running, and exits if Ray fails so as to start afresh."""

import contextlib
import json
import logging
import os
import signal
import threading
import time
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from workers import ray_node
from workers.demand import Demand
from workers.startup import log_to_terminal
from workers.supervisor import Part, python_command

if TYPE_CHECKING:
    from workers.trainer_handle import Needs

log = logging.getLogger(__name__)

OPTIONS_VARIABLE = "BPTT_POOL"
MOST_DEFAULT_TRAINERS = 8
MOST_DEFAULT_SPREAD_TRAINERS = 32
TRAINER_BASE_BYTES = 600 * 2**20
"""What a trainer takes beside its cache."""
CHECK_SECONDS = 0.25
QUIET_SECONDS = 3
STOP_SECONDS = 5
COMPLAINT_GAP_SECONDS = 60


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
    most_size: int | None = None
    cpus_each: int | None = None

    @property
    def spreads(self) -> bool:
        """Whether trainers go to any node of a cluster that someone else started."""
        return self.ray_address == "auto" and not self.redis_url.startswith("unix:")


class Plan(NamedTuple):
    size: int
    most_size: int
    """What backlogs can make the pool grow to."""
    cpus_each: int


def pool_part(options: PoolOptions, run_folder: Path, env: dict[str, str]) -> Part:
    # Options go by the environment, since anyone can read a command line. Ray puts the working
    # directory first on its workers' import path, so it must be one that holds no stray modules.
    env = env | {OPTIONS_VARIABLE: json.dumps(asdict(options)), "OPENBLAS_NUM_THREADS": "1"}
    return Part("the trainer pool", python_command(__name__), run_folder, env, stop_seconds=STOP_SECONDS + 1)


def plan_pool(cores: int, options: PoolOptions) -> Plan:
    """This machine's trainers share its cores. Those that spread over a cluster take one of its CPUs each."""
    size = options.size or max(1, min(cores // (options.cpus_each or 2), MOST_DEFAULT_TRAINERS))
    if options.spreads:
        most_size = options.most_size or options.size or MOST_DEFAULT_SPREAD_TRAINERS
        return Plan(size, max(size, most_size), options.cpus_each or 1)
    return Plan(size, size, options.cpus_each or (1 if options.ray_address == "auto" else max(1, cores // size)))


def _connect(options: PoolOptions) -> tuple[Plan, "Needs"]:
    addresses = None
    if options.ray_address == "auto":
        ray_node.prepare_driver()
    else:
        addresses = ray_node.prepare_member(options.ray_address) if options.ray_address else ray_node.prepare_private()
    import ray

    from workers.trainer_handle import Needs

    plan = plan_pool(ray_node.count_cores(), options)
    memory_bytes = options.trainer["cache_bytes"] + TRAINER_BASE_BYTES
    where: dict[str, Any] = {"address": "auto"}
    if addresses:
        node = ray_node.start(addresses, cpus=plan.size * plan.cpus_each, memory_bytes=plan.size * memory_bytes)
        where = {"address": node.address, "_temp_dir": node.temp_dir, "_node_ip_address": node.node_ip_address}
    ray.init(**where, log_to_driver=False, logging_level=logging.ERROR)
    here = {"label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}
    # On a node of the pool's own, nothing else competes for the GPUs, and its trainers may share one.
    gpus = int(options.ray_address == "auto" and options.trainer["device"] == "cuda")
    return plan, Needs(
        plan.cpus_each, memory_bytes, gpus, {"scheduling_strategy": "SPREAD"} if options.spreads else here
    )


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


def _keep_trainers(options: PoolOptions, plan: Plan, needs: "Needs", stop: threading.Event) -> None:
    from workers.trainer_handle import TrainerHandle, dismiss

    hire = partial(TrainerHandle, options.redis_url, options.trainer, needs)
    trainers = [hire() for _ in range(plan.size)]  # They load while Redis does.
    from workers.store import connect
    from workers.store.errors import RedisError
    from workers.store.leases import busy_shards

    _meet_redis(options, stop)
    client, demand = connect(options.redis_url), Demand(plan.size, plan.most_size, time.monotonic())
    while not stop.is_set():
        if plan.most_size > plan.size:
            with contextlib.suppress(RedisError):
                demand.note(busy_shards(client), time.monotonic())
        if demand.trainers != len(trainers):
            log.info("The backlogs call for %d trainers, and there were %d.", demand.trainers, len(trainers))
            trainers.sort(key=lambda trainer: not trainer.is_placed)
            dismiss(trainers[demand.trainers :], STOP_SECONDS)
            trainers = trainers[: demand.trainers] + [hire() for _ in range(demand.trainers - len(trainers))]
        for trainer in trainers:
            trainer.tend()
        stop.wait(CHECK_SECONDS)
    dismiss(trainers, STOP_SECONDS)


def main() -> None:
    log_to_terminal()
    options = PoolOptions(**json.loads(os.environ.pop(OPTIONS_VARIABLE)))
    try:
        plan, needs = _connect(options)
    except Exception as error:  # Ray raises plain exceptions too.
        log.error("Cannot start Ray at %s: %s", options.ray_address or "127.0.0.1", " ".join(str(error).split()))
        os._exit(1)
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    _keep_trainers(options, plan, needs, stop)
    os._exit(0)  # The supervisor ends Ray's processes, faster than Ray would.


if __name__ == "__main__":
    main()
