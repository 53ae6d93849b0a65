import json
import re
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from tests.console.conftest import WATCHING, follow, on_both_stores, press, shows
from tests.console.forms import field, marked, reconfigured, sign_in
from tests.support.daemon import TOKEN

pytestmark = pytest.mark.long


def test_a_new_routine_is_validated_tried_and_saved(site, page):
    page.goto("new?view=json")
    field(page, "Name").fill("café tickets")
    field(page, "Cron").fill("0 9 29 2 *")
    field(page, "Message").fill("\nfirst\nsecond")
    for typed, cause in (
        ('{"wakeGate": ', "not valid JSON"),
        ('{"wakeGate": {"skipIfUnchnged": true}}', 'did you mean "skipIfUnchanged"'),
    ):
        field(page, "Wake configuration").fill(typed)
        press(page, "Save")
        expect(page.get_by_role("alert")).to_contain_text(cause)
        expect(field(page, "Wake configuration")).to_have_value(typed)

    field(page, "Wake configuration").fill(page.get_by_label("Help").locator("pre").inner_text())
    press(page, "Validate")
    expect(page.get_by_role("alert")).to_contain_text('no prompt has the name or id "urgency"')

    config = WATCHING | {"wakeGate": {"tier1Expression": "deltas.t.totalMatchingCount > 5"}}
    field(page, "Wake configuration").fill(json.dumps(config))
    press(page, "Validate")
    shows(page, "It is valid", "At 09:00 on February 29")
    press(page, "Dry run")
    shows(page, "It would stay asleep", "tier1Expression is false")
    assert site.sql("SELECT * FROM user_routine") == []

    press(page, "Save")
    shows(page, "Saved.")
    saved = site.routine("café tickets")
    assert (saved["wake_configuration"], saved["initial_message"]) == (config, "\nfirst\nsecond")


@on_both_stores
def test_saving_an_untouched_form_changes_nothing(site, page):
    config = WATCHING | {"resumeState": {"seen": 1}, "limits": {"maxCostPerDay": 0.5}}
    columns = {"description": "\na\nb", "timezone": "Asia/Tokyo", "starting_payload": '{"é": [1, null]}'}
    routine = site.add(config=config, end_at="2099-01-01 10:00:00.000", status="Paused", **columns)
    before = site.routine()
    page.goto(f"routines/{routine}/edit")
    press(page, "Save")
    shows(page, "Saved.")
    after = site.routine()
    for name in ("description", "timezone", "end_at", "status", "wake_configuration"):
        assert after[name] == before[name]
    follow(page, "Revisions")
    expect(page.locator("del")).to_have_count(0)


@on_both_stores
def test_a_newer_edit_is_overwritten_only_on_purpose_and_nothing_typed_is_lost(site, page):
    page.goto(f"routines/{site.add()}/edit")
    field(page, "Description").fill("mine")
    site.sql("UPDATE user_routine SET initial_message = 'theirs'")
    press(page, "Save")
    shows(page, "changed after you opened it")
    expect(page.locator("del")).to_have_text(["- theirs"])
    expect(field(page, "Description")).to_have_value("mine")

    with page.expect_navigation() as again:
        field(page, "Name").press("Enter")
    assert again.value.status == 409
    site.sql("UPDATE user_routine SET initial_message = 'theirs again'")
    press(page, "Overwrite it with mine")
    expect(page.locator("del")).to_have_text(["- theirs again"])
    assert site.routine()["description"] is None

    press(page, "Overwrite it with mine")
    shows(page, "Saved.")
    assert (site.routine()["description"], site.routine()["initial_message"]) == ("mine", None)


def test_state_that_the_agent_saved_meanwhile_is_kept_and_is_no_conflict(site, page):
    site.receiver.reply = lambda _: {"resumeState": {"seen": 2}}
    page.goto(f"routines/{site.add(config={'resumeState': {'seen': 1}})}/edit")
    site.check()
    field(page, "Wake configuration").fill('{"limits": {"maxWakesPerDay": 3}}')
    press(page, "Save")
    shows(page, "Saved.")
    assert site.routine()["wake_configuration"] == {
        "limits": {"maxWakesPerDay": 3},
        "resumeState": {"seen": 2},
    }


@on_both_stores
def test_what_another_routine_has_taken_is_refused_by_validate_and_by_save(site, page):
    site.add("taken", {"workstreamKey": "Inbox"})
    page.goto("new?view=json")
    field(page, "Name").fill("taken")
    field(page, "Wake configuration").fill('{"workstreamKey": "inbox"}')
    for button in ("Validate", "Save"):
        press(page, button)
        marked(page, {"Name": "another routine has that name", "Wake configuration": "same workstreamKey"})
    page.goto("routines/taken/edit")
    press(page, "Validate")
    shows(page, "It is valid")


def test_every_mistake_is_reported_at_once_at_its_field(site, page):
    page.goto("new?view=json")
    watch = {"entityName": "Tickets", "alias": "t", "extraFilter": "subjct = 'x'"}
    gate = {"tier1Expression": "deltas.t.sampleRecords.some(r => r.priorty)", "onError": "panic"}
    wrong = {
        "Name": ("", "it is required"),
        "Target": ("triaje", 'did you mean "triage"'),
        "Owner": ("nobody", "no user has the name"),
        "Cron": ("61 * * * *", "cron expression"),
        "Time zone": ("Mars/Olympus", "Mars/Olympus"),
        "Start": ("soon", "ISO 8601"),
        "Channels": ("pager", "no channel named"),
        "Payload": ("[1]", "must be a JSON object"),
        "Wake configuration": (
            json.dumps({"watchedEntities": [watch], "wakeGate": gate}),
            "wakeGate.onError",
        ),
    }
    for label, (typed, _) in wrong.items():
        field(page, label).fill(typed)
    for button in ("Save", "Validate"):
        press(page, button)
        marked(page, {label: cause for label, (_, cause) in wrong.items()})
        for said in ("11 things to mend", 'did you mean "subject"', 'did you mean "priority"'):
            expect(page.get_by_role("alert")).to_contain_text(said)
    for label, (typed, _) in wrong.items():
        expect(field(page, label)).to_have_value(typed)
    assert site.sql("SELECT * FROM user_routine") == []


@on_both_stores
def test_a_search_finds_words_in_any_order_and_in_any_column(site, page):
    site.add("urgent open tickets")
    site.add("tickets", description="only the URGENT ones")
    site.add("urgent mail")
    for words, names in (
        ("tickets  urgent", ["tickets", "urgent open tickets"]),
        ("mail triage", ["urgent mail"]),
        ("mail " * 900, ["urgent mail"]),
        ("urgent %", []),
    ):
        page.goto(f"routines?{urlencode({'q': words})}")
        expect(page.locator("tbody .name")).to_have_text(names)


def test_the_edit_of_a_routine_that_was_deleted_can_become_a_new_one(site, page):
    page.goto(f"routines/{site.add()}/edit")
    field(page, "Description").fill("mine")
    site.sql("DELETE FROM user_routine")
    press(page, "Save")
    shows(page, "Saving will make it a new routine")
    press(page, "Save")
    shows(page, "Saved.")
    assert site.routine()["description"] == "mine"


def test_a_row_with_broken_json_can_be_mended_and_offers_deletion(site, page):
    page.goto(f"routines/{site.add(config='{broken')}/edit")
    expect(field(page, "Wake configuration")).to_have_value("{broken")
    field(page, "Wake configuration").fill("")
    press(page, "Save")
    shows(page, "Saved.")
    assert site.routine()["wake_configuration"] is None
    follow(page, "Edit")
    delete = page.get_by_role("link", name="Delete", exact=True)
    expect(delete).to_have_js_property("href", f"{site.console}routines/{site.routine()['id']}/delete")


def test_a_rename_is_a_conflict_for_an_editor_that_was_opened_by_name(site, page):
    site.add("old")
    page.goto("routines/old/edit")
    field(page, "Description").fill("mine")
    site.sql("UPDATE user_routine SET name = 'new'")
    press(page, "Save")
    shows(page, "changed after you opened it")
    expect(page.locator("del")).to_have_text(["- new"])
    assert site.sql("SELECT name, description FROM user_routine") == [{"name": "new", "description": None}]


@on_both_stores
def test_a_double_click_on_save_saves_once_and_says_so(site, page):
    def first_click_is_not_waited_for(route):
        if route.request.method == "POST":
            assert route.fetch(max_redirects=0).status == 303
        route.continue_()

    page.route(re.compile(r"/(new|edit)\b"), first_click_is_not_waited_for)
    for address, description in (("new", "made"), ("routines/once/edit", "edited")):
        page.goto(address)
        field(page, "Name").fill("once")
        field(page, "Description").fill(description)
        press(page, "Save")
        shows(page, "Saved.")
        assert site.sql("SELECT description FROM user_routine") == [{"description": description}]
    assert (
        len(site.sql("SELECT * FROM routine_revision WHERE routine_id = :id", id=site.routine("once")["id"]))
        == 2
    )


@pytest.mark.parametrize("view", ["json", "builder"])
def test_a_draft_outlasts_the_end_of_its_session(site, page, view):
    typed = '\n"<b>é & more' + "x" * 20_000
    page.goto(f"routines/{site.add()}/edit?view={view}")
    field(page, "Description").fill(typed)
    page.context.clear_cookies()
    press(page, "Save")
    shows(page, "Your session has ended")
    sign_in(page, "wrong")
    shows(page, "That is not")
    sign_in(page, TOKEN)
    shows(page, "Nothing is saved yet")
    expect(field(page, "Description")).to_have_value(typed)
    assert TOKEN not in page.content() and site.routine()["description"] is None

    # As when another tab has signed in again.
    page.context.clear_cookies()
    page.request.post("login", form={"token": TOKEN})
    with page.expect_navigation() as refused:
        press(page, "Save")
    assert (refused.value.status, site.routine()["description"]) == (403, None)
    press(page, "Save")
    shows(page, "Saved.")
    assert site.routine()["description"] == typed


@pytest.mark.parametrize(
    ("typed", "button", "kept"), [(0, "Save all but my state", 2), (1, "Overwrite it with mine", 1)]
)
def test_a_typed_state_that_meets_a_newer_one_is_shown_beside_it(site, page, typed, button, kept):
    site.receiver.reply = lambda _: {"resumeState": {"seen": 2}}
    page.goto(f"routines/{site.add(config={'resumeState': {'seen': 1}})}/edit")
    site.check()
    field(page, "Description").fill("mine")
    field(page, "Wake configuration").fill(json.dumps({"resumeState": {"seen": typed}}))
    press(page, "Save")
    shows(page, "Its agent saved a newer state")
    expect(page.get_by_label("The state that is saved now")).to_contain_text('"seen": 2')
    expect(page.get_by_label("The state that you typed")).to_contain_text(f'"seen": {typed}')
    expect(page.get_by_text("The latest edit was by")).to_have_count(0)
    press(page, button)
    shows(page, "Saved.")
    saved = site.routine()
    assert (saved["description"], saved["wake_configuration"]) == ("mine", {"resumeState": {"seen": kept}})


@pytest.mark.parametrize(("price", "cost"), [({"price": {"input": 1000, "output": 2000}}, 0.12), ({}, None)])
def test_the_models_are_asked_once_however_often_the_page_is_reloaded(site, page, price, cost):
    site.models.say(0.9)
    with reconfigured(site, models={"decision": site.models.decision_model(**price)}):
        routine = site.watch(gate={"tier2Decision": {"question": "Is it urgent?"}})
        site.ticket(1)
        page.goto(f"routines/{routine}/edit")
        press(page, "Dry run")
        shows(page, "It would be up to the models")
        assert site.models.requests == []
        press(page, "Ask the models")
        for _ in range(2):
            shows(page, "likelihood 90", "110 tokens")
            amounts = set(re.findall(r"\$[0-9.]*[0-9]", page.get_by_role("main").inner_text()))
            assert amounts == ({"$0.12"} if cost else set())
            page.reload()
        assert site.sql("SELECT cost_usd FROM model_call") == [{"cost_usd": pytest.approx(cost)}]

        press(page, "Dry run")
        press(page, "Ask the models")
        shows(page, "likelihood 90")
        assert len(site.models.requests) == 2


def test_a_reload_that_reaches_another_replica_does_not_ask_the_models_again(site, page):
    site.models.say(0.9)
    routine = site.watch(gate={"tier2Decision": {"question": "Is it urgent?"}})
    site.ticket(1)
    page.goto(f"routines/{routine}/edit")
    press(page, "Dry run")
    with page.expect_navigation() as asking:
        press(page, "Ask the models")
    sent = asking.value.request
    other = site.start()
    try:
        again = page.request.post(sent.url.replace(site.daemon.url, other.url), data=sent.post_data)
        assert "110 tokens" in again.text() and len(site.models.requests) == 1
    finally:
        other.stop()
