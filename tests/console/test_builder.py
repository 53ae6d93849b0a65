import json
import re
import uuid

import pytest
from playwright.sync_api import expect

from tests.console.conftest import WATCHING, follow, on_both_stores, press, shows
from tests.console.forms import field, marked, reconfigured
from tests.support.website import Answer, Website
from wakegate.web.console.conditions import with_test
from wakegate.web.console.schedule_phrases import cron_of

pytestmark = pytest.mark.long

MARKUP = "<img class=planted src=x>"


def watch(page, entity):
    field(page, "Entity").select_option(entity)
    press(page, "Show its rows")


def require(page, column, comparison, value=""):
    field(page, "Column").select_option(column)
    field(page, "Comparison").select_option(comparison)
    field(page, "Value").fill(value)
    press(page, "Add to the condition")


def trial(page):
    return field(page, "Trial").locator("tbody tr")


def test_a_routine_on_a_table_is_built_without_json_and_wakes_as_it_was_tried(site, page):
    for id, subject, priority in ((1, "Outage", 5), (2, "outage?", 2), (3, "thanks", 4), (4, "spam", 0)):
        site.ticket(id, subject, priority)
    site.sql("DELETE FROM watch_change")
    page.goto("routines")
    follow(page, "New routine")
    watch(page, "Tickets")
    shows(page, "4 rows in Tickets", "integer, key", "spam")
    field(page, "Filter").fill("priority > 0")
    press(page, "Count the matches")
    shows(page, "3 rows match")
    expect(field(page, "Rows")).not_to_contain_text("spam")

    field(page, "Schedule").fill("Weekdays at 9:30 pm")
    field(page, "Time zone").fill("Asia/Tokyo")
    field(page, "Time zone").press("Enter")
    shows(page, "At 21:30 on Monday through Friday (Asia/Tokyo)")

    require(page, "subject", "contains", "OUTAGE")
    shows(page, "2 of 3 rows would pass", "as if it had just been added")
    require(page, "priority", "is more than", "3")
    shows(page, "1 of 3 rows would pass")
    expect(trial(page).filter(has_text="passes")).to_contain_text("Outage")
    expect(page.get_by_role("alert")).to_have_count(0)
    assert site.sql("SELECT * FROM user_routine") == []

    field(page, "Target").select_option("Agent:triage")
    field(page, "Name").fill("routine")
    press(page, "Save")
    shows(page, "Saved.")
    assert site.routine()["cron_expression"] == "30 21 * * MON-FRI"
    for id, priority, wakes in ((5, 1, 0), (6, 9, 1)):
        site.ticket(id, "an outage", priority)
        site.check()
        assert len(site.runs()) == wakes


def test_a_feed_and_a_webhook_are_watched_like_a_table_and_their_text_stays_text(site, page):
    titles = ("Release 2", MARKUP.replace("<", "&amp;lt;"), "x" * 300)
    items = "".join(f"<item><guid>{n}</guid><title>{each}</title></item>" for n, each in enumerate(titles))
    page.set_viewport_size({"width": 360, "height": 700})
    with Website() as web:
        web.pages = {"/feed": Answer(f'<rss version="2.0"><channel>{items}</channel></rss>'.encode())}
        web.pages["/api"] = [{"id": 1, "odd name": MARKUP}]
        entities = {
            "News": {"kind": "feed", "url": f"{web.url}/feed"},
            "Api": {"kind": "http", "url": f"{web.url}/api"},
            "Down": {"kind": "feed", "url": f"{web.url}/missing"},
            "Hook": {"kind": "webhook", "verify": "bearer", "secret": "a long enough secret"},
        }
        with reconfigured(site, entities=site.settings["entities"] | entities):
            page.goto("new")
            watch(page, "Down")
            shows(page, "cannot be read just now", "404")
            watch(page, "Hook")
            shows(page, "0 rows in Hook", "received_at")
            watch(page, "Api")
            require(page, "odd name", "is", MARKUP)
            shows(page, "1 of 1 row would pass", MARKUP)
            expect(page.locator(".planted")).to_have_count(0)

            field(page, "Condition").fill("")
            watch(page, "News")
            require(page, "title", "contains", "release")
            shows(page, "3 rows in News", "1 of 3 rows would pass")
            assert page.evaluate("document.documentElement.scrollWidth") == 360
            field(page, "Name").fill("routine")
            press(page, "Save")
            shows(page, "Saved.")
            assert site.routine()["wake_configuration"]["watchedEntities"][0]["entityName"] == "News"


@on_both_stores
def test_a_condition_is_tried_on_recorded_changes_and_on_the_routine_s_own_past(site, page):
    site.ticket(1, "old", 9)
    routine = site.watch(gate={"tier1Expression": "false"})
    # Watches are shared, and outlast the routines of other tests.
    site.sql("DELETE FROM watch_change")
    site.ticket(2, "low", 1)
    site.check()
    site.sql("UPDATE tickets SET subject = 'edited' WHERE id = 1")
    site.check()

    page.goto(f"routines/{routine}/edit?view=builder")
    field(page, "Condition").fill("")
    require(page, "priority", "is more than", "5")
    shows(page, "1 of 2 recent changes would pass", "2 recorded checks in the last week, 0 woke it")
    shows(page, "With this condition, 1 would have")
    expect(trial(page)).to_contain_text(["passes updated", "skipped added"])

    page.goto("new")
    watch(page, "Tickets")
    field(page, "Filter").fill("priority > 5")
    field(page, "Condition").fill("deltas.rows.addedCount > 0")
    press(page, "Try the condition")
    shows(page, "0 of 1 recent change would pass")


def test_many_rows_are_counted_on_request(site, page):
    numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 2500)"
    site.sql(f"INSERT INTO tickets {numbers} SELECT i, 's', i % 2 FROM n")
    page.goto("new")
    watch(page, "Tickets")
    shows(page, "More than 1,000 rows in Tickets")
    field(page, "Filter").fill("priority = 1")
    press(page, "Count the matches")
    shows(page, "1,250 rows match")


@pytest.mark.parametrize("site", ["postgres"], indirect=True)
def test_the_rows_are_those_that_the_owner_may_see(site, page):
    role = f"ann_{uuid.uuid4().hex}"
    site.sql(f"""CREATE ROLE {role}; CREATE TABLE notes (id integer PRIMARY KEY, body text, secret text);
        INSERT INTO notes SELECT n, CASE WHEN n > 1200 THEN 'theirs' ELSE 'hers' END, 'hidden'
            FROM generate_series(3000, 1, -1) n;
        GRANT SELECT (id, body) ON notes TO {role}; ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON notes USING (body = 'hers')""")
    [ann] = site.sql("INSERT INTO app_user (name, db_role) VALUES (:role, :role) RETURNING id", role=role)
    with reconfigured(site, entities=site.settings["entities"] | {"Notes": {"table": "notes"}}):
        page.goto(f"routines/{site.add(user_id=ann['id'])}/edit?view=builder")
        watch(page, "Notes")
        press(page, "Count the matches")
        shows(page, "1,200 rows in Notes")
        require(page, "body", "is", "hers")
        shows(page, "10 of 10 rows would pass")
        expect(page.get_by_role("main")).not_to_contain_text(re.compile("theirs|hidden"))


def test_mistakes_are_marked_at_the_builder_s_own_fields_and_the_columns_stay_in_view(site, page):
    page.goto("new")
    watch(page, "Tickets")
    wrong = {
        "Filter": ("subjct = 'x'", 'did you mean "subject"'),
        "Schedule": ("now and then", "is not understood"),
        "Condition": ("deltas.rows.sampleRecords.some(r => r.priorty)", 'did you mean "priority"'),
    }
    for label, (typed, _) in wrong.items():
        field(page, label).fill(typed)
    causes = {label: cause for label, (_, cause) in wrong.items()}
    press(page, "Count the matches")
    marked(page, causes)
    press(page, "Save")
    marked(page, causes | {"Name": "it is required"})
    expect(field(page, "Rows")).to_contain_text("priority")
    for label, (typed, _) in wrong.items():
        expect(field(page, label)).to_have_value(typed)


def test_a_value_without_a_column_is_not_dropped(site, page):
    page.goto("new")
    watch(page, "Tickets")
    field(page, "Name").fill("routine")
    field(page, "Comparison").select_option("is more than")
    field(page, "Value").fill("3")
    press(page, "Save")
    marked(page, {"Condition": "choose a column"})
    field(page, "Column").select_option("priority")
    press(page, "Save")
    shows(page, "Saved.")
    assert "r.priority > 3" in site.routine()["wake_configuration"]["wakeGate"]["tier1Expression"]


def test_no_key_is_lost_between_the_views(site, page):
    first = {"entityName": "tickets", "filter": "priority > 1\nAND id > 0", "watchColumns": ["subject"]}
    config = {
        "watchedEntities": [first, *WATCHING["watchedEntities"]],
        "wakeGate": {"skipIfUnchanged": False, "tier2Decision": {"question": "Is it\nurgent?"}},
        "trigger": {"onChange": True, "debounceSeconds": 2.5},
        "limits": {"maxWakesPerDay": 3},
        "resumeState": {"seen": 1},
    }
    columns = {"status": "Paused", "starting_payload": '{"é": null}', "end_at": "2099-01-01 10:00:00.000"}
    page.goto(f"routines/{site.add(config=config, target_id='TRIAGE', **columns)}/edit")
    before = site.routine()
    field(page, "Label").fill("typed as JSON")
    press(page, "Builder")
    for kept in (
        "tier2Decision",
        "watchColumns",
        "debounceSeconds",
        "maxWakesPerDay",
        "Paused",
        "typed as JSON",
    ):
        expect(field(page, "Also set, and kept")).to_contain_text(kept)
    field(page, "Filter").fill("priority > 2")
    field(page, "Also check as soon as a row changes").uncheck()
    press(page, "JSON")
    press(page, "Builder")
    press(page, "Save")
    shows(page, "Saved.")

    first["filter"], config["trigger"] = "priority > 2", {"debounceSeconds": 2.5}
    after = site.routine()
    assert (after["wake_configuration"], after["routine_type"]) == (config, "typed as JSON")
    assert all(after[name] == before[name] for name in (*columns, "target_id", "cron_expression"))


def test_choosing_no_entity_removes_one_watch_and_with_the_last_the_wait_for_changes(site, page):
    watches = [{"entityName": "Tickets", "alias": each} for each in "ab"]
    config = {
        "watchedEntities": watches,
        "wakeGate": {"skipIfUnchanged": True},
        "trigger": {"onChange": True},
    }
    page.goto(f"routines/{site.add(config=config)}/edit?view=builder")
    watch(page, "")
    press(page, "JSON")
    expect(field(page, "Wake configuration")).to_be_visible()
    assert json.loads(field(page, "Wake configuration").input_value()) == config | {
        "watchedEntities": watches[1:]
    }
    press(page, "Builder")
    watch(page, "")
    press(page, "Save")
    shows(page, "Saved.")
    assert site.routine()["wake_configuration"] is None


def test_json_that_the_builder_cannot_show_stays_as_it_was_typed(page):
    page.goto("new?view=json")
    for typed in (
        "{broken",
        '{"a": 1e999}',
        '{"watchedEntities": "Tickets"}',
        '{"wakeGate": {"tier1Expression": 1}}',
    ):
        field(page, "Wake configuration").fill(typed)
        with page.expect_navigation() as refused:
            press(page, "Builder")
        assert refused.value.status == 422
        expect(field(page, "Wake configuration")).to_have_value(typed)


@pytest.mark.parametrize(
    ("said", "cron"),
    [
        ("every minute", "* * * * *"),
        ("Every 15 mins", "*/15 * * * *"),
        ("every 45 minutes", "@every 45m"),
        ("every 6 hours", "0 */6 * * *"),
        ("every 30 seconds", "@every 30s"),
        ("daily", "0 0 * * *"),
        ("every day at 12am", "0 0 * * *"),
        ("at 12:05 pm on Saturdays", "5 12 * * SAT"),
        ("mon, wed and friday at 17:30", "30 17 * * MON,WED,FRI"),
        *((each, each) for each in ("0 9 * * 1", "@daily", "at 25", "payday at 9", "at 9 and 17", "")),
    ],
)
def test_a_schedule_in_words_becomes_cron_and_other_text_is_left_alone(said, cron):
    assert cron_of(said) == cron


@pytest.mark.parametrize(
    ("condition", "combined"),
    [
        ("@(r => r.a == ')')", "@(r => r.a == ')' && r.b)"),
        ("@(r => r.a || r.c)", "@(r => (r.a || r.c) && r.b)"),
        ("@(r => r.a) || f(1)", "(@(r => r.a) || f(1)) && @(r => r.b)"),
        ("@(r => r.a) || true", "(@(r => r.a) || true) && @(r => r.b)"),
    ],
)
def test_a_further_test_narrows_the_whole_condition(condition, combined):
    some = "deltas.t.sampleRecords.some"
    assert with_test(condition.replace("@", some), "t", "r.b") == combined.replace("@", some)
