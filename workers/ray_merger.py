"""The `Merger` as one Ray actor for all of a cluster's trainers. Weights travel to it by Ray's object store."""

import hashlib
import logging
import time
from typing import Any

import ray

from bptt_engine.state.merging import Weights
from workers.merger import Merger, Offer, Reply
from workers.store.errors import RedisError

NAMESPACE = "bptt"
ANSWER_SECONDS = 15.0
"""Enough for a new actor to start on a busy machine."""
PAUSE_SECONDS = 60.0
"""How long trainers do without an actor that has not answered."""

logger = logging.getLogger(__name__)


class RayMerger:
    """The first trainer that needs the actor starts it. If either dies, the next one starts another."""

    def __init__(self, redis_url: str) -> None:
        self._redis_url = redis_url
        self._actor: Any = None
        self._paused_until = 0.0
        self._stand_in: Merger | None = None
        """While there is no actor. It hears of other trainers' learning only from their commits."""

    def merge(self, offer: Offer) -> Weights | Reply:
        if time.monotonic() >= self._paused_until:
            try:
                self._actor = self._actor or self._find_or_start()
                reply = ray.get(self._actor.merge.remote(offer), timeout=ANSWER_SECONDS)
            except RedisError:
                raise
            except ray.exceptions.RayActorError:
                self._actor = None
            except (ray.exceptions.RayError, ValueError) as error:  # The second is a name that is being given up.
                logger.warning("Shards merge through Redis for now, as their actor failed: %s", type(error).__name__)
                self._actor, self._paused_until = None, time.monotonic() + PAUSE_SECONDS
            else:
                self._stand_in = None
                return reply
        self._stand_in = self._stand_in or Merger(self._redis_url)
        return self._stand_in.merge(offer)

    def _find_or_start(self) -> Any:
        actor_class: Any = ray.remote(Merger)
        return actor_class.options(
            name=f"merger-{hashlib.sha256(self._redis_url.encode()).hexdigest()[:16]}",  # Services can share a cluster.
            namespace=NAMESPACE,
            get_if_exists=True,
            num_cpus=0,  # Trainers wait while it works.
            label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
        ).remote(self._redis_url)
