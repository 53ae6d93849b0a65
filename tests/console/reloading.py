"""Other settings for one test of the shared daemon."""

import signal
from contextlib import contextmanager

from tests.support.waiting import eventually


@contextmanager
def reloaded(site, **settings):
    """A value of None leaves that setting as it is."""

    def load(given):
        before = site.daemon.log.count("settings_reloaded")
        site.configure(**given)
        site.daemon.send_signal(signal.SIGHUP)
        eventually(lambda: site.daemon.log.count("settings_reloaded") > before)

    if not (changed := {name: value for name, value in settings.items() if value is not None}):
        yield
        return
    earlier = {name: site.settings.get(name) for name in changed}
    load(changed)
    try:
        yield
    finally:
        load(earlier)
