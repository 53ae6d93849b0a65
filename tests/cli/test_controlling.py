import pytest

from tests.support.sql import transaction


def fail_once(cli):
    """A routine with one run, which failed for good."""
    cli.watching()
    cli.ticket(1)
    cli.receiver.reply = lambda _: (400, "no")
    wake = cli.run_due()[0]
    cli.receiver.reply = lambda _: {}
    return wake


def test_s6_wake_runs_a_one_shot_now_and_leaves_its_schedule(cli):
    gate = {"wakeGate": {"tier1Expression": "false"}}
    cli.add(config=gate, schedule_mode="OneShot", cron_expression=None, start_at="2099-01-01 00:00:00+00:00")
    assert "No daemon is running" in cli("wake", "routine")
    assert [each["trigger"] for each in cli.run_once()] == ["manual"]
    assert (cli.routine()["status"], cli.routine()["next_run_at"].year) == ("Active", 2099)


def test_wake_is_refused_with_the_mend_on_a_paused_or_held_routine(cli):
    cli.add("on hold", target_id="nobody")
    cli.add("at rest", status="Paused")
    cli.run_once()
    assert "wakegate resume 'at rest'" in cli.refusal("wake", "at rest")
    assert 'no agent named "nobody"' in cli.refusal("wake", "on hold")
    assert cli.sql("SELECT * FROM nudge") == []


def test_a_signal_arrives_once_for_its_dedupe_key(cli):
    cli.add(config={"wakeGate": {"tier1Expression": "false"}})
    assert not cli.json("signal", "routine", '{"id": "é"}', "--dedupe-key", "k")["duplicate"]
    assert "nothing was sent" in cli("signal", "routine", "--dedupe-key", "k")
    assert cli.run_once() == []
    cli("signal", "routine", "-", "--urgent", input="\ufeff[1]\r\n".encode())
    assert [each["payload"] for each in cli.run_once()[0]["signals"]] == [{"id": "é"}, [1]]


@pytest.mark.parametrize(
    ("payload", "cause"),
    [("{id: 1}", "not valid JSON"), ('"\\u0000"', "NUL"), (f'"{"x" * 70_000}"', "64 KiB")],
    ids=["syntax", "nul", "size"],
)
def test_a_bad_signal_is_refused_with_its_cause(lite, payload, cause):
    lite.add()
    assert cause in lite.refusal("signal", "routine", payload)


def test_changes_add_up_during_a_pause_unless_the_backlog_is_skipped(cli):
    cli.watching()
    cli("pause", "routine")
    cli.ticket(1)
    assert cli.run_due() == []
    cli("resume", "routine")
    assert cli.run_due()[0]["deltas"]["t"]["sampleKeys"] == [1]
    cli("pause", "routine")
    cli.ticket(2)
    cli("signal", "routine", "--urgent")
    cli("resume", "routine", "--skip-backlog")
    assert cli.run_due() == []
    cli.ticket(3)
    (wake,) = cli.run_due()
    assert (wake["deltas"]["t"]["pendingKeys"], wake["signals"]) == ([3], [])


def test_the_backlog_is_not_skipped_while_its_source_is_unreadable(lite):
    lite.watching()
    lite("pause", "routine")
    lite.sql("DROP TABLE tickets")
    assert "nothing was resumed" in lite.refusal("resume", "routine", "--skip-backlog")
    assert lite.routine()["status"] == "Paused"


def test_pause_and_resume_choose_by_target_owner_or_all(cli):
    owner = cli.sql("INSERT INTO app_user (name) VALUES ('ops') RETURNING id")[0]["id"]
    cli.add("a", user_id=owner)
    cli.add("b", target_id="other")
    cli.add("c")
    cli.add("done", status="Disabled")
    assert cli("pause", "--owner", "ops") == "Paused 1 routine.\n"
    assert cli("pause", "--target", "Other") == "Paused 1 routine.\n"
    assert cli.json("pause", "--all") == {"status": "Paused", "changed": 1, "unchanged": 3}
    assert cli.json("resume", "--all")["changed"] == 3
    assert cli.json("resume", "done")["changed"] == 1
    assert cli.json("revisions", "a")["items"][0]["changedBy"].startswith("cli:")
    assert "say which" in cli.refusal("pause")
    assert "say which" in cli.refusal("pause", "a", "--all")
    assert 'the target "typo"' in cli.refusal("pause", "--target", "typo")


def test_a_locked_routine_keeps_no_other_from_being_paused(pg, monkeypatch):
    monkeypatch.setattr("wakegate.store.database.PATIENCE_SECONDS", 0.1)
    pg.add("a")
    pg.add("b")
    with transaction(pg.url) as run:
        run("SELECT FROM user_routine WHERE name = 'a' FOR UPDATE")
        assert "1 of 2 routines are now Paused" in pg.refusal("pause", "--all")
    assert (pg.routine("a")["status"], pg.routine("b")["status"]) == ("Active", "Paused")


def test_retry_sends_the_same_body_and_then_uses_up_its_changes(cli):
    failed = fail_once(cli)
    assert "pending again" in cli("retry", failed["wakeId"][:8])
    assert "is Pending" in cli.refusal("retry", failed["wakeId"])
    assert cli.run_once() == [failed]
    assert cli.run_due() == []
    assert cli.status()["state"] == "active"


def test_retry_is_refused_once_a_later_run_has_the_changes(cli):
    failed = fail_once(cli)
    cli.configure(retry={"first_delay_seconds": 600})
    cli.receiver.reply = lambda _: (503, "later")
    later = cli.run_due()[0]["wakeId"]
    assert later in cli.refusal("retry", failed["wakeId"])
    assert cli.json("explain", "routine")["notes"][0]["kind"] == "running"
    cli("cancel", later)
    assert "already ended" in cli.refusal("cancel", later)
    cli.receiver.reply = lambda _: {}
    assert cli.run_due()[0]["deltas"]["t"]["sampleKeys"] == [1]
    assert "a later run has taken" in cli.refusal("retry", failed["wakeId"])
    assert [each["status"] for each in cli.runs()] == ["Failed", "Cancelled", "Success"]


def test_delete_asks_first(cli):
    cli.add()
    cli("delete", "routine", input="n\n", status=1)
    assert cli.json("list")["total"] == 1
    cli("delete", "routine", "--yes")
    assert cli.json("list")["total"] == 0
