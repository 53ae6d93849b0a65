"""Filling in the editor, and giving the daemon other settings for one test."""

import re
import signal
from contextlib import contextmanager

from playwright.sync_api import expect

from tests.console.conftest import press
from tests.support.waiting import eventually


def field(page, label):
    return page.get_by_label(label, exact=True)


def marked(page, causes):
    """Exactly the fields with these labels are marked, each with its cause."""
    for label, cause in causes.items():
        expect(field(page, label)).to_have_attribute("aria-invalid", "true")
        expect(field(page, label)).to_have_accessible_description(re.compile(re.escape(cause)))
    expect(page.locator("[aria-invalid]")).to_have_count(len(causes))


def sign_in(page, token):
    page.locator("[name=token]").fill(token)
    press(page, "Sign in")


@contextmanager
def reconfigured(site, **given):
    """A value of None leaves that setting as it is."""
    settings = {name: value for name, value in given.items() if value is not None}

    def reload(values):
        count = site.daemon.log.count("settings_reloaded")
        site.configure(**values)
        site.daemon.send_signal(signal.SIGHUP)
        eventually(lambda: site.daemon.log.count("settings_reloaded") > count)

    before = {name: site.settings.get(name) for name in settings}
    reload(settings)
    try:
        yield
    finally:
        reload(before)
