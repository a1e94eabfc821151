"""A stream's two clocks, the ledger's and the engine's, agree or are made to."""

import contextlib
import random

import numpy as np
import pytest

from bptt_engine.engine import Engine
from bptt_engine.errors import DataError, NotFoundError
from bptt_engine.intervals import DAY, HOUR, MINUTE
from bptt_engine.results import Results
from service.ingest.changes import DeleteStream, PatchSpec
from tests.workers.recorder import RAISES
from tests.workers.world import SMALL, START, World, hourly
from workers.store import entries
from workers.store.log import FETCH_ENTRIES
from workers.store.writer import Writer

pytestmark = pytest.mark.usefixtures("rare_audits")

LONGER_WINDOWS = SMALL | {"window_steps": 16}
"""A gap or a rebuild costs by the window. The longest requests are still cut into slices."""
SPECS = {
    "inferred": {},
    "local_days": {"interval": "1d", "timezone": "Europe/Berlin"},
    "aggregate": {"interval": "1h", "aggregate": "sum"},
    "ends_take_a_step": {"interval": "1h", "categorical": ["y"]},
    "full": {"training": LONGER_WINDOWS | {"method": "full", "max_sequence_steps": 400}},
}
FULL_OF_40 = {"learning": True, "training": SMALL | {"method": "full", "max_sequence_steps": 40}}


def repairs(caplog):
    return caplog.text.count("wrong clocks")


def next_times(draw, newest, interval):
    """Mostly the next rows, and otherwise late, jittery, far ahead or none."""
    count = draw.choice([0, 1, 1, 2, 5, 20])
    jump = draw.choice([0, 0, 0, 0, 3, -1, -10, -200, 100, 5000])
    jitter = draw.choice([0, 0, interval // 10])
    return [newest + (jump + row + 1) * interval + draw.randint(-jitter, jitter) for row in range(count)]


def live(world, draw, *, poisoned):
    """Random traffic, with a trainer that lags, takes slices of any size and crashes."""
    interval = DAY if world.spec.interval == "1d" else HOUR
    newest, sent = dict.fromkeys("abc", START), [({"a": [START]}, False)]
    world.send(sent[0][0])
    for _ in range(60):
        action = draw.choices(
            ["send", "resend", "poison", "delete", "patch", "work", "commit", "crash", "compare"],
            [12, 3, 2 * poisoned, 1, 1, 10, 3, 2, 1],
        )[0]
        with contextlib.suppress(DataError, NotFoundError):
            if action in ("send", "poison"):
                names = draw.sample("abc", draw.randint(1, 3))
                streams = {name: next_times(draw, newest[name], interval) for name in names}
                newest |= {name: max(times) for name, times in streams.items() if times and draw.random() < 0.8}
                sent.append((streams, draw.random() < 0.25))
            if action in ("send", "resend", "poison"):
                streams, end = draw.choice(sent) if action == "resend" else sent[-1]
                value = RAISES if action == "poison" else draw.choice([1.0, 2.0])
                world.send(streams, end=end, value=value, gateway=draw.randrange(2), awaited=draw.random() < 0.3)
            elif action == "delete":
                draw.choice(world.gateways).change("m", DeleteStream(draw.choice("abc")))
            elif action == "patch":
                world.store.change("m", PatchSpec({"anomaly_threshold": draw.uniform(0.1, 0.9)}))
        if action == "work":
            world.work(draw.choice([1e-6, 1e-4, 1.0]))
        elif action == "commit" and world.trainer:
            world.trainer.commit()
        elif action == "crash":
            world.crash()
        elif action == "compare":
            world.assert_clocks_agree()
    world.assert_clocks_agree()


@pytest.fixture
def small_entries(monkeypatch):
    monkeypatch.setattr(entries, "ENTRY_BYTES", 128)
    monkeypatch.setattr(entries, "LEAST_DEPTH", 4)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", SPECS)
def test_clocks_agree_with_no_repair_however_rows_are_sent_and_taken(redis_url, small_entries, caplog, kind, seed):
    live(World(redis_url, {"training": LONGER_WINDOWS} | SPECS[kind]), random.Random(f"{kind} {seed}"), poisoned=False)
    assert not repairs(caplog)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", SPECS)
def test_clocks_agree_again_whatever_is_set_aside(redis_url, small_entries, kind, seed):
    live(World(redis_url, {"training": LONGER_WINDOWS} | SPECS[kind]), random.Random(f"{kind} {seed}"), poisoned=True)


def test_rows_that_were_set_aside_do_not_decide_what_is_refused(redis_url, caplog):
    world, minutes = World(redis_url, {}), [START + 20 * HOUR + MINUTE * row for row in range(40)]
    world.send({"s": hourly(0, 20)}, value=RAISES)
    with pytest.raises(DataError, match="sharing a step of 1h"):
        world.send({"s": minutes})
    world.drain()
    world.send({"s": minutes})
    world.assert_clocks_agree()
    assert repairs(caplog) == 1 and world.clocks()[1]["size"][0] == MINUTE


@pytest.mark.parametrize("steps", [{}, {"interval": "event"}])
def test_an_entry_that_is_set_aside_still_ends_its_sequences(redis_url, steps):
    world = World(redis_url, FULL_OF_40 | steps)
    world.send({"s": hourly(0, 30)})
    world.drain()
    world.send({"s": hourly(30, 32)}, value=RAISES, end=True)
    world.send({"s": hourly(32, 62)})
    world.drain()
    state, model = world.store.catalog.state("m"), world.store.catalog.open("m")
    (clock,) = Engine(model.spec, model.files).clocks(np.array([0]))
    assert clock["next_step"] - clock["sequence_start"] == 30
    assert (len(state.set_aside), state.events_processed, state.report.updates) == (1, 60, 0)


def test_an_end_that_crashes_too_is_given_up(redis_url):
    class FailsAtEnds(Engine):
        def processing(self, slots, events):
            if events.ends.any():
                raise ArithmeticError("poison")
            return super().processing(slots, events)

    world = World(redis_url, {}, FailsAtEnds)
    world.send({"s": hourly(0, 30)}, end=True)
    world.send({"s": hourly(30, 50)})
    world.assert_clocks_agree()
    assert [report.entry for report in world.store.catalog.state("m").set_aside] == [1]
    assert world.clocks()[1]["newest_time"][0] == hourly(49, 50)[0]


@pytest.mark.parametrize("has_digests", [True, False], ids=["format 2", "format 1"])
def test_a_ledger_that_went_its_own_way_is_repaired_by_the_next_event(redis_url, monkeypatch, caplog, has_digests):
    if not has_digests:
        monkeypatch.setattr("service.ingest.appending.clock_digests", lambda clocks: None)
    world = World(redis_url, {})
    world.send({"s": hourly(0, 20), "other": hourly(0, 20)})
    world.assert_clocks_agree()
    draft, slots = world.store.writer.open("m"), np.array([0])
    ledgers = draft.ledgers.read(slots)
    ledgers["clock"]["shift"] += 5
    draft.ledgers.write(slots, ledgers)
    assert world.store.writer.store(draft)
    world.send({"s": hourly(20, 21), "other": hourly(20, 21)})
    world.assert_clocks_agree()
    assert repairs(caplog) == 1 and "of 1 streams" in caplog.text


@pytest.mark.parametrize(("stream", "requests"), [("s", 1), ("other", 1), ("other", FETCH_ENTRIES + 1)])
@pytest.mark.parametrize("moment", ["open", "store"])
def test_a_repair_loses_no_race_with_a_gateway(redis_url, monkeypatch, stream, requests, moment):
    world, hours = World(redis_url, {}), list(range(100, 100 + requests))

    def after_a_gateway(*arguments):
        while hours:
            hour = hours.pop(0)
            world.send({stream: hourly(hour, hour + 1)})
        return getattr(Writer, moment)(*arguments)

    monkeypatch.setattr("workers.clock_check.Writer", type("Outrun", (Writer,), {moment: after_a_gateway}))
    world.send({"s": hourly(0, 20)}, value=RAISES)
    world.assert_clocks_agree()
    assert not hours and world.store.catalog.state("m").events_processed == requests


def test_clocks_that_agree_cost_no_look_at_the_ledgers(redis_url, monkeypatch):
    monkeypatch.delattr("workers.clock_check.Writer")
    world = World(redis_url, {})
    for hour in range(20):
        world.send({"s": hourly(hour, hour + 1)})
        world.assert_clocks_agree()


def test_rows_that_were_set_aside_are_not_taken_for_resent(redis_url):
    world = World(redis_url, SPECS["aggregate"])
    for _ in range(2):
        world.send({"s": hourly(0, 20)}, value=RAISES)
        world.drain()
    assert world.store.catalog.state("m").events_accepted == 40


def test_a_stream_that_falls_quiet_is_rebuilt_in_spare_time(redis_url, monkeypatch):
    world, times = World(redis_url, {"training": LONGER_WINDOWS}), hourly(0, 1500)
    world.send({"s": np.delete(times, [1400, 1410, 1420, 1430, 1440]).tolist()})
    for hour in (1400, 1410, 1420, 1430, 1440):
        world.send({"s": [times[hour]]})
        world.drain()

    def surprise():
        model = world.store.catalog.open("m")
        return Results(model.spec, model.files).scores(0, 1440, 1)["surprise"][0]

    assert surprise() is None and not world.trainer.use_spare_time()
    monkeypatch.setattr("workers.leased_shard.QUIET_SECONDS", 0)
    assert world.trainer.use_spare_time()
    world.work()
    world.trainer.commit()
    assert surprise() is not None and not world.trainer.use_spare_time()
