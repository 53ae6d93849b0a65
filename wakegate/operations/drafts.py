"""From a definition to the row that it would be, and whether that could run."""

import hashlib
import json
import uuid
from datetime import datetime
from typing import Any

from wakegate.daemon.admission import admit
from wakegate.daemon.parts import Parts
from wakegate.daemon.replies import storable_json
from wakegate.operations.definition import Definition, parsed
from wakegate.routine.errors import Invalid
from wakegate.store import edits
from wakegate.store.owners import User
from wakegate.store.routines import Row
from wakegate.watch.errors import SourceError

STATE = ("resumeState", "wakeReason")
"""The keys of the wake configuration that an agent saves as it works."""
_JSON = ("starting_payload", "wake_configuration")


def row_of(definition: Definition, owner: User | None, stored: Row | None, now: datetime) -> Row:
    values = {name: getattr(definition, name) for name in edits.DEFINITION if name != "user_id"}
    for name in _JSON:
        try:
            values[name] = None if values[name] is None else storable_json(values[name])
        except Invalid as error:
            raise Invalid(f"{name}: {error}") from None
    row = stored or Row(str(uuid.uuid4()), "", "", created_at=now, saved_at=now)
    values |= {"status": definition.status or row.status}
    values |= {"notify_channels": ", ".join(definition.notify_channels) or None}
    values |= {f"owner_{name}": owner and getattr(owner, name) for name in User._fields[1:]}
    return row._replace(**values, user_id=owner.id if owner else None)


def examine(parts: Parts, row: Row, now: datetime) -> str | None:
    """Raises Invalid unless the row could run. Returns a warning if its sources could not be asked."""
    routine = admit(parts, row, now)
    try:
        if routine.config.watched_entities:
            parts.tracker.screen(routine)
    except SourceError as error:
        return f"its watches could not be checked: {error}"
    return None


def state_of(row: Row) -> dict[str, Any]:
    config = parsed(row.wake_configuration)
    return {key: config[key] for key in STATE if key in config} if isinstance(config, dict) else {}


def with_state(row: Row, state: dict[str, Any]) -> Row:
    """The row with this state in place of its own."""
    config = parsed(row.wake_configuration)
    if not isinstance(config, dict | None) or canonical(state) == canonical(state_of(row)):
        return row
    rest = {key: value for key, value in (config or {}).items() if key not in STATE}
    return row._replace(wake_configuration=storable_json(rest | state))


def version_of(row: Row) -> str:
    """Of the definition and of the state apart, so that a change of one is no conflict for the other."""
    stateless = Definition.of(with_state(row, {})).model_dump(mode="json", exclude={"owner"})
    stateless["wakeConfiguration"] = stateless["wakeConfiguration"] or None
    return f"{digest([stateless, row.user_id])}.{digest(state_of(row))}"


def digest(value: Any) -> str:
    return hashlib.blake2b(canonical(value).encode(), digest_size=8).hexdigest()


def canonical(value: Any) -> str:
    """To compare by: in Python 1 equals true, and PostgreSQL reorders keys."""
    return json.dumps(value, sort_keys=True, default=str)
