"""A dry run that asks the models once, however often its request is repeated."""

import re
import secrets
from collections.abc import Callable
from datetime import timedelta
from typing import Literal

from wakegate.engine.app import App
from wakegate.model.errors import Invalid
from wakegate.operations.explain import Explanation
from wakegate.store import dry_runs

_PATIENCE = timedelta(minutes=15)


def new_ticket() -> str:
    return secrets.token_hex(16)


def ask_once(app: App, subject: str, ticket: str, ask: Callable[[], Explanation]) -> None:
    """The subject is a routine's id, or the digest of a draft."""
    name = _name(subject, ticket)
    with app.store.begin() as tx:
        if not dry_runs.claim(tx, name):
            return
    try:
        found = ask()
    except Exception:
        with app.store.begin() as tx:
            dry_runs.release(tx, name)
        raise
    # Without the rows, which would outlast their retention here.
    steps = [each.model_copy(update={"values": []}) for each in found.steps]
    kept = found.model_copy(update={"steps": steps, "context": None, "checks": [], "checks_with_changes": []})
    with app.store.begin() as tx:
        dry_runs.save(tx, name, kept.model_dump_json())


def answer_to(app: App, subject: str, ticket: str) -> Explanation | Literal["waiting", "gone"]:
    with app.store.read() as tx:
        text = dry_runs.answer_of(tx, _name(subject, ticket), _PATIENCE)
    return Explanation.model_validate_json(text) if text else "gone" if text is None else "waiting"


def _name(subject: str, ticket: str) -> str:
    if not re.fullmatch("[0-9a-f]{32}", ticket):
        raise Invalid("this is no ticket of a dry run: open the dry run again")
    return f"{subject} {ticket}"
