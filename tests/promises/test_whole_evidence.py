"""A "no" counts only when the gate has read all that there was."""

import json
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from tests.changes.capture.writes import write_as
from tests.promises.conftest import ISSUES, URGENT, doubted, gated, listed
from tests.support.model_server import ModelServer

MISSPELT = URGENT.replace("priority", "priorty")
SOME_URGENT = "CASE WHEN n IN (1500, 2900) THEN 'urgent' ELSE 'low' END"


def test_a_misspelt_column_is_refused_or_holds_the_routine_and_nothing_is_lost(desk):
    assert "priorty" in desk.refusal("apply", desk.file_of(gated(MISSPELT)))
    desk.following(gated(MISSPELT))
    status = desk.status()
    assert status["state"] == "held"
    assert 'no visible column named "priorty" (did you mean "priority"?)' in status["last_error"]
    desk.file_issues(1, priority="'urgent'")
    desk.set(wake_configuration=gated())
    [wake] = desk.run_due()
    assert listed(wake) == [1]


def test_a_column_that_is_renamed_later_holds_the_routine_until_it_is_back(desk):
    desk.following(gated())
    desk.app("ALTER TABLE issues RENAME priority TO level")
    assert desk.run_due() == []
    assert (desk.status()["state"], '"priority"' in desk.status()["last_error"]) == ("held", True)
    desk.app("ALTER TABLE issues RENAME level TO priority")
    desk.file_issues(1, priority="'urgent'")
    [wake] = desk.run_due()
    assert listed(wake)[0] == 1


def test_a_column_that_only_the_evaluation_shows_to_be_unknown_is_an_error(plain):
    plain.configure(retry={"first_delay_seconds": 3600})
    plain.following(gated("deltas.t.sampleRecords.some(r => r[resumeState.key ?? 'priorty'] === 'urgent')"))
    plain.file_issues(1, priority="'urgent'")
    assert plain.run_due() == []
    assert (plain.status()["state"], '"priorty"' in plain.status()["last_error"]) == ("failing", True)


def test_a_bulk_write_wakes_only_for_the_rows_that_matter_and_lists_them_first(desk):
    desk.following(gated())
    desk.file_issues(5001, 8000)
    assert desk.run_due() == []
    desk.file_issues(1, 3000, priority=SOME_URGENT)
    [wake] = desk.run_due()
    delta = wake["deltas"]["t"]
    assert (listed(wake)[:2], delta["sampleKeys"][:2], len(listed(wake))) == ([1500, 2900], [1500, 2900], 200)
    assert (delta["addedCount"], delta["truncated"], delta["doubts"]) == (3000, True, [])
    assert [row["record"]["id"] for row in desk.rows_of(wake, 2000)] == list(range(1, 3001))


@pytest.mark.parametrize(
    ("store_url", "mode"), [("sqlite", "capture"), ("postgres", "watermark")], indirect=True
)
def test_rows_past_ten_thousand_are_a_doubt_and_can_all_be_fetched(desk):
    desk.following(gated())
    desk.file_issues(1, 10_050, body="'issue ' || n")
    assert "50 of 10,050 changed rows went unread" in desk("explain", "routine")
    [wake] = desk.run_due()
    assert (doubted(wake), "50 of 10,050 changed rows went unread" in wake["reason"]) == (
        ["rowsUnread"],
        True,
    )
    assert [row["record"]["body"] for row in desk.rows_of(wake, 10_000)] == [
        f"issue {n + 1}" for n in range(10_050)
    ]


def test_a_forced_wake_lists_first_the_rows_that_the_gate_looks_for(plain):
    plain.following(gated())
    plain.file_issues(1, 3000, priority=SOME_URGENT)
    plain("wake", "routine")
    [wake] = plain.run_once()
    assert (wake["trigger"], listed(wake)[:2]) == ("manual", [1500, 2900])


def test_a_value_that_was_cut_is_a_doubt_only_for_a_gate_that_reads_it(desk):
    desk.following(gated(), "by priority")
    desk.following(gated("deltas.t.sampleRecords.some(r => r.body.includes('fire'))"), "by body")
    desk.file_issues(1, body=f"'{'x' * 20_000} fire'")
    [wake] = desk.run_due()
    assert (wake["routine"]["name"], doubted(wake)) == ("by body", ["valueUnread"])
    assert '"body" was cut' in wake["reason"]


@pytest.mark.parametrize("mode", ["capture"])
def test_a_start_over_wakes_a_gate_on_counts_and_shows_everywhere(pg_desk):
    pg_desk.following(gated("deltas.t.addedCount > 0"))
    daemon = pg_desk.start()
    pg_desk.app("ALTER TABLE issues ALTER id TYPE bigint")
    pg_desk.file_issues(1)
    pg_desk.make_due()
    [wake] = pg_desk.receiver.wait_for()
    assert (doubted(wake), "started over" in wake["reason"], listed(wake)) == (["startedOver"], True, [0, 1])
    assert daemon.metric("wakegate_watch_start_overs_total") == 1
    assert "watches_started_over" in daemon.log
    assert "started over, as a column was altered" in pg_desk("doctor")


@pytest.mark.parametrize("mode", ["capture"])
def test_triggers_that_were_gone_for_a_while_are_a_doubt(desk):
    desk.following(gated("deltas.t.addedCount > 0"))
    if desk.url.startswith("postgres"):
        desk.app("ALTER TABLE issues DISABLE TRIGGER USER")
    else:
        [trigger, *_] = desk.app("SELECT name FROM sqlite_master WHERE name GLOB 'wakegate_capture*_insert'")
        desk.app(f"DROP TRIGGER {trigger['name']}")
    desk.file_issues(1)
    desk("migrate")
    [wake] = desk.run_due()
    assert (doubted(wake), listed(wake)) == (["startedOver"], [0, 1])


@pytest.mark.parametrize("mode", ["watermark"])
def test_a_dropped_column_makes_a_watermark_s_counts_doubtful(desk):
    desk.following(gated("deltas.t.updatedCount === 0"))
    desk.app("ALTER TABLE issues DROP COLUMN due")
    desk.file_issues(1)
    [wake] = desk.run_due()
    assert doubted(wake) == ["startedOver"]


@pytest.mark.parametrize("default", ["", "DEFAULT 'no'"])
def test_a_value_written_to_a_new_column_before_the_next_check_is_a_change(desk, default):
    desk.file_issues(1, 3)
    desk.following(gated(""))
    desk.app(f"ALTER TABLE issues ADD escalated text {default}")
    desk.app("UPDATE issues SET escalated = 'yes' WHERE id = 2")
    [wake] = desk.run_due()
    assert (listed(wake), wake["deltas"]["t"]["updatedCount"]) == ([2], 1)


def test_signals_that_a_check_cannot_hold_are_a_doubt(plain):
    plain.following({"wakeGate": {"skipIfUnchanged": True, "tier1Expression": "signals.length >= 20"}})
    for number in range(25):
        plain.signal({"n": number, "text": "x" * 60_000})
    [wake] = plain.run_once()
    assert ([each["kind"] for each in wake["doubts"]], "signals" in wake["reason"]) == (
        ["signalsUnread"],
        True,
    )
    plain.run_once()
    plain("wake", "routine")
    plain.run_once()
    assert [s["payload"]["n"] for each in plain.receiver.wakes for s in each["signals"]] == list(range(25))


def test_a_no_from_a_model_whose_input_was_cut_is_a_doubt(open_desk, sqlite_store_url):
    desk = open_desk(sqlite_store_url)
    with ModelServer() as model:
        model.say({"likelihood": 0})
        desk.configure(models={"default": model.chat_model()})
        desk.following(gated("", tier2Decision={"question": "Is it urgent?"}))
        desk.file_issues(1)
        assert desk.run_due() == []
        model.extra = {
            "usage": {"prompt_tokens": 90, "completion_tokens": 5, "total_tokens": 95, "truncated": True}
        }
        desk.file_issues(2)
        [wake] = desk.run_due()
    assert [each["kind"] for each in wake["doubts"]] == ["inputCut"]


def test_a_gate_reads_a_driver_s_dates_and_the_routine_s_hour(desk):
    hour = datetime.now(ZoneInfo("America/New_York")).hour
    is_overdue = "deltas.t.sampleRecords.some(r => r.due < Date.now())"
    desk.following(
        gated(f"{is_overdue} && (new Date().getHours() - {hour} + 24) % 24 <= 1"), timezone="America/New_York"
    )
    desk.app("UPDATE issues SET due = '2020-03-01 10:00:00.123 +00:00'")
    assert len(desk.run_due()) == 1


@pytest.mark.parametrize("mode", ["capture"])
@pytest.mark.parametrize(
    ("by_person", "by_agent", "told"),
    [("'closed'", "'low'", ([0], [])), ("'high'", "'closed'", ([], [0]))],
)
def test_a_row_that_an_ignored_actor_moves_after_a_person_is_told_as_it_is(desk, by_person, by_agent, told):
    desk.kind = "postgres" if desk.url.startswith("postgres") else "sqlite"
    desk.following(gated("", {"extraFilter": "priority <> 'closed'", "ignoreActors": ["agent"]}))
    write_as(desk, "ann", f"UPDATE issues SET priority = {by_person}")
    write_as(desk, "agent", f"UPDATE issues SET priority = {by_agent}")
    [wake] = desk.run_due()
    assert (listed(wake), wake["deltas"]["t"]["removedKeys"]) == told


@pytest.mark.parametrize("is_declared", [True, False])
def test_an_envelope_is_made_to_fit_its_target_and_the_rest_can_be_fetched(plain, is_declared):
    most = 300_000
    agent = {"kind": "http", "url": plain.receiver.url} | (
        {"max_envelope_bytes": most} if is_declared else {}
    )
    plain.configure(agents={"triage": agent})
    plain.receiver.reply = lambda wake: (413 if len(json.dumps(wake)) > most * 1.01 else 200, "")
    plain.following(gated())
    plain.file_issues(1, 140, priority="CASE WHEN n = 130 THEN 'urgent' END", body=f"'{'x' * 15_000}'")
    for number in range(30):
        plain.signal({"n": number})
    plain.make_due()
    while plain.runs()[:1] == [] or plain.runs()[0]["status"] == "Pending":
        plain.run_once()
    wake = plain.receiver.wakes[-1]
    assert (plain.runs()[0]["status"], plain.runs()[0]["attempt"], listed(wake)[0]) == ("Success", 1, 130)
    assert (wake["deltas"]["t"]["truncated"], len(plain.rows_of(wake))) == (True, 140)
    assert is_declared is (len(plain.receiver.wakes) == 1)
    plain.set(wake_configuration={"watchedEntities": [ISSUES], "wakeGate": {"skipIfUnchanged": True}})
    [rest] = plain.run_once()
    assert [each["payload"]["n"] for each in wake["signals"] + rest["signals"]] == list(range(30))


def test_a_gate_on_diffs_that_were_never_asked_for_is_refused(plain):
    on_diffs = gated("deltas.t.recordChanges.some(c => c.changes.priority?.newValue === 'urgent')")
    assert "needs includeRecordChanges" in plain.refusal("apply", plain.file_of(on_diffs))


@pytest.mark.parametrize("mode", ["capture"])
def test_a_computed_column_that_no_diff_can_have_is_an_error(desk):
    text = "deltas.t.recordChanges.some(c => c.changes[payload.column]?.newValue === 'urgent')"
    desk.following(gated(text, {"includeRecordChanges": True}), starting_payload='{"column": "priorty"}')
    desk.app("UPDATE issues SET priority = 'urgent'")
    assert (desk.run_due(), desk.status()["state"]) == ([], "failing")


def test_the_rows_that_were_skipped_before_a_wake_can_be_fetched_and_the_skip_replayed(plain):
    plain.following(gated(f"{URGENT} || deltas.t.pendingCount >= 300"))
    plain.file_issues(1, 299)
    assert plain.run_due() == []
    plain.file_issues(300)
    [wake] = plain.run_due()
    page = plain.json("runs", "--id", wake["wakeId"], "--rows", "--pending", "--limit", 500)
    assert [row["record"]["id"] for row in page["items"]] == list(range(1, 301))
    assert plain.json("backtest", "routine")["gained"] == 0


def test_a_key_that_is_no_utf_8_stops_no_check(open_desk, sqlite_store_url, mode):
    desk = open_desk(sqlite_store_url)
    desk.app("CREATE TABLE named (id text PRIMARY KEY, priority text)")
    desk.configure(entities={"Issues": {"table": "named", "capture": mode == "capture"}})
    desk("migrate")
    desk.following(gated())
    desk.app("INSERT INTO named VALUES (CAST(x'636166e9' AS text), 'low'), ('a\\x', 'urgent')")
    [wake] = desk.run_due()
    assert listed(wake)[0] == "a\\x"
    assert [row["key"] for row in desk.rows_of(wake)] == ["a\\x", "caf\\xe9"]
