"""What a gate has skipped adds up, and is not read again at each check."""

import itertools
import json
import random
from contextlib import contextmanager

import sqlalchemy as sa

from tests.promises.conftest import gated
from wakegate.store import changes


@contextmanager
def entries_read(monkeypatch):
    counted, real = [], changes.entries

    def counting(*arguments, **options):
        for entry in real(*arguments, **options):
            counted.append(entry)
            yield entry

    with monkeypatch.context() as patch:
        patch.setattr(changes, "entries", counting)
        yield counted


def test_a_long_backlog_stays_exact_and_is_not_read_again(desk, monkeypatch):
    dice, rows = random.Random(1), dict.fromkeys(range(1, 1501), "low")
    desk.file_issues(1, 1200)
    desk.following(gated("deltas.t.pendingCount > 5000", {"includeExisting": True}))
    desk.file_issues(1201, 1500)
    assert desk.run_due() == []
    for _ in range(6):
        for key in dice.sample([1, 2, 3, 1499, 1500, 1501, 1502], 3):
            if rows.pop(key, None):
                desk.app(f"DELETE FROM issues WHERE id = {key}")
            else:
                rows[key] = "low"
                desk.file_issues(key)
        with entries_read(monkeypatch) as read:
            assert desk.run_due() == []
        delta = json.loads(desk.checks()[-1]["context"])["deltas"]["t"]
        assert (delta["pendingCount"], len(read) < 30) == (1 + len(rows), True)
        assert set(delta["pendingKeys"]) <= {0, *rows}
    desk("wake", "routine")
    assert desk.run_once()[0]["deltas"]["t"]["pendingCount"] == 1 + len(rows)
    desk.file_issues(2000)
    desk.run_due()
    assert json.loads(desk.checks()[-1]["context"])["deltas"]["t"]["pendingKeys"] == [2000]


def test_sqlite_does_not_compare_each_new_row_with_the_whole_backlog(open_desk, sqlite_store_url):
    desk, thousands = open_desk(sqlite_store_url), itertools.count()

    def count_instructions(connection, *_):
        connection.set_progress_handler(lambda: next(thousands) < 0, 1000)

    desk.following(gated())
    desk.file_issues(1, 1200)
    assert desk.run_due() == []
    desk.file_issues(2001, 2600)
    sa.event.listen(desk.store.engine, "checkout", count_instructions)
    assert desk.run_due() == []
    assert 0 < next(thousands) * 1000 < 600 * 1200


def test_the_history_keeps_a_skipped_signal_once_and_a_backtest_still_counts_it(plain):
    plain.following({"wakeGate": {"skipIfUnchanged": True, "tier1Expression": "signals.length > 9"}})
    for number in range(4):
        plain.signal({"n": number})
        assert plain.run_once() == []
    assert [len(json.loads(check["context"])["signals"]) for check in plain.checks()] == [1, 1, 1, 1]
    assert plain.json("backtest", "routine", "--expression", "signals.length === 3")["gained"] == 1
