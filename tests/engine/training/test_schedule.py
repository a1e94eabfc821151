"""Scheduling, with no network."""

from hypothesis import given
from hypothesis import strategies as st

from bptt_engine import ModelSpec
from bptt_engine.models.task import Appetite
from bptt_engine.training import schedule
from bptt_engine.training.schedule import Fresh, Plan, plan_updates, replay_rate

AUTO, FIXED = ModelSpec(), ModelSpec(training={"replay": 3})


def test_a_lone_lane_spreads_its_replay_over_updates_and_a_young_model_takes_more():
    assert plan_updates(AUTO, Fresh(1), 32, updates_so_far=1000, appetite=Appetite()) == Plan(replayed=8, updates=4)
    assert plan_updates(AUTO, Fresh(1), 32, updates_so_far=10, appetite=Appetite()) == Plan(replayed=8, updates=16)
    assert plan_updates(FIXED, Fresh(1), 3, updates_so_far=10, appetite=Appetite()) == Plan(replayed=3, updates=1)
    assert plan_updates(AUTO, Fresh(32, 320, 0.1), 8, updates_so_far=10, appetite=Appetite()) == Plan(32, 8)
    assert plan_updates(AUTO, Fresh(32, 1024), 4, updates_so_far=10, appetite=Appetite()) == Plan(32, 4)


def test_a_crowd_replays_only_if_told_to():
    assert [replay_rate(spec, 0.4, 1, Appetite()) for spec in (AUTO, FIXED)] == [0, 3]
    assert plan_updates(AUTO, Fresh(32), 0, updates_so_far=0, appetite=Appetite()) == Plan(replayed=0, updates=1)


def test_replay_falls_with_age_to_a_tasks_share_unless_it_is_given():
    ages, sparing = (1, 64, 128, 256, 10**6), Appetite(mature_share=1 / 4)
    assert [replay_rate(AUTO, 16, age, sparing) for age in ages] == [16, 16, 8, 4, 4]
    assert {replay_rate(AUTO, 16, age, Appetite()) for age in ages} == {16}
    assert {replay_rate(FIXED, 16, age, sparing) for age in ages} == {3}


@given(st.integers(1, 1024), st.integers(0, 256))
def test_each_fresh_window_earns_its_rate(lanes, rate):
    plan = plan_updates(FIXED, Fresh(lanes), rate, updates_so_far=0, appetite=Appetite())
    assert abs(plan.replayed * plan.updates - lanes * rate) <= plan.updates / 2


@given(st.integers(1, 64), st.integers(1, 100_000), st.integers(3, 4099))
def test_a_batch_has_a_stream_at_least_and_otherwise_fits(lanes, steps, classes):
    streams = schedule.streams_a_batch(AUTO, lanes, steps, classes)
    fits = streams * lanes <= 32 and streams * lanes * steps * max(64, classes) <= schedule.MOST_ACTIVATIONS
    assert streams == 1 or fits
