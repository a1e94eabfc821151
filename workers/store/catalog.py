"""Finding, listing and deleting models."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import redis

from bptt_engine.state.layout import FORMAT_FILE, REPORT_FILE, WEIGHTS_FILE
from bptt_engine.state.shape import Shape
from bptt_engine.timeline.admission import WHY_DROPPED
from workers.store.connection import run_script
from workers.store.errors import MigratingError
from workers.store.files import Files
from workers.store.keys import EXPIRING, Keys
from workers.store.leases import live_trainers, sweep_trash
from workers.store.model import Model, parse_spec, unknown_model, unknown_stream
from workers.store.model_state import ModelState, read_state

SURVEYED_AT_ONCE = 200
SWEEP_ROUNDS = 50
MIGRATION_WAIT_SECONDS, MIGRATION_POLL_SECONDS = 60.0, 0.1


@dataclass(frozen=True)
class Survey:
    models: list[ModelState]
    trainers: int
    memory_used_bytes: int
    memory_limit_bytes: int


class Catalog:
    def __init__(self, client: redis.Redis) -> None:
        self.client = client

    def survey(self) -> Survey:
        """Every model, the live trainers and Redis's memory."""
        return Survey(list(self.states(self.names())), *run_script(self.client, "capacity"))

    def names(self, search: str = "") -> list[str]:
        """In order, of the models whose names contain the text."""
        names = (name.decode() for name in run_script(self.client, "names"))
        return sorted(name for name in names if search.casefold() in name.casefold())

    def states(self, names: Sequence[str]) -> Iterator[ModelState]:
        """Of those that still exist. They are read a few at a time, so that Redis goes on serving others."""
        for first in range(0, len(names), SURVEYED_AT_ONCE):
            some = names[first : first + SURVEYED_AT_ONCE]
            replies = run_script(self.client, "survey", REPORT_FILE, " ".join(WHY_DROPPED), *some)
            yield from map(read_state, replies)

    def state(self, name: str) -> ModelState:
        if (state := next(self.states([name]), None)) is None:
            raise unknown_model(name)
        return state

    def open(self, name: str, stream: str = "") -> Model:
        """With a stream, the result's `files.slot` is that stream's."""
        return self._locate(name, stream)[0]

    def open_results(self, name: str, stream: str = "", *, forecasts: bool = False) -> Model:
        """The same, once the streams' files can be read, and with the columns that those have."""
        deadline = time.monotonic() + MIGRATION_WAIT_SECONDS
        while True:
            model, shapes = self._locate(name, stream)
            readable = ("ready",) if forecasts else ("ready", "learning")
            shards = list(zip(model.shards, shapes, strict=True))
            if not (behind := [files for files, shape in shards if shape.stage not in readable]):
                laid_out = [replace(files, laid_out_for=shape.narrowed(model.spec)) for files, shape in shards]
                return replace(model, shards=laid_out)
            for files in behind:
                run_script(self.client, "wake", files.keys.shard_id)
            if time.monotonic() > deadline or not self.live_trainers():
                raise MigratingError(
                    f"Model {name!r} is being moved to a new format or new columns, which a running trainer does. "
                    "Its events are accepted meanwhile. Try again shortly."
                )
            time.sleep(MIGRATION_POLL_SECONDS)

    def _locate(self, name: str, stream: str) -> tuple[Model, list[Shape]]:
        if (reply := run_script(self.client, "locate", name, stream, FORMAT_FILE, WEIGHTS_FILE)) is None:
            raise unknown_model(name)
        incarnation, text, slot, shapes = reply
        if stream and slot is None:
            raise unknown_stream(name, stream)
        spec, first = parse_spec(text), Keys(incarnation.decode())
        shards = [Files(self.client, keys, stream, int(slot or 0)) for keys in first.all_shards(spec.shards)]
        return Model(name, spec, shards[0], shards), [Shape.decode(spec, *shape) for shape in shapes]

    def delete(self, name: str) -> None:
        if run_script(self.client, "delete", name) is None:
            raise unknown_model(name)
        # Trainers finish what is left of a huge model, or what a crash here leaves.
        sweep_trash(self.client, SWEEP_ROUNDS)

    def live_trainers(self) -> int:
        return live_trainers(self.client)

    def models_that_expire_streams(self) -> list[str]:
        return [name.decode() for name in cast(set[bytes], self.client.smembers(EXPIRING))]
