"""The API as an administrator uses it."""

import http.client
from urllib.parse import quote

import jsonschema
import pytest

from tests.support.api import unique
from tests.support.daemon import NEVER, TOKEN
from tests.support.waiting import eventually


@pytest.fixture
def api(service):
    return service.client()


def create(api, **keys):
    definition = {"name": unique("routine"), "targetId": "triage", "cronExpression": NEVER} | keys
    created = api.post("/v1/routines", json=definition)
    assert created.status_code == 201, created.text
    return created.json()["id"], f"/v1/routines/{quote(definition['name'], safe='')}"


def reaches(api, run_id, status):
    return eventually(lambda: api.get(f"/v1/runs/{run_id}").json()["status"] == status)


def test_a_routine_is_created_read_replaced_and_deleted(api):
    routine_id, path = create(api, name=unique("a/b 100%2F ü"), initialMessage="one")
    shown = api.get(path).json()
    assert (shown["id"], shown["definition"]["initialMessage"]) == (routine_id, "one")
    assert api.post("/v1/routines", json=shown["definition"]).status_code == 409
    edit = {"json": shown["definition"] | {"initialMessage": "two"}, "params": {"version": shown["version"]}}
    assert [api.put(path, **edit).status_code for _ in range(2)] == [200, 409]
    revisions = api.get(f"{path}/revisions").json()["items"]
    assert [(each["action"], each["changedBy"]) for each in revisions] == [
        ("edited", "api"),
        ("created", "api"),
    ]
    assert api.delete(f"/v1/routines/{routine_id}").status_code == 200
    assert api.get(path).json()["error"] == "not_found"


def test_routines_come_in_pages(api):
    word = unique("paged")
    made = [create(api, name=f"{word} {number}")[0] for number in range(3)]
    first = api.get("/v1/routines", params={"search": word, "limit": 2}).json()
    second = api.get("/v1/routines", params={"search": word, "cursor": first["next"]}).json()
    assert [each["id"] for each in first["items"] + second["items"]] == made
    assert (first["total"], second["next"]) == (3, None)


def test_a_signal_wakes_once_for_its_key(service, api):
    routine_id, path = create(api)
    signal = {"payload": {"order": 7}, "dedupeKey": "order-7"}
    assert [api.post(f"{path}/signals", json=signal).json()["duplicate"] for _ in range(2)] == [False, True]
    [wake] = service.wakes_of(routine_id)
    assert [each["payload"] for each in wake["signals"]] == [{"order": 7}]
    assert api.get(f"{path}/checks").json()["items"][0]["runId"] == wake["wakeId"]


def test_explain_tells_why_and_a_manual_wake_passes_the_gate(service, api):
    routine_id, path = create(api, wakeConfiguration={"wakeGate": {"tier1Expression": "1 > 2"}})
    for explained in (api.get(f"{path}/explain"), api.post("/v1/explain", json={"routine": routine_id})):
        assert (explained.json()["outcome"], explained.json()["decidedByTier"]) == ("skip", "Tier1")
    draft = {"routine": routine_id, "definition": {"name": "draft", "targetId": "triage"}}
    assert api.post("/v1/explain", json=draft).json()["outcome"] == "wake"
    assert api.post(f"{path}/wake").status_code == 202
    assert service.wakes_of(routine_id)[0]["trigger"] == "manual"


def test_routines_are_paused_and_resumed_singly_and_by_owner(service, api):
    owner, _ = service.owner()
    _, path = create(api, owner=owner)
    for switch, which, state in (
        (f"{path}/pause", None, "paused"),
        ("/v1/resume", {"owner": owner}, "active"),
        ("/v1/pause", {"owner": owner}, "paused"),
        (f"{path}/resume?skipBacklog=true", None, "active"),
    ):
        assert api.post(switch, json=which).json()["changed"] == 1
        assert api.get(path).json()["state"] == state
    assert api.post("/v1/pause", json={}).status_code == 422


def test_a_failed_run_is_retried_and_a_waiting_one_cancelled(service, api):
    routine_id, path = create(api, targetId="later")
    service.statuses[routine_id] = 400
    api.post(f"{path}/wake")
    [wake] = service.wakes_of(routine_id)
    run = f"/v1/runs/{wake['wakeId']}"
    reaches(api, wake["wakeId"], "Failed")
    failed = api.get("/v1/runs", params={"routine": routine_id, "status": "Failed"}).json()["items"]
    assert [each["id"] for each in failed] == [wake["wakeId"]]
    del service.statuses[routine_id]
    assert [api.post(f"{run}/retry").status_code for _ in range(2)] == [202, 409]
    assert service.wakes_of(routine_id, 2)[1] == wake
    assert [api.post(f"{run}/cancel").status_code for _ in range(2)] == [200, 409]
    assert wake["callback"]["token"] not in api.get(run).text


def test_a_runs_own_token_fetches_every_changed_key_and_nothing_else(service, api):
    service.sql("INSERT INTO salaries VALUES " + ", ".join(f"({n}, 0)" for n in range(7)))
    watches = [{"entityName": "Salaries", "includeExisting": True}]
    routine_id, _ = create(
        api, targetId="later", cronExpression=None, wakeConfiguration={"watchedEntities": watches}
    )
    [wake] = service.wakes_of(routine_id)
    assert len(wake["deltas"]["Salaries"]["sampleRecords"]) == 3
    own, run = service.client(wake["callback"]["token"]), f"/v1/runs/{wake['wakeId']}"
    first = own.get(f"{run}/keys", params={"limit": 4}).json()
    second = own.get(f"{run}/keys", params={"cursor": first["next"]}).json()
    assert sorted(each["key"] for each in first["items"] + second["items"]) == list(range(7))
    assert (own.get(run).status_code, own.post(f"{run}/cancel").status_code) == (401, 401)


def test_the_administrator_can_act_as_an_agent(service, api):
    owner, owner_id = service.owner()
    request = {"workstreamKey": "job", "cron": "@yearly"}
    assert "?agent=NAME" in api.post("/v1/wakes", json=request).json()["message"]
    acting = {"agent": "TRIAGE", "owner": owner}
    answers = [api.post("/v1/wakes", json=request, params=acting) for _ in range(2)]
    assert [answer.status_code for answer in answers] == [201, 200]
    assert service.routine(answers[0].json()["name"])["user_id"] == owner_id
    for params, names in (({}, ["Tickets", "Salaries"]), (acting, ["Tickets"])):
        assert [
            each["entityName"] for each in api.get("/v1/entities", params=params).json()["entities"]
        ] == names


def test_the_schema_of_the_wake_configuration_judges_configurations(api):
    validator = jsonschema.Draft202012Validator(api.get("/v1/schemas/wake-configuration").json())
    assert validator.is_valid({"watchedEntities": [{"entityName": "Tickets"}], "wakeGate": {"shadow": True}})
    assert not validator.is_valid({"wakeGate": {"shadows": True}})


@pytest.mark.parametrize(
    ("request_line", "body", "status", "cause"),
    [
        ("POST /v1/routines", '{"name": ', 400, "not JSON"),
        ("POST /v1/routines", "[" * 100_000, 400, "recursion limit"),
        ("POST /v1/routines", "[]", 422, "must be a JSON object"),
        ("POST /v1/routines", '{"name": "x", "targetid": "triage", "nam": 1}', 422, 'did you mean "name"'),
        ("POST /v1/routines", '{"name": "x", "targetId": "triag"}', 422, 'did you mean "triage"'),
        ("POST /v1/wakes?agent=triage", '{"workstreamKey": "k", "wakeInMinutes": NaN}', 400, "not JSON"),
        ("POST /v1/wakes?agent=triage", '{"workstreamKey": "k", "\\ud800": 1}', 400, "not JSON"),
        ("POST /v1/wakes?agent=triage&owner=", '{"workstreamKey": "k"}', 404, "no user"),
        ("GET /v1/routines?limit=0", "", 422, "limit: "),
        ("GET /v1/routines/%00%0A", "", 404, "no routine"),
        ("GET /v1/runs/nonsense", "", 404, "no run"),
        ("GET /v1/nothing", "", 404, "Not Found"),
        ("PATCH /v1/routines", "", 405, "Not Allowed"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_gets_its_cause_as_json(api, request_line, body, status, cause):
    answer = api.request(*request_line.split(), content=body)
    assert answer.status_code == status
    assert cause in answer.json()["message"]


@pytest.mark.parametrize(("token", "status"), [("wrong", 401), (TOKEN, 413)])
def test_a_body_is_refused_before_it_is_sent(service, token, status):
    connection = http.client.HTTPConnection(service.daemons[0].url.removeprefix("http://"), timeout=30)
    headers = {"Authorization": f"Bearer {token}", "Content-Length": str(10**10)}
    connection.request("POST", "/v1/routines", headers=headers)
    assert connection.getresponse().status == status
    connection.close()


def test_a_body_of_unstated_length_is_bounded_too(api):
    assert api.post("/v1/routines", content=(b" " * 65536 for _ in range(17))).status_code == 413
