"""Errors that are not wakegate's own fault, in one line that holds no secret."""

import sqlalchemy.exc

from wakegate.routine.errors import Invalid
from wakegate.store.database import STORE_DOWN, cause_of
from wakegate.watch.errors import SourceError


def in_words(error: Exception) -> str | None:
    """None for a fault in wakegate, which deserves its traceback."""
    if isinstance(error, Invalid | SourceError):
        return str(error)
    if isinstance(error, STORE_DOWN):
        return f"the store (database_url) cannot be used: {cause_of(error)}"
    if isinstance(error, sqlalchemy.exc.DBAPIError):
        return f"the store (database_url) refused: {cause_of(error)}"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return None
