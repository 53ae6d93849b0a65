"""An operator's token, and how much of a row's story an agent's token gets."""

import json

from tests.support.api import unique
from tests.support.waiting import eventually


def test_an_operators_token_does_what_api_token_does_under_their_name(service):
    secret = service.command("token", "create", "--operator", "ann").stdout.strip()
    ann, routine = service.client(secret), service.add(unique("routine"))
    assert ann.delete(f"/v1/routines/{routine}").status_code == 200
    assert ann.post(f"/v1/routines/{routine}/restore").json()["created"]
    made = [
        (each["action"], each["changedBy"])
        for each in ann.get(f"/v1/routines/{routine}/revisions").json()["items"]
    ]
    assert made[:2] == [("restored", "api:ann"), ("deleted", "api:ann")]

    assert secret.removeprefix("wgo_") not in str(service.sql("SELECT * FROM operator_token"))
    [listed] = (
        each
        for each in json.loads(service.command("token", "list", "--json").stdout)["items"]
        if each["operator"]
    )
    service.command("token", "revoke", listed["id"])
    assert ann.get("/v1/routines").status_code == 401


def test_an_agent_gets_the_stories_of_its_own_routines_and_no_row_that_it_may_not_watch(service):
    owner, owner_id = service.owner()
    service.sql("INSERT INTO salaries VALUES (901, 5), (902, 77777)")
    service.sql("INSERT INTO tickets VALUES (902, 'open', 77777)")
    watches = [
        {"entityName": "Salaries", "extraFilter": "amount < 10"},
        {"entityName": "Tickets", "extraFilter": "priority < 10"},
    ]
    routine = service.add(name := unique("routine"), {"watchedEntities": watches}, user_id=owner_id)
    eventually(lambda: service.routine(name)["next_run_at"])
    agent, path = service.client(service.token(owner)), f"/v1/routines/{routine}/story"

    def story(client, row, alias):
        return client.get(path, params={"row": row, "alias": alias}).json()["watches"][0]

    assert (
        story(service.client(), 902, "Salaries")["state"]
        == story(agent, 902, "Tickets")["state"]
        == "filtered"
    )
    assert story(agent, 901, "Salaries")["record"] == {"id": 901, "amount": 5}
    assert story(agent, 902, "Salaries") == story(agent, 903, "Salaries") | {"key": 902}
    assert service.client(service.token()).get(path, params={"row": 901}).status_code == 404
    assert agent.get(path).status_code == 422
