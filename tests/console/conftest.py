"""One daemon on each store, and one Chromium, for all the tests of the console."""

import shutil
from contextlib import closing, contextmanager

import httpx2
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.daemon import TOKEN, Install
from tests.support.model_server import ModelServer
from tests.support.receiver import Receiver
from tests.support.tools import need
from tests.support.waiting import eventually

# Without these, Chromium calls out to its maker.
QUIET = "gpu", "quic", "background-networking", "component-update", "sync"
WATCHING = {"watchedEntities": [{"entityName": "Tickets", "alias": "t"}]}


class Site(Install):
    """A running installation whose store also has a `tickets` table, declared as the entity Tickets."""

    def serve(self, models):
        self.models = models
        self.sql("CREATE TABLE tickets (id integer PRIMARY KEY, subject text, priority integer)")
        self.configure(
            entities={"Tickets": {"table": "tickets"}}, models={"decision": models.decision_model()}
        )
        self.daemon = self.start()
        self.console = f"{self.daemon.url}/console/"
        return self

    def emptied(self):
        # A visit to the overview saves the daemon's counts, which would otherwise arrive in the next test.
        with closing(self.client()) as client:
            client.get("")
        for table in ("user_routine", "tickets", "model_call", "check_tally"):
            self.sql(f"DELETE FROM {table}")
        self.receiver.requests.clear()
        self.models.requests.clear()
        self.receiver.reply = lambda envelope: {}
        return self

    def client(self):
        """Signed in, and following no redirect."""
        client = httpx2.Client(base_url=self.console, trust_env=False, timeout=60)
        assert client.post("login", data={"token": TOKEN}).status_code == 303
        return client

    def watch(self, name="routine", gate=None, **columns):
        added = self.add(name, WATCHING | {"wakeGate": {"skipIfUnchanged": True} | (gate or {})}, **columns)
        self.check(name)
        return added

    def ticket(self, id, subject="subject", priority=1):
        self.sql("INSERT INTO tickets VALUES (:id, :s, :p)", id=id, s=subject, p=priority)

    def check(self, name="routine"):
        """Have the daemon check a routine, and wait for the end of any run."""
        eventually(lambda: self.routine(name)["next_run_at"])
        before = self.daemon.metric("wakegate_checks_total")
        self.make_due(name)
        eventually(lambda: self.daemon.metric("wakegate_checks_total") > before)
        eventually(lambda: not self.routine(name)["live_run_id"])


@contextmanager
def served(folder, url):
    with Receiver() as receiver, ModelServer() as models, closing(Site(folder, url, receiver)) as site:
        yield site.serve(models)


@pytest.fixture(scope="package")
def sqlite_site(tmp_path_factory, sqlite_template):
    folder = tmp_path_factory.mktemp("console")
    with served(folder, f"sqlite:///{shutil.copy(sqlite_template, folder / 'wakegate.db')}") as site:
        yield site


@pytest.fixture(scope="package")
def postgres_site(tmp_path_factory, postgres, pg_template):
    with served(tmp_path_factory.mktemp("console"), postgres.create_database(template=pg_template)) as site:
        yield site


@pytest.fixture
def site(request):
    """On SQLite, unless the test is marked `on_both_stores`."""
    return request.getfixturevalue(f"{getattr(request, 'param', 'sqlite')}_site").emptied()


on_both_stores = pytest.mark.parametrize("site", ["sqlite", "postgres"], indirect=True)


@pytest.fixture
def client(site):
    with closing(site.client()) as signed_in:
        yield signed_in


# Not for the session: while it lives, Playwright occupies the thread's event loop.
@pytest.fixture(scope="package")
def browser():
    # The shell is Chromium without its interface, and takes half the time.
    chromium = shutil.which("chromium-headless-shell") or need("chromium", "apt-get install chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{each}" for each in QUIET)]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def visitor(browser, site):
    """A page that is not signed in. A script error or a breach of the content policy fails the test."""
    with browser.new_context(base_url=site.console) as context:
        context.set_default_timeout(60_000)
        page, faults = context.new_page(), []
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "Content Security" in said.text and faults.append(said.text))
        yield page
    assert faults == []


@pytest.fixture
def page(visitor):
    assert visitor.request.post("login", form={"token": TOKEN}).ok
    return visitor


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def shows(page, *texts):
    for text in texts:
        expect(page.get_by_role("main")).to_contain_text(text)
