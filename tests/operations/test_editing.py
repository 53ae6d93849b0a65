import json

import pytest

from wakegate.daemon.parts import Parts
from wakegate.operations import control, detail, editing, explaining, history, listing, pausing
from wakegate.operations.definition import Definition
from wakegate.routine.errors import Conflict, Invalid, NotFound
from wakegate.settings.load import load_settings
from wakegate.store.listing import Scope


@pytest.fixture
def parts(install, store):
    return Parts(load_settings(install.file), store)


def definition(state=None, **more):
    config = {"wakeGate": {"skipIfUnchanged": True}} | ({"resumeState": state} if state else {})
    return Definition.read({"name": "r", "targetId": "triage", "wakeConfiguration": config} | more)


def save(parts, given, version=None):
    return editing.save(parts, given, actor="me", reference="r", version=version)


def agent_saves(install, state):
    config = install.routine("r")["wake_configuration"] | {"resumeState": state}
    install.sql(f"UPDATE user_routine SET wake_configuration = '{json.dumps(config)}'")


def test_a_newer_edit_is_not_overwritten(parts):
    first = editing.save(parts, definition(), actor="me")
    second = save(parts, definition(description="mine"), first.version)
    assert second.version == detail.show(parts, "r").version
    with pytest.raises(Conflict, match="edited after"):
        save(parts, definition(description="stale"), first.version)


def test_state_that_an_agent_saved_meanwhile_is_kept_and_is_no_conflict(parts, install):
    opened = editing.save(parts, definition({"n": 1}), actor="me")
    agent_saves(install, {"n": 2})
    save(parts, definition({"n": 1}, description="edited"), opened.version)
    assert detail.show(parts, "r").resume_state == {"n": 2}
    save(parts, definition())
    assert detail.show(parts, "r").resume_state == {"n": 2}


def test_state_can_be_edited_unless_the_agent_has_moved_on(parts, install):
    opened = editing.save(parts, definition({"n": 1}), actor="me")
    edited = save(parts, definition({"n": 0}), opened.version)
    assert detail.show(parts, "r").resume_state == {"n": 0}
    agent_saves(install, {"n": 2})
    with pytest.raises(Conflict, match="newer state"):
        save(parts, definition({"n": 7}), edited.version)


def test_what_could_not_run_or_is_taken_is_not_saved(parts):
    with pytest.raises(Invalid, match="cron expression"):
        editing.save(parts, definition(cron="61 * * * *"), actor="me")
    editing.save(parts, definition(), actor="me")
    with pytest.raises(Conflict, match="has that name"):
        editing.save(parts, definition(), actor="me")


def test_a_scope_hides_other_agents_and_other_owners(parts, install):
    owner = str(install.sql("INSERT INTO app_user (name) VALUES ('ops') RETURNING id")[0]["id"])
    install.add("secret mine", target_id="Triage", user_id=owner)
    hidden = [
        install.add("secret 1"),
        install.add("secret 2", target_id="other", user_id=owner),
        install.add("secret 3", target_type="Action", user_id=owner),
    ]
    scope = Scope("triage", owner)
    for given, names in ((scope, ["secret mine"]), (Scope("triage"), ["secret 1"])):
        found = listing.list_routines(parts, scope=given)
        assert ([each.name for each in found.items], found.total) == (names, 1)
    for operation in (detail.show, explaining.explain, control.wake, control.signal, history.list_runs):
        for reference in (*hidden, "secret 1", "secret 4"):
            with pytest.raises(NotFound) as refusal:
                operation(parts, reference, scope=scope)
            assert 'mean "secret 1' not in str(refusal.value) and 'mean "secret 2' not in str(refusal.value)
    assert pausing.pause(parts, everything=True, actor="me", scope=scope).changed == 1
