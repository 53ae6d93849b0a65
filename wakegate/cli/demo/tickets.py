"""The demo's ticket queue: its table, its routine, and what happens to it."""

import json
import random
import sqlite3
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

Event = tuple[str, str]
"""What happens, in words and in SQL."""

_TABLE = """
CREATE TABLE tickets (id integer PRIMARY KEY, subject text, priority text, status text DEFAULT 'open',
                      updated_at text DEFAULT CURRENT_TIMESTAMP);
INSERT INTO tickets VALUES (1, 'Invoice has the old address', 'low', 'open', '2020-01-01 09:00:00');
"""
_PROMPT = "Should the engineer on call be woken for these support tickets? Only an outage is worth it."


def _arrives(subject: str, priority: str) -> Event:
    words = f'new {priority} ticket: "{subject}"'
    return words, f"INSERT INTO tickets (subject, priority) VALUES ('{subject}', '{priority}')"


def script(*, with_model: bool) -> dict[int, Event]:
    """The events, by the number of the check that they follow."""
    events = {
        2: _arrives("Typo on the pricing page", "low"),
        4: _arrives("Checkout fails for every customer", "urgent"),
        7: ("ticket 1 is closed, and leaves the filter", "UPDATE tickets SET status = 'closed' WHERE id = 1"),
        9: ("an UPDATE rewrites every row with the same values", "UPDATE tickets SET status = status"),
        11: (
            'an urgent ticket arrives dated 2020, behind any timestamp cursor: "Nobody can log in"',
            "INSERT INTO tickets VALUES (9, 'Nobody can log in', 'urgent', 'open', '2020-01-01 09:00:00')",
        ),
    }
    return events | ({12: _arrives("Thank you, all is well now", "urgent")} if with_model else {})


def ordinary_day() -> Iterator[Event | None]:
    """What follows the script while the console is open: mostly nothing."""
    dice = random.Random(1)
    for number in count(1):
        roll = dice.random()
        priority = "urgent" if roll < 0.04 else "low"
        yield _arrives(f"Request {number}", priority) if roll < 0.2 else None


def create(folder: Path) -> tuple[sqlite3.Connection, dict[str, Any]]:
    """The queue's own database, and the settings that name it and the agent."""
    queue = sqlite3.connect(folder / "tickets.db", isolation_level=None)
    queue.executescript("PRAGMA journal_mode = WAL;" + _TABLE)
    return queue, {
        "database_url": f"sqlite:///{folder / 'wakegate.db'}",
        "sources": {"helpdesk": {"url": f"sqlite:///{folder / 'tickets.db'}"}},
        "entities": {"Tickets": {"table": "tickets", "source": "helpdesk"}},
        "agents": {
            "triage": {
                "kind": "command",
                "argv": [sys.executable, "-I", str(Path(__file__).with_name("agent.py"))],
            }
        },
    }


def add_routine(store: sqlite3.Connection, *, with_model: bool) -> None:
    """In plain SQL, as an operator would."""
    gate: dict[str, Any] = {
        "skipIfUnchanged": True,
        "tier1Expression": "deltas.tickets.sampleRecords.some(t => t.priority === 'urgent')",
    }
    if with_model:
        store.execute("INSERT INTO prompt (name, template) VALUES ('worth a page', ?)", (_PROMPT,))
        gate["tier2Decision"] = {"question": "Is the product down for customers?", "wakeIfAtLeast": 50}
        gate["tier3WakePromptId"] = "worth a page"
    config = {
        "watchedEntities": [{"entityName": "Tickets", "alias": "tickets", "extraFilter": "status = 'open'"}],
        "wakeGate": gate,
        "resumeState": {"escalated": []},
    }
    store.execute(
        "INSERT INTO user_routine (name, cron_expression, target_id, wake_configuration) VALUES (?, ?, ?, ?)",
        ("urgent tickets", "* * * * * *", "triage", json.dumps(config)),
    )
