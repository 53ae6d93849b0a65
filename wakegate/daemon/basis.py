"""What a wake was decided on. It is kept with the run, whose end needs it."""

import hashlib
import json
from datetime import datetime
from typing import Any

from pydantic import BaseModel

from wakegate.routine.config import read_object
from wakegate.routine.reply import CONFIG_KEYS
from wakegate.store.routines import Row


class Basis(BaseModel):
    mark: Any = None
    """The changes that success uses up."""
    signal_ids: list[int] = []
    on_schedule: bool = True
    is_asked_for: bool = False
    """It carries signals, or changes that `onChange` reacts to. Should it fail, they ask again."""
    next_run_at: datetime | None = None
    wake_at: datetime | None = None
    digests: dict[str, str] = {}
    """Of what a reply may change, to tell whether an operator has edited it since."""


def digests(row: Row) -> dict[str, str]:
    config = read_object("wake_configuration", row.wake_configuration)
    found = {key: _digest(json.dumps(config[key], sort_keys=True)) for key in CONFIG_KEYS if key in config}
    return found | {"schedule": schedule_digest(row)}


def schedule_digest(row: Row) -> str:
    return _digest(f"{row.schedule_mode} {row.cron_expression} {row.start_at and row.start_at.timestamp()}")


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
