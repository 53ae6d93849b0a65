"""Agents' and operators' tokens, and sessions that were signed out. Only a digest of each is kept."""

from datetime import datetime, timedelta
from hashlib import sha256
from typing import NamedTuple

import sqlalchemy as sa

from wakegate.store.database import Tx
from wakegate.store.dialect import ID, TIME
from wakegate.store.tables import TEXT, app_user, table

agent_token = table("agent_token", {ID: "id user_id", TEXT: "digest agent description", TIME: "created_at"})
t = agent_token.c


class Token(NamedTuple):
    id: str
    agent: str
    user_id: str | None
    description: str | None
    created_at: datetime
    owner_name: str | None
    owner_is_active: bool | None


_TOKENS = sa.select(
    t.id, t.agent, t.user_id, t.description, t.created_at, app_user.c.name, app_user.c.is_active
).outerjoin_from(agent_token, app_user, t.user_id == app_user.c.id)
_BY_DIGEST = _TOKENS.where(t.digest == sa.bindparam("wanted"))


def add(tx: Tx, digest: str, agent: str, user_id: str | None, description: str | None) -> Token:
    tx.run(
        sa.insert(agent_token).values(digest=digest, agent=agent, user_id=user_id, description=description)
    )
    return Token._make(tx.run(_BY_DIGEST, wanted=digest).one())


def find(tx: Tx, digest: str) -> Token | None:
    found = tx.run(_BY_DIGEST, wanted=digest).first()
    return Token._make(found) if found else None


def every(tx: Tx) -> list[Token]:
    return list(map(Token._make, tx.run(_TOKENS.order_by(t.created_at, t.id))))


def remove(tx: Tx, token_id: str) -> bool:
    """Of either kind."""
    return any(
        tx.run(sa.delete(each).where(sa.cast(each.c.id, TEXT) == token_id)).rowcount
        for each in (agent_token, operator_token)
    )


operator_token = table("operator_token", {ID: "id", TEXT: "digest name description", TIME: "created_at"})
o = operator_token.c


class Operator(NamedTuple):
    id: str
    """Of the token."""
    name: str
    description: str | None
    created_at: datetime


_OPERATORS = sa.select(*(o[name] for name in Operator._fields))


def add_operator(tx: Tx, digest: str, name: str, description: str | None) -> Operator:
    new = sa.insert(operator_token).values(digest=digest, name=name, description=description)
    return Operator._make(tx.run(new.returning(*_OPERATORS.selected_columns)).one())


def find_operator(tx: Tx, digest: str) -> Operator | None:
    found = tx.run(_OPERATORS.where(o.digest == digest)).first()
    return Operator._make(found) if found else None


def operator_name(tx: Tx, token_id: str) -> str | None:
    return tx.run(sa.select(o.name).where(tx.dialect.has_id(o.id, token_id))).scalar()


def operators(tx: Tx) -> list[Operator]:
    return list(map(Operator._make, tx.run(_OPERATORS.order_by(o.created_at, o.id))))


signed_out_session = table("signed_out_session", {TEXT: "digest", TIME: "keep_until"})
s = signed_out_session.c


def sign_out(tx: Tx, key: str, keep: timedelta) -> None:
    """It also prunes the table, which grows in no other way."""
    tx.run(sa.delete(signed_out_session).where(s.keep_until < tx.now))
    row = tx.dialect.insert(signed_out_session).values(digest=_digest(key), keep_until=tx.now + keep)
    tx.run(row.on_conflict_do_nothing())


def is_signed_out(tx: Tx, key: str) -> bool:
    return tx.run(sa.select(s.digest).where(s.digest == _digest(key))).first() is not None


def _digest(key: str) -> str:
    return sha256(key.encode()).hexdigest()
