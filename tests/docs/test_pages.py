import re
import sqlite3
import tomllib
from contextlib import closing

import pytest

from tests.docs.pages import PAGES, ROOT, examples
from wakegate.model.config import read_configuration
from wakegate.settings.load import load_settings
from wakegate.settings.root import Settings

TICKETS = "CREATE TABLE tickets (id integer PRIMARY KEY, subject text, status text, priority text)"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in (ROOT / "docs").glob("*.md")}


@pytest.mark.parametrize("page", ["routines", "changes", "keys", "models"])
def test_the_wake_configurations_are_valid(page):
    blocks = examples(f"docs/{page}.md", "json")
    texts = [each for block in blocks for each in re.split(r'\n(?=\{")', block) if "wakeGate" in each]
    assert texts and all(read_configuration(text).wake_gate.model_fields_set for text in texts)


@pytest.mark.parametrize("page", ["changes", "capture", "entities", "settings"])
def test_the_entities_are_valid(page):
    assert Settings.model_validate(tomllib.loads("\n".join(examples(f"docs/{page}.md", "toml")))).entities


def test_the_example_settings_load():
    assert load_settings(ROOT / "config/wakegate.toml").agents


def test_the_routine_and_the_signal_of_the_reference_wake_the_agent(pg_install):
    pg_install.sql(TICKETS)
    pg_install.configure(entities={"Support Tickets": {"table": "tickets"}})
    for statement in examples("docs/routines.md", "sql"):
        pg_install.sql(statement)
    pg_install.command("run", "--once")
    [wake] = pg_install.receiver.wakes
    assert wake["signals"][0]["payload"] == {"build": 812}


def test_the_table_routine_of_the_readme_wakes_only_for_an_urgent_open_ticket(pg_install):
    with closing(sqlite3.connect(pg_install.folder / "app.db", autocommit=True)) as app:
        app.execute(TICKETS)
        pg_install.configure(**tomllib.loads(examples("README.md", "toml")[1]))
        (pg_install.folder / "routines.yaml").write_text(examples("README.md", "yaml")[1])
        pg_install.command("apply", "routines.yaml")
        assert "would skip at tier 0" in pg_install.command("explain", "urgent tickets").stdout
        app.execute("INSERT INTO tickets VALUES (1, 'Typo', 'open', 'low'), (2, 'Old', 'closed', 'urgent')")
        assert "would skip at tier 1" in pg_install.command("explain", "urgent tickets").stdout
        app.execute("INSERT INTO tickets VALUES (3, 'Down', 'open', 'urgent')")
    pg_install.command("run", "--once")
    [wake] = pg_install.receiver.wakes
    assert wake["deltas"]["Tickets"]["sampleKeys"] == [3, 1]
