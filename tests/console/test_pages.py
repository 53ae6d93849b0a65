import threading
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.console.conftest import follow, on_both_stores, press, shows
from tests.support.waiting import eventually

pytestmark = pytest.mark.long

URGENT = {"tier1Expression": "deltas.t.sampleRecords.some(r => r.priority > 1)"}
ASKING = {"tier2Decision": {"question": "Is it urgent?"}}
MARKUP = "</textarea></title>\"'><img class=planted src=x onerror=alert(1)>{{ 7 * 7 }}"


def test_an_empty_store_says_how_to_begin(page):
    for path, text in (
        ("", "No checks in this period"),
        ("runs", "No runs yet"),
        ("routines", "No routines yet"),
    ):
        page.goto(path)
        shows(page, text)
    follow(page, "Make the first one")
    expect(page.get_by_label("Target", exact=True)).to_have_value("Agent:triage")


@on_both_stores
def test_the_overview_counts_each_tier_and_names_what_needs_attention(site, page):
    site.receiver.reply = lambda _: {"summary": "handled", "usage": {"inputTokens": 40, "costUsd": 1.5}}
    site.watch(gate=URGENT)
    site.check()
    for priority in (1, 2):
        site.ticket(priority, priority=priority)
        site.check()
    site.add("broken", {"wakeGate": {"tier1Expression": "tikets"}})
    eventually(lambda: site.status("broken")["state"] == "held")
    earlier = (datetime.now(UTC) - timedelta(days=3)).strftime("%Y-%m-%d %H:%M:%S.000")
    site.sql(
        f"INSERT INTO model_call (called_at, use, result, cost_usd) VALUES ('{earlier}', 'tier2', 'ok', 2)"
    )

    page.goto("")
    expect(page.locator(".funnel b")).to_have_text(["4", "2", "1", "1", "1"])
    expect(page.locator(".figures dt + dd")).to_have_text(["2", "4", "1", "$1.50"])
    expect(page.get_by_role("region", name="Needs attention")).to_contain_text("tikets")
    expect(page.get_by_role("region", name="Latest runs")).to_contain_text("handled")
    expect(page.locator(".chart rect.gates")).to_have_count(0)
    follow(page, "7 days")
    expect(page.locator(".figures dt + dd").last).to_have_text("$3.50")
    expect(page.locator(".chart rect.gates")).to_have_count(1)
    follow(page, "1 held")
    expect(page.locator(".list .name")).to_have_text(["broken"])


def test_the_list_is_searched_and_paged(site, page):
    rows = ", ".join(f"('job {n:03}', 'triage', 'Paused')" for n in range(120))
    site.sql(f"INSERT INTO user_routine (name, target_id, status) VALUES {rows}")
    site.add("other", description="100% different")
    page.goto("routines")
    page.get_by_role("searchbox").fill("JOB")
    press(page, "Search")
    for shown in ("1–50 of 120", "51–100 of 120"):
        shows(page, shown)
        follow(page, "Next")
    shows(page, "101–120 of 120", "job 119")
    expect(page.get_by_role("link", name="Next")).to_have_count(0)
    page.goto("routines?q=%25")
    expect(page.locator(".list .name")).to_have_text(["other"])
    page.goto("routines?q=nothing")
    shows(page, "No routine matches")


def test_one_click_says_why_it_did_not_wake_and_models_are_asked_only_by_a_button(site, page):
    routine = site.watch(gate=URGENT | ASKING)
    site.ticket(1, "a typo")
    site.check()
    site.ticket(2, "checkout is down", priority=3)
    site.models.say(0.2)

    page.goto(f"routines/{routine}")
    follow(page, "Why didn’t it wake?")
    expect(page.get_by_role("region", name="At its last check")).to_contain_text("tier1Expression is false")
    shows(page, "It would be up to the models", "checkout is down")
    assert site.models.requests == []
    press(page, "Ask the models")
    shows(page, "It would stay asleep", "likelihood 20 is below 70")
    assert (len(site.checks()), site.runs()) == (1, [])


@on_both_stores
def test_a_routine_is_paused_resumed_and_woken_and_its_page_follows_by_itself(site, page):
    site.receiver.reply = lambda _: {"summary": "all handled", "resumeState": {"lastSeen": 41}}
    page.goto(f"routines/{site.add()}")
    press(page, "Pause")
    expect(page.locator("h1 .badge")).to_have_text("paused")
    press(page, "Resume")
    press(page, "Wake now")
    shows(page, "woken by hand", "all handled")
    assert [wake["trigger"] for wake in site.receiver.wakes] == ["manual"]
    follow(page, "State")
    shows(page, '"lastSeen": 41')
    follow(page, "Revisions")
    shows(page, "Edited by console")
    expect(page.locator("del")).to_have_text(["- Paused", "- Active"])


def test_a_failed_run_is_retried_under_its_id_and_then_cancelled(site, page):
    site.receiver.reply = lambda _: (400, "unknown queue")
    site.add()
    site.check()
    released = threading.Event()
    site.receiver.reply = lambda _: released.wait(120)
    page.goto("runs?status=Failed")
    follow(page, "routine")
    shows(page, "unknown queue")
    press(page, "Retry")
    first, second = site.receiver.wait_for(2)
    assert first["wakeId"] == second["wakeId"]
    press(page, "Cancel run")
    expect(page.locator("h1 .badge")).to_have_text("cancelled")
    released.set()
    assert [run["status"] for run in site.runs()] == ["Cancelled"]


def test_a_button_that_no_longer_applies_says_why(site, page):
    page.goto(f"routines/{site.add()}/state")
    site.sql("UPDATE user_routine SET status = 'Paused'")
    press(page, "Wake now")
    shows(page, "the routine is paused")
    follow(page, "Go back")
    expect(page.locator("h1 .badge")).to_have_text("paused")


def test_a_long_timeline_is_paged(site, page):
    routine = site.add()
    rows = ", ".join(f"('{routine}', 'skip', 'Tier1', 'schedule', 'reason {n}.')" for n in range(30))
    site.sql(f"INSERT INTO routine_check (routine_id, outcome, decided_by_tier, cause, reason) VALUES {rows}")
    page.goto(f"routines/{routine}")
    expect(page.locator(".timeline .text")).to_have_text([f"reason {n}." for n in range(29, 4, -1)])
    follow(page, "Older")
    expect(page.locator(".timeline .text")).to_have_text([f"reason {n}." for n in range(4, -1, -1)])


@on_both_stores
def test_markup_stays_text_on_every_page_which_fits_a_phone_and_asks_no_other_host(site, page):
    gate = {"tier1Expression": "deltas.t.sampleRecords.length > 0"}
    routine = site.watch(MARKUP, gate, description=MARKUP, initial_message=MARKUP + "x" * 200)
    replies = [(400, MARKUP), {"summary": MARKUP, "resumeState": {MARKUP: MARKUP}, "wakeReason": MARKUP}]
    site.receiver.reply = lambda _: replies.pop()
    for id in (1, 2):
        site.ticket(id, MARKUP)
        site.check(MARKUP)
    pages = "", "/runs", "/state", "/revisions", "/why", "/story?row=1", "/delete", "/edit"
    tabs = (f"routines/{routine}{tab}" for tab in pages)
    runs = (f"runs/{run['id']}" for run in site.runs())
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.set_viewport_size({"width": 360, "height": 700})

    for path in ("", "routines", "routines?q=<img class=planted", "runs", *tabs, *runs):
        assert page.goto(path).ok, path
        shows(page, MARKUP)
        expect(page.locator(".planted")).to_have_count(0)
        expect(page.locator("h1")).to_have_count(1)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
    expect(page.locator(".rows td").nth(1)).to_have_text(MARKUP)

    page.goto(f"routines/{routine}/edit")
    page.get_by_label("Cron").fill(MARKUP)
    press(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("planted")
    for label in ("Name", "Description", "Cron"):
        expect(page.get_by_label(label, exact=True)).to_have_value(MARKUP)
    expect(page.locator(".planted")).to_have_count(0)
    assert all(url.startswith(site.console) for url in asked)


def test_the_theme_follows_the_system(page):
    page.goto("")
    for scheme, colour in (("light", "rgb(246, 247, 249)"), ("dark", "rgb(14, 16, 22)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)


def test_a_page_that_cannot_be_refreshed_says_so(page):
    page.goto("")
    page.context.set_offline(True)
    expect(page.get_by_text("this page may be out of date")).to_be_visible()
