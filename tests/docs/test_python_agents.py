"""`wakegate.agent`, and the examples of docs/python.md as they are but for their model."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager

import httpx2
import jsonschema
import pytest
from pydantic import BaseModel

from tests.docs.pages import ROOT
from tests.support.api import service_on, unique
from tests.support.waiting import eventually, free_port, listening
from wakegate.agent import Wake

EXAMPLES = dict(
    re.findall(r"```python\n# (\S+)\.py\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
)
SECRET = "whsec_c2V0IHRoaXMgaW4gdGhlIGVudmlyb25tZW50"
PORTS = {name: free_port() for name in EXAMPLES}


@pytest.fixture(scope="module")
def service(request):
    with service_on("sqlite", request) as service:
        agents = {
            name: {"kind": "http", "url": f"http://127.0.0.1:{port}", "secret": SECRET}
            for name, port in PORTS.items()
        }
        agents["importer"]["completion"] = "callback"
        service.configure(agents=service.settings["agents"] | agents, max_gate_rows=5)
        service.start()
        yield service


@contextmanager
def serving(service, name):
    (service.folder / f"{name}.py").write_text(EXAMPLES[name])
    command = [sys.executable, "-m", "uvicorn", f"{name}:app", "--port", str(PORTS[name]), "--ws", "none"]
    with subprocess.Popen(
        command, cwd=service.folder, env=os.environ | {"WEBHOOK_SECRET": SECRET, "MODEL": "test"}
    ) as server:
        try:
            eventually(lambda: listening(PORTS[name]), timeout=60)
            yield
        finally:
            server.kill()


def follow(service, target, **config):
    name = unique(target)
    watch = {"entityName": "Tickets", "alias": "tickets", "extraFilter": f"status = '{name}'"}
    service.add(name, {"watchedEntities": [watch], "trigger": {"onChange": True}} | config, target_id=target)
    eventually(lambda: service.routine(name)["accepted_revision"])
    return name


def file_tickets(service, name, count=1):
    """Returns the run that follows."""

    def runs():
        return service.client().get("/v1/runs", params={"routine": name, "status": "Success"}).json()["items"]

    before = len(runs())
    service.sql("INSERT INTO tickets (status) VALUES " + ", ".join([f"('{name}')"] * count))
    eventually(lambda: len(runs()) > before)
    return runs()[0]


def state_of(service, name):
    return service.routine(name)["wake_configuration"]["resumeState"]


def test_a_function_keeps_typed_state_and_refuses_what_is_not_signed(service):
    with serving(service, "counter"):
        name = follow(service, "counter")
        file_tickets(service, name, 2)
        assert (file_tickets(service, name)["resultSummary"], state_of(service, name)) == (
            "1 changed",
            {"seen": 3},
        )
        assert (
            httpx2.post(f"http://127.0.0.1:{PORTS['counter']}", json={}, trust_env=False).status_code == 401
        )


@pytest.mark.parametrize("example", ["with_pydantic_ai", "with_langgraph"])
def test_an_agent_of_a_framework_keeps_its_conversation_in_ten_lines(service, example):
    assert len(
        [line for line in EXAMPLES[example].partition("# For wakegate\n")[2].splitlines() if line]
    ) in range(1, 11)
    with serving(service, example):
        name = follow(service, example)
        for count in (2, 4):
            assert file_tickets(service, name)["resultSummary"]
            assert len(state_of(service, name)["messages"]) == count


def test_long_work_reads_all_rows_and_calls_back(service):
    with serving(service, "importer"):
        name = follow(service, "importer")
        assert file_tickets(service, name, 1200)["resultSummary"] == "1200 rows"
        assert state_of(service, name) == {"read": 1000}


def test_the_published_shapes_are_those_that_are_sent_and_read(service):
    name = follow(service, "triage", forEach={})
    file_tickets(service, name)
    [sent] = service.receiver.wakes
    envelope, reply = (json.loads(service.command("schema", each).stdout) for each in ("envelope", "reply"))
    jsonschema.validate(sent, envelope)
    assert Wake[BaseModel].model_validate(sent, extra="forbid").key == sent["key"]
    jsonschema.validate({"resumeState": {}, "wakeInMinutes": 5, "usage": {"costUsd": 1}}, reply)
    assert "wake" in service.client().get("/v1/openapi.json").json()["webhooks"]


def test_importing_it_loads_none_of_the_daemon():
    loaded = subprocess.check_output(
        [sys.executable, "-c", "import sys, wakegate.agent; print(*sys.modules)"], text=True
    )
    assert not re.findall(r"sqlalchemy|wakegate\.(?!agent|model)\w+", loaded)
