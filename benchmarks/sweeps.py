"""Many routines falling due at once: quiet, busy, without an index, at scale, and all waking."""

from collections import defaultdict
from contextlib import ExitStack, contextmanager
from itertools import product

from benchmarks.figures import Figure, fastest
from benchmarks.overheads import megabytes
from benchmarks.rig import Data
from tests.support.sql import sql

MODES = ("watermark", "capture")
CHANGES = {"quiet": 0, "busy": 100}


@contextmanager
def warmed(rig, data, mode, *, without=()):
    """A running daemon with one routine an owner, each checked once already."""
    with rig.wakegate(data, capture=mode == "capture") as site:
        for index in without:
            site.sql(f"DROP INDEX {index}")
        site.add_many(range(data.owners))
        site.warm_up()
        yield site


def checks_a_second(rig, site, data, changes):
    return data.owners / site.sweep({row["owner_id"] for row in rig.change(site.url, data, changes)})


def peer_checks_a_second(rig, peer, url, data, changes, jobs):
    sql(url, "UPDATE cursors SET seen = now()")
    sql(url, "VACUUM ANALYZE cursors")
    owners = {row["owner_id"] for row in rig.change(url, data, changes)}
    rate = rig.peer(peer, "gate", url, jobs)
    rig.sink.expect([owner for owner in owners if owner < jobs])
    return rate


def _beside_peers(rig, label, targets, jobs, without=()):
    data, ours, peers = Data(), defaultdict(list), defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        sites = {mode: stack.enter_context(warmed(rig, data, mode, without=without)) for mode in MODES}
        url = stack.enter_context(rig.database(data))
        for index in without:
            sql(url, f"DROP INDEX {index}")
        for _ in range(rig.rounds):
            for load, changes in CHANGES.items():
                for mode, site in sites.items():
                    ours[load, mode].append(checks_a_second(rig, site, data, changes))
                for peer, count in jobs.items():
                    peers[load][peer].append(peer_checks_a_second(rig, peer, url, data, changes, count))
    for (load, mode), rates in ours.items():
        yield Figure(f"{label}{load}, {mode}", "checks/s", rates, targets[load, mode], **fastest(peers[load]))


def gates(rig):
    targets = {
        ("quiet", "watermark"): 12,
        ("quiet", "capture"): 12,
        ("busy", "watermark"): 6,
        ("busy", "capture"): 10,
    }
    return _beside_peers(rig, "", targets, {"PgQueuer": 10_000})


def no_index(rig):
    # While `updated_at` has an index, the peer's gate does not need the other one.
    for label, without, jobs in (
        ("no index on owner_id, ", ["tasks_owner"], 5000),
        ("neither index, ", ["tasks_owner", "tasks_updated"], 60),
    ):
        yield from _beside_peers(rig, label, defaultdict(lambda: None), {"PgQueuer": jobs}, without)


def scale(rig):
    small = Data()
    cases = (
        ("100,000 routines", Data(owners=100_000), "watermark"),
        ("100,000 routines", Data(owners=100_000), "capture"),
        ("10,000,000 rows", Data(rows=10_000_000), "capture"),
    )
    for label, large, mode in cases:
        costs = defaultdict(list)
        with warmed(rig, small, mode) as small_site, warmed(rig, large, mode) as large_site:
            for _ in range(rig.rounds):
                for load, changes in CHANGES.items():
                    for data, site in ((small, small_site), (large, large_site)):
                        costs[load, data].append(1e6 / checks_a_second(rig, site, data, changes))
        for load in CHANGES:
            name = f"scale, {label}, {load}, {mode}"
            yield Figure(
                name,
                "µs a check",
                costs[load, large],
                1.5,
                costs[load, small],
                "the small case",
                at_most=True,
            )


def bulk(rig):
    """One routine under the README's gate, and 10,000 changed rows of which three or none are urgent."""
    data, urgent = Data(100_000, 10), "deltas.tasks.sampleRecords.some(t => t.status === 'urgent')"
    watch = {"entityName": "Tasks", "alias": "tasks"}
    config = {"watchedEntities": [watch], "wakeGate": {"skipIfUnchanged": True, "tier1Expression": urgent}}
    for mode in MODES:
        seconds = defaultdict(list)
        with rig.wakegate(data, capture=mode == "capture") as site:
            site.add_many([0], lambda k: config)
            site.warm_up()
            for _, woken in product(range(rig.rounds), ([], [0])):
                status = "CASE WHEN id % 30000 = 0 THEN 'urgent' ELSE 'Open' END" if woken else "'Open'"
                site.sql(f"UPDATE tasks SET priority = priority + 1, status = {status} WHERE id % 10 = 0")
                seconds["wake" if woken else "skip"].append(site.sweep(woken))
            peak = megabytes(site.daemons[0], "VmHWM")
        for verdict, samples in seconds.items():
            yield Figure(f"10,000 changed rows, {verdict}, {mode}", "s", samples, 2, at_most=True)
        yield Figure(f"10,000 changed rows, peak memory, {mode}", "MB", [peak], 300, at_most=True)


def wakes(rig):
    for count in (10_000, 2000):
        ours, theirs = [], []
        with rig.wakegate(Data(1000, 10)) as site:
            site.add_many(range(count), lambda k: {})
            site.start()
            site.taken_in()
            for _ in range(rig.rounds):
                ours.append(count / site.sweep(range(count), until_delivered=True))
                # PgQueuer's cron slows down as its jobs grow in number, so it always has the smaller burst.
                theirs.append(rig.peer("PgQueuer", "cron", site.url, 2000))
                rig.sink.expect(range(2000))
            [recorded] = site.sql("SELECT count(*) FROM user_routine_run WHERE status = 'Success'")
            assert recorded["count"] == count * rig.rounds
        yield Figure(f"wake, {count:,} at once", "wakes/s", ours, 2, theirs, "PgQueuer")
