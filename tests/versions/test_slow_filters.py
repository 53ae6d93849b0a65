"""A real daemon with a hopeless filter, a slow one and sound ones, all on one entity."""

import pytest

from tests.support.waiting import eventually

HOPELESS = "(SELECT count(*) FROM tickets o WHERE o.amount > tickets.amount) > 5"
SLOW = f"id <= 200 AND {HOPELESS}"


@pytest.mark.postgres(at_least=18)
@pytest.mark.timeout(400)
def test_sound_routines_are_checked_promptly_beside_a_hopeless_filter_and_a_slow_one_still_is(pg_install):
    site = pg_install
    site.sql("CREATE TABLE tickets (id int PRIMARY KEY, amount int, status text)")
    site.sql("INSERT INTO tickets SELECT n, n, 'open' FROM generate_series(1, 60000) n")
    site.configure(entities={"Tickets": {"table": "tickets"}})
    filters = {"hopeless": HOPELESS, "slow": SLOW, "scheduled": "lower(status) = 'open'", "eager": ""}
    for name, text in filters.items():
        config = {
            "watchedEntities": [{"entityName": "Tickets", "extraFilter": text}],
            "wakeGate": {"skipIfUnchanged": True},
            "trigger": {"onChange": name != "scheduled", "debounceSeconds": 0},
        }
        site.add(name, config)
    site.start()

    def woken():
        return [wake["routine"]["name"] for wake in site.receiver.wakes]

    eventually(lambda: all(site.routine(each)["next_run_at"] for each in ("scheduled", "eager")), timeout=15)
    eventually(lambda: site.routine("slow")["next_run_at"], timeout=100)
    site.sql("DELETE FROM tickets WHERE id = 1")
    site.make_due("hopeless")
    site.make_due("scheduled")
    eventually(lambda: {"scheduled", "eager"} <= set(woken()), timeout=15)
    eventually(lambda: "slow" in woken(), timeout=240)
    assert "hopeless" not in woken()
