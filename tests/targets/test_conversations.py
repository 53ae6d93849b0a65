from uuid import uuid4

import pytest
import sqlalchemy as sa

from wakegate.store import conversations
from wakegate.store.tables import user_routine, user_routine_run

ROUTINE, RUN = str(uuid4()), str(uuid4())


@pytest.fixture
def tx(store):
    run = {"target_type": "Agent", "target": "agent:it", "cause": "manual", "envelope": "{}", "basis": "{}"}
    run |= {"status": "Running", "attempt": 2}
    with store.begin() as tx:
        tx.conn.execute(
            sa.insert(user_routine).values(id=ROUTINE, name="r", target_type="Agent", target_id="it")
        )
        tx.conn.execute(sa.insert(user_routine_run).values(id=RUN, routine_id=ROUTINE, **run))
        yield tx


def test_an_attempt_that_was_overtaken_saves_nothing(tx):
    assert conversations.save(tx, ROUTINE, "it", None, "old", run_id=RUN, attempt=2)
    assert conversations.save(tx, ROUTINE, "it", None, "new", run_id=RUN, attempt=2)
    assert not conversations.save(tx, ROUTINE, "it", None, "late", run_id=RUN, attempt=1)
    assert conversations.load(tx, ROUTINE, "It", None) == "new"
    assert conversations.load(tx, ROUTINE, "it", str(uuid4())) is None


def test_only_orphans_are_pruned(tx):
    for routine_id in (ROUTINE, str(uuid4())):
        conversations.save(tx, routine_id, "it", None, "text", run_id=RUN, attempt=2)
    assert conversations.prune_orphans(tx) == 1
    assert conversations.load(tx, ROUTINE, "it", None) == "text"
