"""The pages that say why: about a row, a key, an entity and the learned gate."""

import pytest
from playwright.sync_api import expect

from tests.console.conftest import WATCHING, follow, on_both_stores, press, shows
from tests.console.forms import reconfigured
from tests.support.daemon import TOKEN
from tests.support.waiting import eventually
from tests.support.website import Website

pytestmark = pytest.mark.long

URGENT = {
    "skipIfUnchanged": True,
    "tier1Expression": "deltas.t.sampleRecords.some(r => r.subject === 'urgent')",
}


def explain(page, key):
    page.get_by_label("What became of a row?").fill(key)
    press(page, "Explain")


def test_a_refused_row_and_one_outside_the_filter_each_have_their_story(site, page):
    watch = {"entityName": "Tickets", "alias": "t", "extraFilter": "subject <> '' AND priority > 1"}
    routine = site.add(config={"watchedEntities": [watch], "wakeGate": URGENT})
    site.check()
    site.ticket(1, "Urgent", 2)
    site.ticket(2, "<b class=planted>urgent", 1)
    site.check()
    site.check()

    page.goto(f"routines/{routine}")
    follow(page, "Why didn’t it wake?")
    seen = page.get_by_role("region", name="The last checks that saw a change")
    expect(seen).to_contain_text('subject = "Urgent"')
    follow(page, "Row 1")
    shows(page, "It was added. Tier 1 said no.", '"Urgent"')
    explain(page, "2")
    shows(page, "it fails priority > 1", "<b class=planted>urgent")
    expect(page.locator(".steps .mark")).to_have_text(["✓", "✕"])
    expect(page.locator(".planted")).to_have_count(0)
    explain(page, " ")
    expect(page.get_by_role("alert")).to_contain_text("give the row's key")


@on_both_stores
def test_keys_are_listed_and_a_learned_gate_is_corrected(site, page):
    gate = {"skipIfUnchanged": True, "tier2Decision": {"question": "Is it urgent?"}, "learn": {}}
    site.models.say(0.1)
    routine = site.add(config=WATCHING | {"wakeGate": gate, "forEach": {}})
    site.check()
    for id, subject in ((1, "thanks"), (2, "card stolen"), (3, "money gone")):
        site.ticket(id, subject)
    site.check()
    eventually(lambda: len(site.sql("SELECT * FROM gate_example")) == 3)
    site.sql("UPDATE gate_example SET was_skipped = true, model_said = NULL WHERE text LIKE '%stolen%'")
    site.sql("UPDATE gate_example SET chance = 0.5, model_said = true WHERE text LIKE '%money%'")

    page.goto(f"routines/{routine}")
    follow(page, "Learning")
    shows(page, "by skipping 1 row", "1 in 1 audit")
    missed, skipped = (page.get_by_role("region", name=each) for each in ("Audited misses", "Skipped"))
    missed.get_by_role("button", name="Not worth a wake").click()
    shows(page, "0 in 1 audit")
    site.receiver.reply = lambda _: {"resumeState": {"blocked": True}}
    skipped.get_by_role("button", name="Worth a wake", exact=True).click()
    expect(skipped).to_contain_text("worth a wake, says an operator")
    assert site.receiver.wait_for(1)[0]["deltas"]["t"]["pendingKeys"] == [2]
    eventually(lambda: site.runs()[0]["status"] == "Success")

    follow(page, "Keys")
    expect(page.locator(".list .name")).to_have_count(3)
    page.get_by_role("searchbox").fill("2")
    press(page, "Search")
    expect(page.locator(".list .name")).to_have_text(["2"])
    follow(page, "2")
    shows(page, "This is about the key 2 alone", "woken by hand")
    follow(page, "State")
    shows(page, '"blocked": true')


def test_entities_show_their_health_and_trouble_is_above_the_fold(site, page):
    with Website() as web:
        web.pages["/"] = [{"id": 1}, {"id": 2}]
        news = {"kind": "http", "url": web.url, "poll_seconds": 0.001}
        hook = {"kind": "webhook", "verify": "bearer", "secret": TOKEN}
        with reconfigured(site, entities=site.settings["entities"] | {"News": news, "Hook": hook}):
            site.add(config={"watchedEntities": [{"entityName": "News"}]})
            site.check()
            sent = page.request.post(
                f"{site.daemon.url}/hooks/Hook", data={"a": 1}, headers={"Authorization": f"Bearer {TOKEN}"}
            )
            assert sent.ok
            page.goto("entities")
            cards = {name: page.get_by_role("region", name=name) for name in ("News", "Hook", "Tickets")}
            expect(cards["News"].locator(".badge, dd")).to_contain_text(["ok", "2", "1 routine"])
            expect(cards["Hook"].locator("dt:text('Last delivery') + dd time")).to_be_visible()
            expect(cards["Tickets"].locator(".badge")).to_have_text("unused")

            del web.pages["/"]
            site.check()
            page.set_viewport_size({"width": 1280, "height": 800})
            page.goto("")
            expect(page.get_by_role("region", name="Needs attention")).to_be_in_viewport(ratio=1)
            follow(page, "The entity News")
            expect(cards["News"]).to_contain_text("404")


@on_both_stores
def test_a_table_that_cannot_be_read_and_a_doubt_show_on_its_entity_and_in_a_story(site, page):
    routine = site.watch()
    site.ticket(1)
    site.check()
    doubt = '[{"kind":"startedOver","detail":"the watch started over, as its log was lost"}]'
    site.sql("UPDATE watch_change SET doubts = :doubt", doubt=doubt)
    for path in (f"routines/{routine}/story?row=1", "entities"):
        page.goto(path)
        shows(page, "Doubt", "as its log was lost")
    site.sql("ALTER TABLE tickets RENAME TO away")
    try:
        site.make_due()
        expect(page.get_by_role("region", name="Tickets").locator(".badge")).to_have_text("failing")
    finally:
        site.sql("ALTER TABLE away RENAME TO tickets")
        site.sql("UPDATE watch_change SET doubts = NULL")


def test_a_run_has_its_time_on_a_phone(site, page):
    site.add()
    site.check()
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto("runs")
    expect(page.locator(".list time")).to_be_in_viewport(ratio=1)


def test_a_name_with_a_dot_or_a_slash_opens_its_own_page_also_through_signing_in(site, visitor):
    names = {
        "team": "team",
        "v1.2": "v1.2",
        "team/runs": "team%2Fruns",
        "team/night": "team/night",
        "50%2F": "50%252F",
    }
    for name in names:
        site.add(name)
    for name, written in names.items():
        visitor.context.clear_cookies()
        visitor.goto(f"routines/{written}")
        visitor.get_by_label("API token").fill(TOKEN)
        press(visitor, "Sign in")
        expect(visitor.locator("h1")).to_have_text(f"{name} active")


def test_an_operators_token_names_their_edits_and_its_revocation_signs_them_out(site, visitor):
    owner = site.sql("INSERT INTO app_user (name) VALUES ('roberta') RETURNING id")[0]["id"]
    routine = site.add(user_id=owner)
    site.sql("UPDATE user_routine SET user_id = NULL")
    visitor.goto(f"routines/{routine}/revisions")
    visitor.get_by_label("API token").fill(site.command("token", "create", "--operator", "ann").stdout)
    press(visitor, "Sign in")
    expect(visitor.get_by_role("banner")).to_contain_text("ann")
    expect(visitor.locator("del")).to_have_text(["- roberta"])
    follow(visitor, "Undo")
    press(visitor, "Restore")
    shows(visitor, "Edited by console:ann", "+ roberta")
    site.command("token", "revoke", site.sql("SELECT id FROM operator_token")[0]["id"])
    visitor.reload()
    shows(visitor, "Sign in to wakegate")
