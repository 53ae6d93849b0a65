"""Model input tokens over the synthetic week, with and without gates, from the requests that are really sent.

It measures what the requests cost, not how well a model answers: what it assumes of both is in the constants.
"""

import json
import random
from collections import defaultdict

from benchmarks.figures import Figure
from benchmarks.installation import insert
from benchmarks.week import BLOCKED, week
from tests.support.model_server import ModelServer
from tests.support.receiver import Receiver

INSTRUCTION_TOKENS = 2000
"""An agent's wake is taken to be one model call: the envelope, and this much of instructions and tools."""
FALSE_ALARMS = 0.05
"""The decision model is taken to say yes to every blocked customer, and to this share of the rest."""

_TABLE = "CREATE TABLE tickets (id integer PRIMARY KEY, status text, author text, message text, tags text)"
_WATCH = {"entityName": "Tickets", "extraFilter": "status = 'open'", "watchColumns": ["author", "message"]}
_FREE = {
    "skipIfUnchanged": True,
    "tier1Expression": "deltas.Tickets.sampleRecords.some(t => t.author === 'customer')",
}
GATES = {
    "every tick": {},
    "tiers 0 and 1": _FREE,
    "tiers 0 to 2": _FREE | {"tier2Decision": {"question": "Is a customer unable to work?"}},
}


def tokens(rig):
    dice, ticks, sent = random.Random(1), week(), defaultdict(list)
    with Receiver() as agent, ModelServer() as model:
        model.say(
            lambda asked: float(any(each in asked.user for each in BLOCKED) or dice.random() < FALSE_ALARMS)
        )
        _replay(rig, ticks, agent, model)
    for request in agent.requests:
        sent[request.envelope["routine"]["name"]].append(request)
    assert len(sent["every tick"]) == len(ticks)
    mattered = {(write.ticket, write.columns["message"]) for tick in ticks for write in tick if write.matters}
    spent = {
        name: _count(rig, [r.body for r in each]) + INSTRUCTION_TOKENS * len(each)
        for name, each in sent.items()
    }
    spent["tiers 0 to 2"] += _count(rig, [each.raw for each in model.requests])
    for name, target in (("tiers 0 and 1", None), ("tiers 0 to 2", 1 / 20)):
        label = f"tokens, {name}: {len(sent[name])} wakes in {len(ticks):,} ticks"
        yield Figure(
            label, "tokens", [spent[name]], target, [spent["every tick"]], "every tick", at_most=True
        )
    rows = (
        row for each in sent["tiers 0 and 1"] for row in each.envelope["deltas"]["Tickets"]["sampleRecords"]
    )
    missed = mattered - {(row["id"], row["message"]) for row in rows}
    yield Figure(
        f"tokens: of {len(mattered)} true wakes, tiers 0 and 1 missed", "", [len(missed)], 0, at_most=True
    )


def _replay(rig, ticks, agent, model):
    settings = {
        "entities": {"Tickets": {"table": "tickets"}},
        "agents": {"triage": {"kind": "http", "url": agent.url}},
        "models": {"decision": model.decision_model()},
    }
    with rig.installed(rig.postgres.create_database(), **settings) as site:
        site.sql(_TABLE)
        for name, gate in GATES.items():
            site.add(name, {"watchedEntities": [_WATCH], "wakeGate": gate})
        site.start()
        site.taken_in()
        for tick in ticks:
            for ticket, columns in tick:
                if columns.get("status") == "open":
                    insert(site.url, "tickets", [columns | {"id": ticket}])
                else:
                    values = ", ".join(f"{name} = :{name}" for name in columns)
                    site.sql(f"UPDATE tickets SET {values} WHERE id = {ticket}", **columns)
            site.make_due()
            site.until_none(
                "SELECT 1 FROM user_routine WHERE next_run_at <= now() OR live_run_id IS NOT NULL"
            )
        site.require_health()


def _count(rig, bodies):
    return int(rig.beside("count_tokens.py", given=json.dumps([each.decode() for each in bodies])))
