"""What models said in dry runs, kept so that showing it again costs nothing, on any replica."""

from datetime import timedelta

import sqlalchemy as sa

from wakegate.store.database import Tx
from wakegate.store.dialect import TIME
from wakegate.store.tables import TEXT, table

paid_dry_run = table("paid_dry_run", {TEXT: "id answer", TIME: "created_at"})
d = paid_dry_run.c

KEPT_FOR = timedelta(days=1)


def claim(tx: Tx, ticket: str) -> bool:
    """False if it was claimed before. It also prunes the table, which grows in no other way."""
    tx.run(sa.delete(paid_dry_run).where(d.created_at < tx.now - KEPT_FOR))
    new = tx.dialect.insert(paid_dry_run).values(id=ticket).on_conflict_do_nothing()
    return tx.run(new.returning(d.id)).first() is not None


def release(tx: Tx, ticket: str) -> None:
    tx.run(sa.delete(paid_dry_run).where(d.id == ticket))


def save(tx: Tx, ticket: str, answer: str) -> None:
    tx.run(sa.update(paid_dry_run).where(d.id == ticket).values(answer=answer))


def answer_of(tx: Tx, ticket: str, patience: timedelta) -> str | None:
    """Empty while the models are being asked, and None if there will be none."""
    found = tx.run(sa.select(d.answer, d.created_at).where(d.id == ticket)).first()
    if not found or found.created_at < tx.now - (KEPT_FOR if found.answer else patience):
        return None
    return str(found.answer or "")
