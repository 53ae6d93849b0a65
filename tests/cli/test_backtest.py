from tests.support.model_server import ModelServer


def one_change_a_check(cli, *priorities):
    for number, priority in enumerate(priorities, 1):
        cli.ticket(number, priority=priority)
        cli.run_due()


def counts(found, *names):
    return tuple(found[name] for name in names)


def test_a_draft_gains_and_loses_wakes_and_nothing_changes(cli):
    cli.receiver.reply = lambda wake: {
        "useful": wake["deltas"]["t"]["sampleKeys"] == [1],
        "usage": {"cost": 2},
    }
    cli.watching({"tier1Expression": "deltas.t.sampleRecords.some(r => r.priority >= 3)"})
    one_change_a_check(cli, 3, 1, 4)
    before = cli.routine(), cli.checks()
    assert counts(cli.json("backtest", "routine"), "checks", "wakesAfter", "differences") == (3, 2, [])
    draft = ("backtest", "routine", "--expression", "deltas.t.sampleRecords[0].priority < 2")
    found = cli.json(*draft)
    assert counts(found, "gained", "lost", "lostUseful", "lostWasted", "usdPerWake") == (1, 2, 1, 1, 2)
    assert [each["effect"] for each in found["differences"]] == ["lost", "gained", "lost"]
    assert "$4.00 as it was, about $2.00 under the draft" in cli(*draft)
    assert (cli.routine(), cli.checks()) == before


def test_changes_that_a_draft_skips_add_up_as_they_would_have(lite):
    lite.watching()
    one_change_a_check(lite, 1, 1, 1, 1)
    found = lite.json("backtest", "routine", "--gate", '{"tier1Expression": "deltas.t.pendingCount >= 2"}')
    assert counts(found, "wakesBefore", "wakesAfter") == (4, 2)
    assert any("resumeState" in each for each in found["caveats"])


def test_a_manual_wake_stands_and_a_failing_draft_is_no_skip(lite):
    lite.watching()
    one_change_a_check(lite, 1)
    lite("wake", "routine")
    lite.run_once()
    assert lite.json("backtest", "routine", "--expression", "false")["wakesAfter"] == 1
    broken = lite.json("backtest", "routine", "--expression", "payload.a.b > 1")
    assert counts(broken, "errors", "lost") == (1, 0)
    assert 'did you mean "shadow"' in lite.refusal("backtest", "routine", "--gate", '{"shadw": true}')
    assert "tikets" in lite.refusal("backtest", "routine", "--expression", "deltas.tikets.changedCount")


def test_models_are_recalled_or_estimated_and_asked_only_when_told_to(lite):
    with ModelServer() as server:
        server.say({"likelihood": 80}, {"likelihood": 55}, then={"likelihood": 5})
        lite.configure(models={"default": server.chat_model() | {"price": {"input": 100}}})
        lite.watching({"tier2Decision": {"question": "Urgent?"}})
        one_change_a_check(lite, 1, 1)
        assert counts(lite.json("backtest", "routine", "--threshold", 50), "gained", "undecided") == (1, 0)
        other = ("backtest", "routine", "--gate", '{"tier2Decision": {"question": "Angry?"}}')
        estimated = lite.json(*other)
        assert counts(estimated, "undecided", "gained", "lost") == (2, 0, 0)
        assert estimated["estimatedTokens"] > 0 < estimated["estimatedUsd"]
        assert "--models asks" in lite(*other)
        assert len(server.requests) == 2
        assert counts(lite.json(*other, "--models"), "undecided", "lost") == (0, 1)


def test_quality_counts_wasted_and_missed_wakes(cli):
    cli.receiver.reply = lambda wake: {"useful": wake["deltas"]["t"]["sampleKeys"][0] in (1, 3)}
    cli.watching({"shadow": True, "tier1Expression": "deltas.t.sampleRecords[0].priority > 1"})
    assert "No wake is rated" in cli("quality")
    one_change_a_check(cli, 1, 1, 2, 2)
    (found,) = cli.json("quality")["items"]
    assert counts(found, "wakes", "rated", "wasted", "shadowSkips", "missed") == (4, 4, 1, 2, 1)
    assert "2 of 4" in cli("quality", "routine")
    assert counts(cli.json("backtest", "routine"), "lost", "lostUseful") == (2, 1)
