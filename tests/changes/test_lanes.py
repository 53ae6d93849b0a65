"""A slow filter is put back alone, and is still checked."""

from dataclasses import replace

import pytest

from tests.changes.bench import QUIET, configuration
from tests.changes.slow import ENDLESS, PROMPTLY, fill_burden, seconds_of, with_burden
from wakegate.changes.source import Slow
from wakegate.sources.sql import batches


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(batches, "LANE_SECONDS", (0.3, *batches.LANE_SECONDS[1:]))


def test_a_slow_filter_is_put_back_alone_and_loses_nothing(empty, hurried):
    bench = with_burden(empty.with_tickets())
    slow, plain = bench.watch(extraFilter=ENDLESS), bench.watch()
    alike = bench.watch(extraFilter="NOT EXISTS (SELECT 1 FROM burden WHERE n < 0)")
    fill_burden(bench)
    bench.sql("DELETE FROM tickets WHERE id = 1")
    scan = bench.tracker.scan([slow.id, plain.id, alike.id], 0)
    assert isinstance(scan.failed[slow.id], Slow) and plain.id in scan.unread
    assert alike.id in scan.unread or not bench.tracker.scan([alike.id], 1).failed

    bench.sql("DELETE FROM burden")
    assert bench.tracker.scan([slow.id], 0).failed[slow.id].lane == 1
    assert bench.tracker.scan([slow.id], 1).unread == {slow.id}
    assert (bench.changed(slow), bench.changed(slow)) == (([], [1]), QUIET)


@pytest.mark.parametrize("database", ["postgres"])
def test_a_poll_leaves_a_slow_watch_to_a_poll_in_its_own_lane(empty, hurried):
    bench, trigger = with_burden(empty.with_tickets()), {"onChange": True}
    slow, sound = bench.watch(extraFilter=ENDLESS, trigger=trigger), bench.watch(trigger=trigger)
    fill_burden(bench)
    bench.sql("DELETE FROM tickets WHERE id = 1")
    assert seconds_of(bench.tracker.poll, "Tickets", 0) < PROMPTLY
    assert (bench.tracker.poller.just_found("Tickets"), bench.count("nudge")) == ({sound.id}, 1)
    bench.sql("DELETE FROM burden")
    [lane] = bench.tracker.poller.lanes_waiting("Tickets")
    assert bench.tracker.poller.poll_demoted("Tickets", lane)
    assert bench.tracker.poller.just_found("Tickets") == {slow.id}


@pytest.mark.parametrize("database", ["postgres"])
def test_a_lane_rests_after_a_poll_but_not_for_a_filter_that_ran_out_of_time(empty, monkeypatch):
    monkeypatch.setattr(batches, "LANE_SECONDS", (0.1, 0.1, *batches.LANE_SECONDS[2:]))
    monkeypatch.setattr(batches, "QUERY_SECONDS", 1.5)
    monkeypatch.setattr("wakegate.changes.scan.REST_FACTOR", 1e6)
    bench, trigger = with_burden(empty.with_tickets()), {"onChange": True}
    poller = bench.tracker.poller
    bench.watch(extraFilter=ENDLESS, trigger=trigger)
    fill_burden(bench)

    def poll_each_lane():
        bench.tracker.poll("Tickets", 0)
        polled = []
        while lanes := poller.lanes_waiting("Tickets"):
            poller.poll_demoted("Tickets", lanes[0])
            polled.append(lanes[0])
        return polled

    assert poll_each_lane() == [1, 2]
    bench.sql("DELETE FROM burden")
    later = bench.watch(extraFilter=f"id > 0 AND {ENDLESS}", trigger=trigger)
    fill_burden(bench)
    assert poll_each_lane() == []  # the second lane rests
    assert bench.tracker.scan([later.id], 1).failed[later.id].lane == 2
    assert poll_each_lane() == [2]


@pytest.mark.parametrize("database", ["postgres"])
def test_an_edit_waits_for_the_last_changes_of_a_filter_that_was_put_back(empty, hurried):
    bench = with_burden(empty.with_tickets())
    routine = bench.watch(extraFilter=ENDLESS)
    fill_burden(bench)
    bench.sql("DELETE FROM tickets WHERE id = 1")
    edited = replace(routine, config=configuration(extraFilter="id > 0"))
    slow = bench.tracker.subscribe([edited], (), 0)[routine.id]
    bench.sql("DELETE FROM burden")
    assert bench.tracker.subscribe([edited], (), slow.lane) == {}
    assert bench.changed(edited) == ([], [1])
