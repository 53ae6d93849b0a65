"""From the name or id that someone typed to the row."""

from wakegate.daemon.parts import Parts
from wakegate.routine.errors import Conflict, NotFound, did_you_mean
from wakegate.store import history, listing, owners
from wakegate.store.database import Tx
from wakegate.store.dialect import storable
from wakegate.store.history import Record
from wakegate.store.listing import Scope
from wakegate.store.owners import User
from wakegate.store.routines import Row


def find(parts: Parts, reference: str, *, scope: Scope | None = None) -> Row:
    with parts.store.read() as tx:
        return routine_in(tx, reference, scope)


def routine_in(tx: Tx, reference: str, scope: Scope | None = None) -> Row:
    if row := listing.find(tx, reference, scope):
        return row
    shown = storable(reference, 255)
    hint = did_you_mean(shown, listing.names_near(tx, shown, scope))
    raise NotFound(f'no routine has the name or id "{shown}"{hint}')


def run_in(tx: Tx, reference: str, scope: Scope | None = None) -> Record:
    """By its id, or by the first 8 or more characters of that."""
    found = history.runs_named(tx, reference, scope)
    if not found:
        raise NotFound(f'there is no run "{storable(reference, 80)}"')
    if found[1:]:
        raise Conflict(f'the ids of several runs begin with "{reference}": give more of it')
    return found[0]


def owner_in(tx: Tx, reference: str) -> User:
    if user := owners.find(tx, reference):
        return user
    shown = storable(reference, 255)
    hint = did_you_mean(shown, (each.name for each in owners.every(tx)))
    raise NotFound(f'no user has the name or id "{shown}"{hint}')
