"""Fixtures that run a module's tests with the browser's back/forward cache on and off."""

import pytest

from tests.console.conftest import QUIET
from tests.support.tools import need


@pytest.fixture(scope="module", params=[True, False], ids=["cache on", "cache off"])
def has_cache(request):
    return request.param


@pytest.fixture(scope="module")
def browser(browser, has_cache):
    if not has_cache:
        yield browser
        return
    # Playwright turns the cache off, and Chromium does not yet use it for all that is sent with no-store.
    flags = [f"--disable-{each}" for each in QUIET] + [
        "--enable-features=CacheControlNoStoreEnterBackForwardCache:level/restore-unless-cookie-change"
    ]
    with browser.browser_type.launch(
        executable_path=need("chromium", "apt-get install chromium"),
        args=flags,
        ignore_default_args=["--disable-back-forward-cache"],
    ) as caching:
        yield caching
