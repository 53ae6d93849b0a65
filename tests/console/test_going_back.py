"""The browser's Back button, with its back/forward cache on and off."""

import pytest
from playwright.sync_api import expect

from tests.console.caching import browser, has_cache  # noqa: F401
from tests.console.conftest import follow, press, shows
from tests.console.forms import field

pytestmark = pytest.mark.long

BACK = "setTimeout(() => history.back())"


def go_back(page, address):
    """A page from the cache fires no load event, for which Playwright's own way would wait."""
    page.evaluate(BACK)
    page.wait_for_url(address, wait_until="commit")


@pytest.mark.parametrize("view", ["json", "builder"])
@pytest.mark.parametrize("came_from", ["a link", "a button"])
def test_going_back_keeps_the_draft_and_does_not_erase_a_newer_edit(site, page, has_cache, view, came_from):  # noqa: F811
    page.goto(f"routines/{site.add()}/edit?view={view}")
    field(page, "Description").fill("mine")
    if came_from == "a button":
        press(page, "Validate")
        shows(page, "It is valid")
    field(page, "Name").fill("renamed")
    page.evaluate("window.isKept = true")
    editor = page.url
    follow(page, "Runs")
    page.wait_for_url("**/runs")
    site.sql("UPDATE user_routine SET description = 'theirs'")

    go_back(page, editor)
    expect(field(page, "Description")).to_have_value("mine")
    expect(field(page, "Name")).to_have_value("renamed")
    # The answer to a form never enters that cache.
    assert page.evaluate("window.isKept ?? false") == (has_cache and came_from == "a link")
    press(page, "Save")
    shows(page, "changed after you opened it")
    assert site.routine()["description"] == "theirs"


def test_going_back_after_signing_out_shows_no_draft(site, page):
    page.goto(f"routines/{site.add(description='confidential')}/edit")
    press(page, "Validate")
    shows(page, "It is valid")
    press(page, "Sign out")
    shows(page, "You have signed out")
    with page.expect_event("framenavigated"):
        page.evaluate(BACK)
    assert page.url.startswith("chrome-error:")
