"""Notices, buttons and paid answers after a reload or Back, with the back/forward cache on and off."""

import threading

import pytest
from playwright.sync_api import expect

from tests.console.caching import browser, has_cache  # noqa: F401
from tests.console.conftest import follow, press, shows
from tests.console.forms import reconfigured
from tests.support.waiting import eventually

pytestmark = pytest.mark.long

ASKING = {"tier2Decision": {"question": "Is it urgent?"}}


def go_back(page):
    """A page from the cache fires no load event, for which Playwright's own way would wait."""
    with page.expect_event("framenavigated"):
        page.evaluate("history.back()")


def leave(page):
    page.get_by_role("navigation", name="Main").get_by_role("link", name="Entities").click()
    shows(page, "What routines can watch")


def test_a_notice_goes_once_it_is_false(site, page, has_cache):  # noqa: F811
    page.goto(f"routines/{site.add()}/state")
    press(page, "Pause")
    shows(page, "Paused. Changes add up")
    address = page.url.partition("?")[0]
    page.evaluate("addEventListener('pageshow', (event) => { sessionStorage.wasCached = event.persisted })")
    leave(page)
    site.sql("UPDATE user_routine SET status = 'Active'")
    go_back(page)
    expect(page.locator("h1 .badge")).to_have_text("active")
    expect(page.get_by_role("status")).to_have_count(0)
    assert (page.evaluate("sessionStorage.wasCached") == "true") == has_cache
    page.goto(f"{address}?done=pause")
    expect(page.get_by_role("status")).to_have_count(0)


def test_retry_is_offered_only_while_it_can_work_and_keeps_the_errors(site, page):
    site.receiver.reply = lambda _: (400, "unknown queue")
    site.add()
    site.check()
    page.goto(f"runs/{site.runs()[0]['id']}")
    retry = page.get_by_role("button", name="Retry")
    expect(retry).to_be_visible()
    leave(page)
    site.sql("UPDATE user_routine SET status = 'Paused'")
    go_back(page)
    shows(page, "It cannot be retried: the routine is paused")
    expect(retry).to_have_count(0)

    site.sql("UPDATE user_routine SET status = 'Active'")
    replies = [{"summary": "at last"}, (503, "too busy")]
    site.receiver.reply = lambda _: replies.pop()
    page.reload()
    retry.click()
    shows(page, "at last")
    expect(page.get_by_role("status")).to_have_count(0)
    expect(page.get_by_role("region", name="Earlier errors").locator("li")).to_contain_text(
        ["too busy", "unknown queue"]
    )
    expect(page.locator("dt:text('Attempts') + dd")).to_have_text("3")


@pytest.mark.parametrize(
    ("has_cache", "price"),
    [(True, None), (False, {"input": 100, "output": 100})],
    indirect=["has_cache"],
)
def test_the_models_are_paid_once_and_the_spend_says_what_is_known(site, page, price):
    with reconfigured(site, models={"decision": site.models.decision_model(price=price)} if price else None):
        routine = site.watch(gate=ASKING)
        site.ticket(1)
        site.models.say(0.2)
        page.goto(f"routines/{routine}/why")
        fields = page.locator("form:has([name=ticket]) input").all()
        form = {each.get_attribute("name"): each.input_value() for each in fields}
        press(page, "Ask the models")
        said = "likelihood 20 is below 70", f"110 tokens, {'$0.0110' if price else 'no known cost'}"
        shows(page, *said)
        page.reload()
        leave(page)
        go_back(page)
        shows(page, *said)
        assert "likelihood 20" in page.request.post(f"routines/{routine}/why", form=form).text()
        assert len(site.models.requests) == 1

        site.check()
        eventually(lambda: len(site.sql("SELECT * FROM model_call")) == 2)
        page.goto(f"routines/{routine}")
        expect(page.locator("dt:text('24 hours') + dd")).to_contain_text(
            "$0.0110" if price else "cost unknown"
        )
        page.goto("")
        expect(page.locator(".figures dt + dd").last).to_have_text("$0.0220" if price else "unknown")
        shows(page, "220 tokens")


def test_deleting_warns_of_a_run_leaves_a_trace_and_can_be_undone(site, page):
    routine = site.add(config={"resumeState": {"seen": 41}}, description="mine")
    watcher = page.context.new_page()
    watcher.goto(f"routines/{routine}")
    page.goto(f"routines/{routine}/delete")
    shows(page, '"seen": 41')
    released = threading.Event()
    site.receiver.reply = lambda _: released.wait(120)
    site.make_due()
    site.receiver.wait_for(1)
    press(page, "Delete routine")
    shows(page, "Nothing was deleted yet", "is under way")
    press(page, "Delete routine")
    shows(page, "The routine is deleted", "No routines yet")
    released.set()
    shows(watcher, "Deleted by console")
    expect(watcher.get_by_text("does not answer")).to_be_hidden()

    follow(page, "Deleted")
    follow(page, "routine")
    follow(page, "Restore it")
    press(page, "Restore")
    shows(page, "Restored by console", "Deleted by console")
    restored = site.routine()
    assert (restored["description"], restored["wake_configuration"]) == (
        "mine",
        {"resumeState": {"seen": 41}},
    )
    go_back(page)
    shows(page, "It is like that already")
    watcher.reload()
    expect(watcher).to_have_url(f"{site.console}routines/{restored['id']}")


def test_a_restore_does_not_erase_an_edit_that_it_did_not_show(site, page):
    routine = site.add(description="first")
    site.sql("UPDATE user_routine SET description = 'second'")
    page.goto(f"routines/{routine}/revisions")
    follow(page, "Undo")
    expect(page.locator("del")).to_have_text(["- second"])
    leave(page)
    site.sql("UPDATE user_routine SET description = 'third'")
    go_back(page)
    expect(page.locator("del")).to_have_text(["- third"])
    site.sql("UPDATE user_routine SET description = 'fourth'")
    press(page, "Restore")
    shows(page, "Nothing was restored", "- fourth")
    press(page, "Restore")
    shows(page, "Restored.")
    assert site.routine()["description"] == "first"
