"""Schemathesis sends what the OpenAPI document allows, and what it does not."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import TOKEN

CHECKS = (
    *("not_a_server_error", "status_code_conformance", "content_type_conformance"),
    *("response_schema_conformance", "ignored_auth"),
)


@pytest.mark.long
@pytest.mark.parametrize("service", ["postgres"], indirect=True)
def test_no_request_breaks_the_api_or_its_document(service):
    api = service.client()
    made = api.post("/v1/wakes?agent=triage", json={"workstreamKey": "job", "wakeInMinutes": 0}).json()
    run_id = service.wakes_of(made["routineId"])[0]["wakeId"]
    known = {"routine": made["routineId"], "run": run_id, "agent": "triage"}
    config = ['[[operations]]\ninclude-method = "DELETE"\nparameters = { routine = "another" }']
    config += ["[dictionaries]", *(f'{name} = {{ values = ["{value}"] }}' for name, value in known.items())]
    config += [
        "[parameters]",
        *(f'{name} = {{ dictionary = "{name}", probability = 0.8 }}' for name in known),
    ]
    (service.folder / "schemathesis.toml").write_text("\n".join(config))
    done = subprocess.run(
        [
            *(
                Path(sys.executable).with_name("schemathesis"),
                "run",
                f"{service.daemons[0].url}/v1/openapi.json",
            ),
            *("--header", f"Authorization: Bearer {TOKEN}", "--checks", ",".join(CHECKS)),
            *("--phases", "fuzzing", "--max-examples", "8", "--seed", "1", "--generation-database", "none"),
            *("--suppress-health-check", "all", "--request-timeout", "60"),
        ],
        cwd=service.folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr
    assert "request_failed" not in service.daemons[0].log
