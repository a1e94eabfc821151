"""How far trainers have come with the entries that requests wait for."""

import asyncio
from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np
import redis

from workers.store.connection import connect_async, run_script
from workers.store.entries import FINISHED, PROGRESS
from workers.store.keys import COMMITTED

CONSUMED, SET_ASIDE = 0, 2


class Ticket(NamedTuple):
    """A request's place in a model's log."""

    incarnation: str
    entries: list[int]
    part: int | None = None
    """Which stream of a shared entry is the request's."""


class Fate(Enum):
    PENDING = "pending"
    PROCESSED = "processed"
    SET_ASIDE = "set aside"
    DELETED = "deleted"


def fates(client: redis.Redis, tickets: Sequence[Ticket]) -> list[Fate]:
    """What has become of each of one model's tickets."""
    numbers = list({number for ticket in tickets for number in ticket.entries})
    reply = run_script(client, "progress", tickets[0].incarnation, *numbers)
    if reply is None:
        return [Fate.DELETED] * len(tickets)
    states = dict(zip(numbers, reply, strict=True))

    def fate(ticket: Ticket) -> Fate:
        found = Fate.PROCESSED
        for state in map(states.get, ticket.entries):
            if state == SET_ASIDE:
                found = Fate.SET_ASIDE
            elif isinstance(state, bytes) and ticket.part is not None:
                if np.frombuffer(state, PROGRESS)[ticket.part] != FINISHED:
                    return Fate.PENDING
            elif state != CONSUMED:
                return Fate.PENDING
        return found

    return list(map(fate, tickets))


async def hear_commits(redis_url: str, on_commit: Callable[[str], None]) -> None:
    """Report the incarnation of each commit, until cancelled. Some go unheard during an outage."""
    async with connect_async(redis_url) as client:
        while True:
            try:
                async with client.pubsub(ignore_subscribe_messages=True) as channel:
                    await channel.subscribe(COMMITTED)
                    while True:
                        if message := await channel.get_message(timeout=10):
                            on_commit(message["data"].decode())
                        else:
                            # Without traffic, a connection that was cut would look merely quiet.
                            await channel.ping()
            except redis.RedisError:
                await asyncio.sleep(0.2)
