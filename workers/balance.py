"""When a trainer should pass shards to another. Each decides for itself, from the loads that all of them publish."""

from collections.abc import Mapping

from workers.store.leases import Load

BUSY = 0.25
"""The share of time with a backlog from which a shard is moved for its load, rather than to even out the counts."""
MOST_IDLE_MOVES = 100
MARGIN = 1.5
"""Loads must differ by so many times a shard's own, or it would come straight back."""


def plan_handover(mine: Mapping[str, float], peers: Mapping[str, Load]) -> tuple[str, list[str]]:
    """The heir and the shards to pass it, often none. `mine` holds each shard's share of time with a backlog."""
    if not peers:
        return "", []
    heir = min(peers, key=lambda peer: peers[peer])
    gap = sum(mine.values()) - peers[heir].busy
    if movable := [shard for shard, busy in mine.items() if BUSY <= busy < gap / MARGIN]:
        return heir, sorted(movable, key=mine.__getitem__)[: max(1, int(gap / 2))]
    heir = min(peers, key=lambda peer: peers[peer].shards)
    idle = sorted((shard for shard, busy in mine.items() if busy < BUSY), key=mine.__getitem__)
    return heir, idle[: min(MOST_IDLE_MOVES, max(0, len(mine) - peers[heir].shards) // 2)]
