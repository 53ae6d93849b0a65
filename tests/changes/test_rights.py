"""A routine learns nothing that its owner's role cannot select."""

import uuid

import pytest

from tests.changes.bench import QUIET
from wakegate.changes.source import SourceError
from wakegate.model.errors import Invalid
from wakegate.model.routine import Owner


@pytest.fixture
def role(pg):
    """It sees the tickets of the user whose id is their owner_id, without their amounts."""
    name = f"Staff {uuid.uuid4().hex[:8]}"
    pg.with_tickets().sql(f"""CREATE ROLE "{name}"; ALTER TABLE tickets ENABLE ROW LEVEL SECURITY;
        GRANT SELECT (id, owner_id, status, subject) ON tickets TO "{name}";
        CREATE POLICY own ON tickets USING (owner_id::text = current_setting('wakegate.user_id'))""")
    return name


def test_w12_a_hidden_row_leaves_no_trace(pg, role):
    ann, bob = (
        pg.watch(owner=Owner("1", "ann", db_role=role)),
        pg.watch(owner=Owner("2", "bob", db_role=role)),
    )
    for statement in (
        "INSERT INTO tickets (id, owner_id) VALUES (10, 2)",
        "UPDATE tickets SET subject = 'x' WHERE id = 10",
        "DELETE FROM tickets WHERE id = 10",
    ):
        pg.sql(statement)
        assert pg.tracker.scan([ann.id, bob.id]).unread == {bob.id}
        delta = pg.check(ann)
        assert (delta.changed_count, delta.pending_count, delta.total_matching_count) == (0, 0, 1)
        assert pg.check(bob).changed_count == 1


def test_a_column_that_is_not_granted_is_not_watched_shown_or_filtered_on(pg, role):
    owner = Owner("1", "ann", db_role=role)
    routine = pg.watch(owner=owner)
    pg.sql("UPDATE tickets SET amount = 7, updated_at = now()")
    assert pg.changed(routine) == QUIET
    pg.sql("UPDATE tickets SET subject = 'x'")
    delta = pg.check(routine)
    assert delta.sample_records == [{"id": 1, "owner_id": 1, "status": "open", "subject": "x"}]
    assert delta.max_updated_at is None
    assert [each.name for each in pg.tracker.describe("tickets", owner).columns] == list(
        delta.sample_records[0]
    )
    with pytest.raises(Invalid, match="no visible column"):
        pg.tracker.try_watches(pg.draft(owner=owner, extraFilter="amount > 5"))


def test_a_new_policy_is_seen_without_a_write(pg, role):
    routine = pg.watch(owner=Owner("1", "ann", db_role=role))
    pg.sql("CREATE POLICY shared ON tickets USING (id = 3)")
    assert pg.changed(routine) == ([3], [])


def test_a_new_owner_is_not_shown_the_old_ones_changes(pg, role):
    routine = pg.watch(owner=Owner("1", "ann", db_role=role))
    pg.sql("UPDATE tickets SET subject = 'private' WHERE id = 1")
    pg.tracker.scan([routine.id])
    delta = pg.check(pg.edit(routine, owner=Owner("2", "bob", db_role=role)))
    assert (delta.changed_count, delta.pending_keys) == (0, [])


def test_an_error_under_a_role_quotes_no_value(pg, role):
    routine = pg.watch(owner=Owner("1", "ann", db_role=role), extraFilter="CAST(subject AS integer) > 0")
    pg.sql("UPDATE tickets SET subject = 'secret'")
    with pytest.raises(SourceError, match="22P02") as raised:
        pg.look(routine)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("name", ["nobody here", "none"])
def test_a_role_that_cannot_be_taken_holds_the_routine(pg, name):
    routine = pg.with_tickets().draft(owner=Owner("1", "ann", db_role=name))
    error = pg.save(routine)[routine.id]
    assert isinstance(error, Invalid) and "db_role" in str(error)


def test_a_revoked_grant_holds_the_routine_and_loses_nothing(pg, role):
    routine = pg.watch(owner=Owner("1", "ann", db_role=role))
    pg.sql(f'REVOKE ALL ON tickets FROM "{role}"', "DELETE FROM tickets")
    assert routine.id in pg.tracker.scan([routine.id]).failed
    pg.sql(f'GRANT SELECT (id, owner_id, status, subject) ON tickets TO "{role}"')
    assert pg.changed(routine) == ([], [1])


@pytest.mark.parametrize("database", ["sqlite", "mariadb"])
def test_a_source_without_roles_holds_an_owner_who_has_one(empty):
    with pytest.raises(Invalid, match="only PostgreSQL can enforce"):
        empty.with_tickets().tracker.validate(empty.draft(owner=Owner("1", "ann", db_role="staff")))


def test_a_column_revoked_since_the_scan_is_not_shown(pg, role):
    routine = pg.watch(owner=Owner("1", "ann", db_role=role), watchColumns=["status"])
    pg.sql("UPDATE tickets SET status = 'done', subject = 'secret'")
    assert pg.look(routine).deltas["t"].sample_records[0]["subject"] == "secret"
    pg.sql(f'REVOKE SELECT (subject) ON tickets FROM "{role}"')
    assert pg.check(routine).sample_records == [{"id": 1, "owner_id": 1, "status": "done"}]


def crowd(pg, role):
    """Enough owners for one pass over the table to stand in for their queries, and one of them."""
    routines = [pg.draft(owner=Owner(str(n), str(n), db_role=role)) for n in range(1, 61)]
    assert pg.save(*routines) == {}
    ids = [each.id for each in routines]
    return lambda: {ids.index(each) + 1 for each in pg.tracker.scan(ids).changed}


@pytest.mark.parametrize(
    ("setup", "change", "expected"),
    [
        ("SELECT 1", "UPDATE tickets SET subject = 'x' WHERE id = 2", {2}),
        ("SELECT 1", "ALTER POLICY own ON tickets USING (owner_id::text = '-' OR id = 99)", {1, 2, 3}),
        ("SELECT 1", "ALTER TABLE tickets DISABLE ROW LEVEL SECURITY", {*range(1, 61)}),
        (
            'CREATE ROLE "{role} lead"; CREATE POLICY lead ON tickets TO "{role} lead" USING (id = 1)',
            'GRANT "{role} lead" TO "{role}"',
            {*range(2, 61)},
        ),
        (
            "CREATE TABLE shares (id int); GRANT SELECT ON shares TO PUBLIC;"
            "CREATE POLICY shared ON tickets USING (id IN (SELECT id FROM shares))",
            "INSERT INTO shares VALUES (1)",
            {*range(2, 61)},
        ),
        (
            "CREATE FUNCTION is_open() RETURNS bool IMMUTABLE LANGUAGE sql AS 'SELECT false';"
            "CREATE POLICY opened ON tickets USING (id = 1 AND is_open())",
            "CREATE OR REPLACE FUNCTION is_open() RETURNS bool IMMUTABLE LANGUAGE sql AS 'SELECT true'",
            {*range(2, 61)},
        ),
    ],
)
def test_a_crowd_of_owners_misses_nothing_that_changes_what_they_see(pg, role, setup, change, expected):
    pg.sql(setup.format(role=role), f'GRANT SELECT ON tickets TO "{role}"')
    changed = crowd(pg, role)
    assert changed() == changed() == set()
    pg.sql(change.format(role=role))
    assert changed() == expected
