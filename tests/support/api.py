"""Running daemons that a module's tests share, and clients of their API."""

import shutil
import uuid
from contextlib import ExitStack, closing, contextmanager

import httpx2

from tests.support.daemon import TOKEN, Install
from tests.support.receiver import Receiver
from tests.support.waiting import eventually
from wakegate.operations import tokens
from wakegate.settings.load import load_settings
from wakegate.store.database import Store


class Service(Install):
    """Each test uses routines and owners of its own. Tickets and Salaries are entities."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.closing = ExitStack()
        self.sql("CREATE TABLE tickets (id integer PRIMARY KEY, status text, priority integer)")
        self.sql("CREATE TABLE salaries (id integer PRIMARY KEY, amount integer)")
        self.configure(entities={"Tickets": {"table": "tickets"}, "Salaries": {"table": "salaries"}})

    def client(self, token=TOKEN, replica=0):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        url = self.daemons[replica].url
        client = httpx2.Client(base_url=url, headers=headers, timeout=60, trust_env=False, verify=False)
        return self.closing.enter_context(client)

    def owner(self):
        """A new user's name and id."""
        name = unique("user")
        return name, str(
            self.sql("INSERT INTO app_user (name) VALUES (:name) RETURNING id", name=name)[0]["id"]
        )

    def token(self, owner=None, agent="triage"):
        with closing(Store(self.url)) as store:
            return tokens.mint(load_settings(self.file), store, agent, owner)[0]

    def wakes_of(self, routine_id, count=1):
        def arrived():
            wakes = [wake for wake in self.receiver.wakes if wake["routine"]["id"] == routine_id]
            return len(wakes) >= count and wakes

        return eventually(arrived)

    def run(self, run_id):
        return next(run for run in self.runs() if run["id"] == run_id)

    def close(self):
        self.closing.close()
        super().close()


def unique(word):
    return f"{word}-{uuid.uuid4().hex[:8]}"


@contextmanager
def service_on(kind, request):
    """An installation on "sqlite" or "postgres" that outlives one test. No daemon is started yet."""
    folder = request.getfixturevalue("tmp_path_factory").mktemp("service")
    with ExitStack() as stack:
        if kind == "sqlite":
            url = (
                f"sqlite:///{shutil.copy(request.getfixturevalue('sqlite_template'), folder / 'wakegate.db')}"
            )
        else:
            postgres = request.getfixturevalue("postgres")
            url = postgres.create_database(template=request.getfixturevalue("pg_template"))
            stack.callback(postgres.drop_database, url)
        yield stack.enter_context(closing(Service(folder, url, stack.enter_context(Receiver()))))
