"""The shards of one model, and their merger, a step at a time."""

from types import SimpleNamespace

import numpy as np
import pytest

from bptt_engine.engine import Engine
from bptt_engine.spec import ModelSpec
from bptt_engine.state.merging import Lineage
from service.ingest.changes import PatchSpec
from tests.workers.world import BASE
from workers.leased_shard import LeasedShard
from workers.merger import Merger, Offer, Reply
from workers.sibling import MERGING_SHARE, Sibling
from workers.store.keys import Keys
from workers.store.leases import Load, Membership
from workers.store.log import Log

SPEC = ModelSpec.parse(BASE | {"time_column": None, "interval": "event", "learning": True, "shards": 2})


def claim_all(store, merger):
    membership = Membership(store.client, 600)
    membership.beat(Load(0, 0))
    leases = [membership.claim(files.keys.shard_id) for files in store.catalog.open("m").shards]
    return [LeasedShard(store.client, lease, Engine, merger) for lease in leases]


def work_off(shard):
    shard.has_news = True
    while shard.has_work:
        shard.work(1.0, lambda *_: False)
    shard.commit()


def test_a_frozen_shard_has_learned_what_the_others_were_sent_before(store):
    store.send("m", {"quiet": [1.0], "busy": [1.0, 2.0, 3.0] * 8}, spec=SPEC)
    store.change("m", PatchSpec({"learning": False}))
    store.send("m", {"quiet": [2.0]})
    quiet, busy = claim_all(store, Merger(store.url))
    work_off(quiet)
    assert store.catalog.state("m").events_processed == 1
    for shard in (busy, quiet):
        work_off(shard)
    assert store.catalog.state("m").backlog == 0
    first, second = (Engine(SPEC, files).model.updates for files in store.catalog.open("m").shards)
    assert first == second and min(first.values()) > 0


def test_a_failing_merge_is_no_fault_of_the_entries(store):
    class Failing(Merger):
        def merge(self, offer):
            if offer.lineage.rank(0)[1]:
                raise ArithmeticError
            return super().merge(offer)

    store.send("m", {"s": [1.0, 2.0, 3.0] * 8}, spec=SPEC)
    shard, _ = claim_all(store, Failing(store.url))
    with pytest.raises(ArithmeticError) as raised:
        work_off(shard)
    assert not shard.blame(raised.value)


def test_slow_merges_are_spaced_out_but_one_alone_is_not(store, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("workers.sibling.time", clock)

    class Slow:
        def merge(self, offer):
            clock.now += 3
            return Reply.NO_NEWS

    store.send("m", {"s": [1.0]}, spec=SPEC)
    log = Log(store.client, claim_all(store, None)[0].lease, SPEC.shards)
    sibling, engine, gaps = Sibling(log, Slow()), Engine(SPEC, log), []
    for _ in range(10):
        sibling.merge(engine)
        gaps.append(sibling.merge_due_at - clock.now)
    assert gaps[0] <= 1 and gaps[-1] == 3 / MERGING_SHARE


def offer(shard, updates, columns, base=None):
    """Weights that are as wide as their columns, and hold the shard's number."""
    stats = {"columns/known": np.zeros(columns), "columns/moments": np.zeros((columns, 3))}
    tensors = {f"events.column_{column}": np.full(100, float(shard)) for column in range(columns)}
    return Offer(Keys("m", shard), 3, base, Lineage((0, columns), {"events": updates}), tensors | stats)


def test_weights_from_before_a_column_was_added_are_no_base_for_later_ones(redis_url):
    merger = Merger(redis_url)
    merger.merge(offer(2, [0, 0, 1, 0], columns=1))
    base = merger.merge(offer(1, [0, 0, 0, 0], columns=1)).lineage
    merger.merge(offer(0, [1, 0, 0, 0], columns=2))
    merged = merger.merge(offer(1, [0, 0, 1, 0], columns=2, base=base))
    assert merged.lineage.updates == {"events": [1, 0, 1, 0]}
    assert set(merged.tensors["events.column_1"]) == {0.5}


def test_a_model_whose_bases_outgrow_the_merger_is_averaged(redis_url, monkeypatch):
    monkeypatch.setattr("workers.merger.CACHE_BYTES", 1000)
    merger = Merger(redis_url)
    first = offer(0, [1, 0, 0, 0], columns=1)
    merger.merge(first)
    merger.merge(offer(2, [1, 0, 1, 0], columns=1))
    merged = merger.merge(offer(0, [2, 0, 0, 0], columns=1, base=first.lineage))
    assert set(merged.tensors["events.column_0"]) == {1.0}
