"""`restore`, and what outlasts a retry."""


def test_an_edit_is_undone_without_setting_back_the_status_or_the_saved_state(cli):
    cli.add(config={"resumeState": {"seen": 1}}, timezone="Asia/Tokyo", end_at="2099-01-01 10:00:00+00:00")
    before = cli.routine()
    assert "nothing earlier to restore" in cli.refusal("restore", "routine")
    cli.set(
        wake_configuration={"resumeState": {"seen": 2}, "limits": {"maxWakesPerDay": 3}},
        status="Paused",
        end_at=None,
    )
    [*_, created] = cli.json("revisions", "routine")["items"]
    cli("restore", "routine", "--revision", created["id"])
    after = cli.routine()
    assert (after["end_at"], after["status"]) == (before["end_at"], "Paused")
    assert after["wake_configuration"] == {"resumeState": {"seen": 2}}
    assert not cli.json("revisions", "routine")["items"][-1]["canRestore"]
    cli("restore", "routine")
    assert cli.routine()["end_at"] is None
    for number, cause in ((999, "no such revision"), (0, "it is a number")):
        assert cause in cli.refusal("restore", "routine", "--revision", number)


def test_a_deleted_routine_comes_back_with_its_revisions_unless_its_name_is_taken(cli):
    first = cli.watching()
    cli.set(wake_configuration=cli.config() | {"resumeState": {"seen": 2}})
    cli("delete", "routine", "--yes")
    created = cli.json("revisions", "routine")["items"][-1]["id"]
    cli.add()
    assert "another routine has that name" in cli.refusal("restore", first)
    cli.set(name="other")
    restored = cli.json("restore", "routine", "--revision", created)
    assert cli.config()["resumeState"] == {"seen": 2}
    assert restored["id"] == cli.routine()["id"] != first
    actions = [each["action"] for each in cli.json("revisions", first)["items"]]
    assert actions == ["restored", "deleted", "edited", "created"]
    cli.ticket(1)
    cli.make_due("routine")
    assert cli.run_once()[0]["deltas"]["t"]["sampleKeys"] == [1]


def test_a_retried_run_keeps_its_errors(cli):
    cli.receiver.reply = lambda _: (400, "unknown queue")
    cli.add()
    cli.run_once()
    run = cli.run_due()[0]["wakeId"]
    for command in ("retry", "cancel", "retry"):
        cli(command, run)
    cli.receiver.reply = lambda _: {}
    cli.run_once()
    failed, cancelled = cli.json("runs", "--id", run)["errors"]
    assert "unknown queue" in failed["error"] and cancelled["error"].startswith("cancelled by")
    assert (failed["wasAttempt"], cancelled["wasAttempt"]) == (True, False)
    assert "unknown queue" in cli("runs", "--id", run).partition("Earlier errors")[2]
