"""Tokens: an agent's, which is bound to one owner or to none, and an operator's, which bears a name."""

import hashlib
import secrets
from datetime import datetime

from wakegate.model.errors import Invalid, NotFound, UnknownName
from wakegate.operations.lookup import owner_in
from wakegate.operations.results import Page, Result
from wakegate.settings.root import Settings, named
from wakegate.store import tokens
from wakegate.store.database import Store
from wakegate.store.dialect import storable
from wakegate.store.routines import Scope
from wakegate.store.tokens import Operator, Token

PREFIX = "wg_"
OPERATOR_PREFIX = "wgo_"


class TokenLine(Result):
    id: str
    agent: str | None = None
    owner: str | None = None
    operator: str | None = None
    description: str | None
    created_at: datetime
    fault: str | None = None
    """Why it does not work at present."""


def mint(
    settings: Settings, store: Store, agent: str, owner: str | None, description: str | None = None
) -> tuple[str, TokenLine]:
    """The secret, which cannot be had again, and its record."""
    scope, secret = scope_named(settings, store, agent, owner), PREFIX + secrets.token_urlsafe(32)
    with store.begin() as tx:
        note = description and storable(description)
        token = tokens.add(tx, _digest(secret.encode()), scope.agent, scope.owner_id, note)
    return secret, _line(settings, token)


def mint_operator(store: Store, name: str, description: str | None = None) -> tuple[str, TokenLine]:
    """It can do all that `api_token` can, and its edits bear the name."""
    if not (0 < len(name := name.strip()) <= 100 and name.isprintable()):
        raise Invalid("an operator's name is 1 to 100 printable characters")
    secret = OPERATOR_PREFIX + secrets.token_urlsafe(32)
    with store.begin() as tx:
        added = tokens.add_operator(tx, _digest(secret.encode()), name, description and storable(description))
    return secret, _operator_line(added)


def every(settings: Settings, store: Store) -> Page[TokenLine]:
    with store.read() as tx:
        lines = [
            *(_line(settings, each) for each in tokens.every(tx)),
            *map(_operator_line, tokens.operators(tx)),
        ]
    return Page[TokenLine](items=lines, next=None)


def revoke(store: Store, token_id: str) -> None:
    with store.begin() as tx:
        if not tokens.remove(tx, storable(token_id.strip().lower())):
            # Not repeated here, since it may be the secret itself.
            raise NotFound("no token has that id: `wakegate token list` gives the ids")


def recognise(settings: Settings, store: Store, secret: bytes) -> Scope | None:
    """Whose token it is, if it works. The time that a search by digest takes tells nothing of a secret."""
    if not secret.startswith(PREFIX.encode()):
        return None
    with store.read() as tx:
        token = tokens.find(tx, _digest(secret))
    return Scope(token.agent, token.user_id) if token and not _fault(settings, token) else None


def recognise_operator(store: Store, secret: bytes) -> Operator | None:
    if not secret.startswith(OPERATOR_PREFIX.encode()):
        return None
    with store.read() as tx:
        return tokens.find_operator(tx, _digest(secret))


def _fault(settings: Settings, token: Token) -> str | None:
    if token.user_id and not token.owner_is_active:
        return "its owner is inactive"
    try:
        named("agent", settings.agents, token.agent)
    except UnknownName:
        return "its agent is not in the settings"
    return None


def scope_named(settings: Settings, store: Store, agent: str, owner: str | None) -> Scope:
    """`owner` is a user's name or id."""
    name, _ = named("agent", settings.agents, agent)
    if owner is None:
        return Scope(name, None)
    with store.read() as tx:
        return Scope(name, owner_in(tx, owner).id)


def _line(settings: Settings, token: Token) -> TokenLine:
    return TokenLine.model_validate(
        token._asdict() | {"owner": token.owner_name, "fault": _fault(settings, token)}
    )


def _operator_line(token: Operator) -> TokenLine:
    return TokenLine.model_validate(token._asdict() | {"operator": token.name})


def _digest(secret: bytes) -> str:
    # 256 random bits cannot be guessed, so a slow hash would add nothing.
    return hashlib.sha256(secret).hexdigest()
