"""It proves the wire, not the answers: a model this small is no judge."""

import json
import os
import urllib.request

from tests.support.server import Server
from tests.support.tools import need
from tests.support.waiting import eventually


class Llama(Server):
    account = {}

    def command(self):
        program = need("llama-server", "micromamba install -c conda-forge llama.cpp")
        return [
            program,
            "-m",
            os.environ["WG_GGUF"],
            "--port",
            str(self.port),
            "-c",
            "4096",
            "-t",
            "1",
            "--jinja",
        ]

    def ready(self):
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{self.port}/health", timeout=5).status == 200
        except OSError:
            return False


def test_tiers_2_and_3_and_prompt_targets_run_on_a_real_server(sqlite_install):
    install = sqlite_install
    options = [{"key": "urgent", "description": "Act now"}, {"key": "later", "description": "It can wait"}]
    choice = {"question": "When?", "type": "Choice", "options": options, "wakeOnChoices": ["urgent"]}
    gates = {
        "likelihood": {"tier2Decision": {"question": "Is a ticket urgent?"}},
        "choice": {"tier2Decision": choice},
        "tier 3": {"tier3WakePromptId": "judge"},
    }
    schema = {"type": "object", "properties": {"urgent": {"type": "boolean"}}, "required": ["urgent"]}
    install.sql("CREATE TABLE tickets (id integer PRIMARY KEY, subject text)")
    install.sql("INSERT INTO tickets VALUES (1, 'The printer is on fire')")
    install.sql(
        "INSERT INTO prompt (name, template, output_schema) VALUES ('typed', 'Is it urgent?', :schema),"
        "('judge', 'Wake for urgent tickets.', NULL), ('digest', 'Name the subject in a few words.', NULL)",
        schema=json.dumps(schema | {"additionalProperties": False}),
    )
    watch = {"watchedEntities": [{"entityName": "tickets", "includeExisting": True}]}
    for name, gate in gates.items():
        install.add(name, watch | {"wakeGate": gate})
    for name in ("digest", "typed"):
        install.add(name, watch, target_type="Prompt", target_id=name)

    with Llama() as llama:
        model = {
            "model": "openai-chat:smollm2",
            "base_url": f"http://127.0.0.1:{llama.port}/v1",
            "max_concurrent_calls": 1,
            "parameters": {"temperature": 0, "max_tokens": 200, "frequency_penalty": 0.5},
        }
        install.configure(models={"default": model}, entities={"tickets": {"table": "tickets"}})
        install.make_due()
        install.start()

        def settled():
            replies = [
                run for run in install.runs() if run["target_type"] == "Prompt" and run["completed_at"]
            ]
            return (
                len(replies) == 2 and all(install.status(name)["last_outcome"] for name in gates) and replies
            )

        replies = eventually(settled, timeout=120, interval=0.5)

    calls = install.sql("SELECT use, result, input_tokens, output_tokens, error FROM model_call")
    verdicts = [
        (name, install.status(name)["last_tier"], install.status(name)["last_reason"]) for name in gates
    ]
    print(*verdicts, *(run["result_summary"] for run in replies), *calls, sep="\n")
    assert [tier for _, tier, _ in verdicts] == ["Tier2", "Tier2", "Tier3"]
    assert sorted(call["use"] for call in calls) == ["prompt", "prompt", "tier2", "tier2", "tier3"]
    assert all(call["result"] == "ok" and call["input_tokens"] and call["output_tokens"] for call in calls)
    assert all(run["status"] == "Success" and run["result_summary"] for run in replies)
