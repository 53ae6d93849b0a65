"""The manual's recipe: migrate while the old daemon runs, start a new one, then stop the old one."""

import threading
from collections import Counter

import pytest

from tests.faults.audit import Audit
from tests.faults.workload import Workload
from tests.support.waiting import eventually

pytestmark = pytest.mark.long


def test_a_rolling_upgrade_loses_and_repeats_nothing(site, old):
    workload = Workload(site, seed=1, migrate=lambda install: install.command("migrate", **old))
    workload.longest_reply_seconds, workload.share_refused = 0.05, 0
    receiver, agent, held, release = site.receiver, site.receiver.reply, [], threading.Event()

    def hold_one(envelope):
        if envelope["resumeState"] and envelope["routine"]["name"] == "captured 0" and not held:
            held.append(envelope["wakeId"])
            release.wait(120)
        return agent(envelope)

    def new_wakes():
        return [wake for wake in receiver.wakes if "doubts" in wake]

    receiver.reply = hold_one
    old_daemon = site.start(**old)
    with workload:
        eventually(lambda: held)
        site.command("migrate")
        # With one slot it leaves most of its runs to the old daemon, which must be able to finish them.
        new_daemon = site.start(WAKEGATE_MAX_CONCURRENT_WAKES="1")
        eventually(lambda: any(wake["wakeId"] in old_daemon.log for wake in new_wakes()))
        assert {run["id"]: run["status"] for run in site.runs()}[held[0]] == "Running"
        old_daemon.terminate()
        eventually(lambda: "stopping" in old_daemon.log or old_daemon.get("/readyz")[1].strip() == "stopping")
        release.set()
        assert old_daemon.wait(60) == 0
        assert held[0] in old_daemon.log

    def is_sound():
        assert Audit(workload).everything() == []
        return True

    eventually(is_sound, timeout=60, interval=0.2)
    assert new_daemon.stop() == 0
    assert set(Counter(wake["wakeId"] for wake in receiver.wakes).values()) == {1}
    assert "Traceback" not in new_daemon.log
