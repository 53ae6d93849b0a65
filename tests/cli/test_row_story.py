"""`explain --row`: why one row did or did not wake a routine."""

import json
import uuid

import pytest

from tests.support.website import Website
from wakegate.operations.filter_parts import parts_of

URGENT = {"tier1Expression": "deltas.t.sampleRecords.some(r => r.status === 'urgent')"}


def follow(desk, gate=None, config=None, owner=None, **watch):
    watched = [{"entityName": "Tickets", "alias": "t"} | watch]
    gate = {"skipIfUnchanged": True} | (gate or {})
    desk.add(config={"watchedEntities": watched, "wakeGate": gate} | (config or {}), user_id=owner)
    assert desk.run_once() == []
    assert desk.routine()["last_error"] is None


def story(desk, key):
    [found] = desk.json("explain", "routine", "--row", key)["watches"]
    return found


def fates(found):
    return [(each["kind"], each["fate"]) for each in found["events"]]


@pytest.mark.parametrize("capture", [False, True])
def test_a_row_is_followed_from_the_filter_to_the_run_that_took_it(cli, capture):
    cli.configure(entities={"Tickets": {"table": "tickets", "capture": capture}})
    cli("migrate")
    cli.ticket(1, priority=3)
    cli.ticket(2, priority=1)
    follow(cli, URGENT, extraFilter="status <> 'closed' AND priority BETWEEN 2 AND 5")
    assert [story(cli, key)["state"] for key in (1, 2, 3, "x")] == [
        "unchanged",
        "filtered",
        "missing",
        "missing",
    ]
    assert [tuple(each.values()) for each in story(cli, 2)["filter"]] == [
        ("status <> 'closed'", True, [["status", "open"]]),
        ("priority BETWEEN 2 AND 5", False, [["priority", 1]]),
    ]

    cli.sql("UPDATE tickets SET status = 'Urgent' WHERE id = 1")
    assert fates(story(cli, 1)) == [("changed", "waiting")]
    assert cli.run_due() == cli.run_due() == []
    [refusal] = story(cli, 1)["events"]
    assert (refusal["fate"], refusal["values"]) == ("refused", [["status", "Urgent"]])
    assert refusal["check"]["id"] == cli.checks()[0]["id"]
    for command in (("explain", "routine"), ("explain", "routine", "--row", 1)):
        assert 'status = "Urgent"' in cli(*command)

    cli.ticket(3, "urgent", 2)
    [wake] = cli.run_due()
    [taken], [carried] = story(cli, 3)["events"], story(cli, 1)["events"]
    assert (taken["fate"], taken["run"]["id"]) == ("delivered", wake["wakeId"])
    assert (carried["fate"], carried["run"]["id"]) == ("refused", wake["wakeId"])

    cli.sql("UPDATE tickets SET status = 'closed' WHERE id = 3")
    assert story(cli, 3)["summary"].startswith("It has left the filter")
    cli.run_due()
    assert (story(cli, 3)["state"], fates(story(cli, 3))) == (
        "filtered",
        [("removed", "refused"), ("added", "delivered")],
    )


def test_a_row_whose_run_failed_waits_and_says_for_what(lite):
    follow(lite)
    lite.receiver.reply = lambda _: (400, "unknown queue")
    lite.ticket(1)
    lite.run_due()
    lite("pause", "routine")
    found = lite.json("explain", "routine", "--row", 1)
    assert "took it but failed, so it waits" in found["watches"][0]["summary"]
    assert found["watches"][0]["events"][0]["run"]["status"] == "Failed"
    assert found["notes"][0]["kind"] == "paused"


def test_it_says_when_history_no_longer_tells(lite):
    lite.configure(max_gate_rows=1)
    follow(lite, {"tier1Expression": "deltas.t.totalMatchingCount > 5"})
    for id in (1, 2):
        lite.ticket(id)
    lite.run_due()
    assert story(lite, 1)["summary"] == "It was added. Tier 1 said no."
    assert story(lite, 1)["events"][0]["values"] == [["deltas.t.totalMatchingCount", 2]]
    assert "known only by its time" in story(lite, 2)["summary"]
    lite.sql("DELETE FROM routine_check")
    assert (story(lite, 1)["state"], fates(story(lite, 1))) == ("unknown", [("added", "unknown")])
    lite.sql("DELETE FROM watch_change")
    lite.set("subscription", saved_at="2020-01-01 00:00:00")
    assert "History no longer tells whether" in story(lite, 1)["summary"]


def test_composite_and_text_keys_are_found_as_people_type_them(cli):
    cli.sql("CREATE TABLE lines (region text, n integer, api_key text, PRIMARY KEY (region, n))")
    cli.sql("CREATE TABLE names (name text PRIMARY KEY)")
    cli.configure(entities={"Lines": {"table": "lines"}, "Names": {"table": "names"}})
    cli.add(config={"watchedEntities": [{"entityName": "Lines"}, {"entityName": "Names"}]})
    cli.run_once()
    names = ["007", "41", 'it\'s "é", 100% \\ :x', "[1]", " padded "]
    for name in names:
        cli.sql("INSERT INTO names VALUES (:name)", name=name)
    cli.sql("INSERT INTO lines VALUES ('7', 2, 'hunter2-secret')")
    cli.run_due()
    for name in names:
        assert (story(cli, name)["key"], story(cli, name)["state"]) == (name, "delivered")
    for typed in ("7,2", '["7", 2]', "[7,2]"):
        found = story(cli, typed)
        assert (found["state"], found["record"]) == ("delivered", {"region": "7", "n": 2})
        assert "api_key" not in json.dumps(found)
    assert "its key has the columns region, n" in cli.refusal(
        "explain", "routine", "--row", 7, "--watch", "Lines"
    )
    assert 'did you mean "Lines"' in cli.refusal("explain", "routine", "--row", 7, "--watch", "Line")
    assert "give the row's key" in cli.refusal("explain", "routine", "--row", " ")


@pytest.mark.parametrize("by", [[], ["priority"]])
def test_with_for_each_it_follows_the_row_to_its_key(cli, by):
    follow(cli, URGENT, {"forEach": {"by": by}})
    cli.ticket(1, "Urgent", 10)
    cli.ticket(2, "urgent", 20)
    assert story(cli, 1)["state"] == "waiting"
    [wake] = cli.run_due()
    [refused], [taken] = story(cli, 1)["events"], story(cli, 2)["events"]
    assert (refused["fate"], refused["key"], refused["values"]) == (
        "refused",
        10 if by else 1,
        [["status", "Urgent"]],
    )
    assert (taken["fate"], taken["run"]["id"]) == ("delivered", wake["wakeId"])
    cli.sql("DELETE FROM tickets WHERE id = 2")
    cli.run_due()
    assert fates(story(cli, 2)) == [("removed", "refused"), ("added", "delivered")]


def test_an_entry_of_a_feed_has_a_story_also_while_the_feed_is_down(lite):
    def publish(*titles):
        items = "".join(f"<item><guid>urn:{each}</guid><title>{each}</title></item>" for each in titles)
        web.pages["/"] = f'<rss version="2.0"><channel>{items}</channel></rss>'.encode()

    with Website() as web:
        publish("old")
        lite.configure(entities={"Tickets": {"kind": "feed", "url": web.url, "poll_seconds": 0.001}})
        follow(lite, extraFilter="title <> 'advert'")
        publish("old", "new", "advert")
        [wake] = lite.run_due()
        key = wake["deltas"]["t"]["sampleKeys"][0]
        states = [story(lite, key.replace("new", each))["state"] for each in ("old", "new", "advert")]
        assert states == ["unchanged", "delivered", "filtered"]
        assert story(lite, "NEW")["suggestions"] == [{"key": key, "text": "new"}]
        assert story(lite, "it's not there")["suggestions"] == []
        del web.pages["/"]
        found = story(lite, key)
    assert (found["state"], found["record"]) == ("delivered", None)
    assert "cannot be read now" in found["caveats"][0]


def test_it_shows_only_what_the_owner_may_see(pg):
    role = f"staff_{uuid.uuid4().hex[:8]}"
    pg.sql(f"""CREATE ROLE {role}; ALTER TABLE tickets ENABLE ROW LEVEL SECURITY;
        GRANT SELECT (id, status) ON tickets TO {role}; CREATE POLICY own ON tickets USING (id = 1)""")
    owner = pg.sql(f"INSERT INTO app_user (name, db_role) VALUES ('ann', '{role}') RETURNING id")[0]["id"]
    follow(pg)
    for id in (1, 2):
        pg.ticket(id)
    pg.run_due()
    pg.set(user_id=owner)
    pg.run_due()
    assert story(pg, 1)["record"] == {"id": 1, "status": "open"}
    assert "priority" not in json.dumps(story(pg, 1))
    assert story(pg, 2) == story(pg, 3) | {"key": 2}
    assert [each["rows"] for each in pg.json("explain", "routine")["checksWithChanges"]] == [[]]
    assert "that ann may see" in story(pg, 2)["summary"]


@pytest.mark.parametrize(
    ("condition", "parts"),
    [
        ("a = 1 and (b = 'x AND y' AND (c OR d)) -- why", ["a = 1", "b = 'x AND y'", "c OR d"]),
        ("a AND b OR c", None),
        ("(a) OR (b AND c)", None),
        ("CASE WHEN a AND b THEN 1 END = 1", None),
        (
            "id IN (SELECT id FROM t WHERE a AND b) AND NOT (c AND d)",
            ["id IN (SELECT id FROM t WHERE a AND b)", "NOT (c AND d)"],
        ),
        ("[Terms and Conditions] IS NULL AND release > 1", ["[Terms and Conditions] IS NULL", "release > 1"]),
    ],
)
def test_a_filter_is_cut_only_where_each_part_has_to_hold(condition, parts):
    assert [each.condition for each in parts_of(condition, "postgres")] == (parts or [condition])
