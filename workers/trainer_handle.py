"""One place in the pool, and the trainer that fills it now."""

import logging
import textwrap
import time
from dataclasses import dataclass
from typing import Any

import ray

from bptt_engine.errors import DeviceLostError
from workers.actor import TrainerActor

log = logging.getLogger(__name__)

SILENT_SECONDS = 30
PLACING_SECONDS = 10
COMPLAINT_GAP_SECONDS = 60
LONGEST_CAUSE = 320


@dataclass(frozen=True)
class Needs:
    """What each trainer asks of Ray."""

    cpus: int
    memory_bytes: int
    gpus: int
    placement: dict[str, Any]

    def against_the_cluster(self) -> str:
        free, whole = ray.available_resources(), ray.cluster_resources()
        amounts = {"CPU": (self.cpus, 1, "CPUs"), "memory": (self.memory_bytes, 2**30, "GiB of memory")}
        amounts |= {"GPU": (self.gpus, 1, "GPUs")} if self.gpus else {}
        return "; ".join(
            f"{needed / unit:.3g} {words}, where {free.get(name, 0) / unit:.3g} of the cluster's "
            f"{whole.get(name, 0) / unit:.3g} are free"
            for name, (needed, unit, words) in amounts.items()
        )


def _cause_of_death(error: Exception) -> str:
    """Ray's account, without the ids that precede it or the list of the machine's processes that can follow."""
    return textwrap.shorten(str(error).rpartition("Worker exit detail:")[2], LONGEST_CAUSE)


class TrainerHandle:
    def __init__(self, redis_url: str, options: dict[str, Any], needs: Needs) -> None:
        """`options` are keyword arguments of `Trainer`."""
        self._redis_url, self._options, self._needs = redis_url, options, needs
        self._hire()

    def _hire(self) -> None:
        needs = self._needs
        actor_class: Any = ray.remote(TrainerActor)
        asked = {"num_cpus": needs.cpus, "memory": needs.memory_bytes, "num_gpus": needs.gpus}
        self.actor = actor_class.options(**asked, **needs.placement).remote()
        self._placed = self.actor.__ray_ready__.remote()
        self._loaded = self.actor.load.remote(needs.cpus, self._options["device"])
        self._complain_at = time.monotonic() + PLACING_SECONDS
        self._answer: Any = None
        self._heard_at: float | None = None

    @property
    def is_placed(self) -> bool:
        return self._heard_at is not None or bool(ray.wait([self._placed], timeout=0)[0])

    def tend(self) -> None:
        if self._answer is None:
            self.actor.start.remote(self._redis_url, self._options)
            self._answer = self.actor.report.remote()
        if time.monotonic() >= self._complain_at and not self.is_placed:
            self._complain_at += COMPLAINT_GAP_SECONDS
            log.warning(
                "A trainer is waiting for Ray to place it. On one node, it needs %s. Add a node, or lower --workers, "
                "BPTT_WORKER_CPUS or BPTT_CACHE_BYTES.",
                self._needs.against_the_cluster(),
            )
        if fault := self._fault():
            log.warning("Replacing a trainer that %s.", fault)
            ray.kill(self.actor)
            self._hire()

    def _fault(self) -> str | None:
        if not ray.wait([self._answer], timeout=0)[0]:
            patience = max(SILENT_SECONDS, 3 * self._options["lease_seconds"])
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


def dismiss(trainers: list[TrainerHandle], seconds: float) -> None:
    """Give them so long to commit and let go of their shards."""
    if stopping := [trainer.actor.stop.remote() for trainer in trainers if trainer.is_placed]:
        ray.wait(stopping, num_returns=len(stopping), timeout=seconds)
    for trainer in trainers:
        ray.kill(trainer.actor)
