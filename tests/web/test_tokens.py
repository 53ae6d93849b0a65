"""What each token can reach."""

import json
import signal
from contextlib import closing
from types import SimpleNamespace

import httpx2
import pytest
from fastapi.testclient import TestClient

from tests.support.api import unique
from tests.support.daemon import TOKEN
from tests.support.waiting import eventually
from wakegate.engine.app import App
from wakegate.settings.load import load_settings
from wakegate.store.database import Store
from wakegate.web.app import create_app

JOB = {"workstreamKey": "job", "cron": "@yearly"}


def routes(service):
    paths = service.client().get("/v1/openapi.json").json()["paths"]
    return [(method.upper(), path) for path, methods in paths.items() for method in methods]


def query_of(path):
    return {"row": 1} if path.endswith("/story") else None


def woken(service, client, **keys):
    """The answer to scheduling a routine, and the id of a run of it that has ended."""
    answer = client.post("/v1/wakes", json=JOB | {"wakeInMinutes": 0} | keys).json()
    run_id = service.wakes_of(answer["routineId"])[0]["wakeId"]
    eventually(lambda: service.run(run_id)["completed_at"])
    return answer, run_id


def test_no_route_answers_without_a_token(service):
    for token in (None, "wrong", "wg_wrong", TOKEN[:-1]):
        client = service.client(token)
        for method, path in (*routes(service), ("GET", "/v1/openapi.json"), ("POST", "/mcp")):
            answer = client.request(method, path)
            assert (answer.status_code, answer.headers["WWW-Authenticate"]) == (401, "Bearer"), path


@pytest.mark.parametrize("stranger", ["another owner", "no owner", "another agent"])
def test_a_token_neither_sees_nor_changes_the_routines_of_others(service, stranger):
    owner, _ = service.owner()
    secret, key = unique("secret"), unique("key")
    theirs, run_id = woken(
        service, service.client(service.token(owner)), workstreamKey=key, wakeReason=secret
    )
    before = service.routine(theirs["name"])
    bound = {"another owner": [service.owner()[0]], "no owner": [None], "another agent": [owner, "later"]}
    client = service.client(service.token(*bound[stranger]))
    for method, path in routes(service):
        for routine in (theirs["routineId"], theirs["name"].replace("/", "%2F")[:-1]):
            url = path.format(routine=routine, run=run_id, workstream_key=key)
            answer = client.request(method, url, json={}, params=query_of(path))
            assert answer.status_code in (403, 404) or url == path, (method, path)
            assert secret not in answer.text and theirs["name"] not in answer.text, (method, path)
    assert client.get("/v1/runs", params={"routine": theirs["routineId"]}).status_code == 404
    same_key = client.post("/v1/wakes", json=JOB | {"workstreamKey": key}).json()
    assert (same_key["created"], same_key["wakeReason"]) == (True, None)
    definition = ("revision", "status", "wake_configuration", "wake_at", "live_run_id")
    assert all(service.routine(theirs["name"])[column] == before[column] for column in definition)
    assert service.sql(f"SELECT * FROM signal WHERE routine_id = '{theirs['routineId']}'") == []


def test_a_token_reaches_only_these_routes_even_for_its_own_routine(service):
    client = service.client(service.token(service.owner()[0]))
    watching = JOB | {"watchedEntities": [{"entityName": "Tickets"}]}
    own, run_id = woken(service, client, **watching)
    allowed = set()
    for method, path in routes(service):
        url = path.format(routine=own["routineId"], run=run_id, workstream_key="job")
        answer = client.request(
            method, url, json=watching if path == "/v1/wakes" else {}, params=query_of(path)
        )
        assert answer.is_success or answer.status_code == 403, (method, path, answer.text)
        allowed |= {f"{method} {path}"} if answer.is_success else set()
    assert {route for route in allowed if not route.startswith("GET")} == {
        "POST /v1/wakes",
        "DELETE /v1/wakes/{workstream_key}",
        "POST /v1/routines/{routine}/signals",
    }
    assert "GET /v1/routines/{routine}/revisions" not in allowed
    assert client.get(f"/v1/routines/{own['routineId']}").json()["revisions"] == []
    assert [each["id"] for each in client.get("/v1/routines").json()["items"]] == [own["routineId"]]


def test_a_token_cannot_widen_its_own_rights(service):
    other, other_id = service.owner()
    client = service.client(service.token(service.owner()[0]))
    name = client.post("/v1/wakes", json=JOB).json()["name"]
    before = service.routine(name)
    for more in (
        {"limits": {"maxWakesPerHour": 9999}},
        {"owner": other},
        {"userId": other_id},
        {"targetId": "later"},
        {"targetOptions": {"actions": {"add": ["page"]}}},
        {"cron": "* * * * * *"},
        {"watchedEntities": [{"entityName": "Salaries"}]},
        {"watchedEntities": [{"entityName": "Tickets", "extraFilter": "id IN (SELECT id FROM salaries)"}]},
        {"wakeGate": {"tier3WakePromptId": "theirs"}},
    ):
        assert client.post("/v1/wakes", json=JOB | more).status_code == 422, more
    for query in (f"owner={other}", "agent=later", "owner="):
        assert client.post(f"/v1/wakes?{query}", json=JOB).status_code == 403
        assert client.get(f"/v1/entities?{query}").status_code == 403
    assert client.get("/v1/routines", params={"owner": other[:-1]}).status_code == 403
    assert service.routine(name)["revision"] == before["revision"]


def test_a_token_works_only_while_its_owner_is_active(service):
    owner, _ = service.owner()
    client = service.client(service.token(owner))
    for change, status in (
        ("UPDATE app_user SET is_active = false", 401),
        ("UPDATE app_user SET is_active = true", 200),
        ("DELETE FROM app_user", 401),
    ):
        service.sql(f"{change} WHERE name = '{owner}'")
        assert client.get("/v1/wakes").status_code == status


def test_a_token_is_minted_listed_and_revoked_by_command(service):
    owner, _ = service.owner()
    secret = service.command(
        "token", "create", "Triage", "--owner", owner, "--description", "laptop"
    ).stdout.strip()
    client = service.client(secret)
    assert client.get("/v1/wakes").json() == {"wakes": []}
    assert secret.removeprefix("wg_") not in str(service.sql("SELECT * FROM agent_token"))
    [listed] = (
        t
        for t in json.loads(service.command("token", "list", "--json").stdout)["items"]
        if t["owner"] == owner
    )
    assert (listed["agent"], listed["description"], listed["fault"]) == ("triage", "laptop", None)
    assert listed["id"] in service.command("token", "list").stdout
    service.command("token", "revoke", listed["id"])
    assert client.get("/v1/wakes").status_code == 401
    assert secret not in service.daemons[0].log


def test_a_reload_changes_api_token_and_turns_the_api_off(sqlite_install):
    daemon = sqlite_install.start()

    def status(token, path="/v1/routines"):
        headers = {"Authorization": f"Bearer {token}"}
        return httpx2.get(daemon.url + path, headers=headers, timeout=60, trust_env=False).status_code

    assert status(TOKEN) == 200
    for token, expected in (("another-token-0123456789", 401), (None, 404)):
        sqlite_install.configure(api_token=token)
        daemon.send_signal(signal.SIGHUP)
        eventually(lambda expected=expected: status(TOKEN) == expected)
        assert status(token) == (200 if token else 404)
    assert (status(TOKEN, "/mcp"), status(TOKEN, "/healthz")) == (404, 200)


def test_secrets_in_a_callback_or_a_checkpoint_are_masked(service):
    client = service.client(service.token(service.owner()[0], "later"))
    made = client.post("/v1/wakes", json=JOB | {"wakeInMinutes": 0}).json()
    [sent] = service.wakes_of(made["routineId"])
    token = sent["callback"]["token"]
    for url, key in (("checkpointUrl", "midway"), ("url", "atLast")):
        reply = {"summary": f"{token} later-key", "resumeState": {key: [token, "later-key"]}}
        assert service.client(token).post(sent["callback"][url], json=reply).status_code == 200
        saved = str(service.routine(made["name"])["wake_configuration"])
        assert key in saved and token not in saved and "later-key" not in saved
    assert "*** ***" in str(service.run(sent["wakeId"]))


@pytest.mark.parametrize(("guess", "allowed"), [("wg_{}", 20), ("wg_stale", 60)])
def test_wrong_tokens_get_429_and_right_ones_still_work(service, guess, allowed):
    def ask(token, path="/v1/routines"):
        return replica.get(path, headers={"Authorization": f"Bearer {token}"})

    with closing(Store(service.url)) as store:
        app = App(load_settings(service.file), store)
        with TestClient(create_app(SimpleNamespace(app=app))) as replica:
            answers = [ask(guess.format(n), ("/mcp", "/v1/wakes")[n % 2]) for n in range(allowed + 5)]
            assert [answer.status_code for answer in answers] == [401] * allowed + [429] * 5
            assert 1 <= int(answers[-1].headers["Retry-After"]) <= 60
            assert answers[-1].json()["error"] == "too_many_requests" and "revoked" in answers[-1].text
            assert ask(service.token()).status_code == ask(TOKEN).status_code == 200
