import json
import re
import urllib.parse
import urllib.request

import pytest
import yaml

from tests.deploy.programs import DEPLOY, ROOT, output
from tests.support.model_server import ModelServer
from tests.support.server import Server
from tests.support.tools import need
from tests.support.waiting import eventually

HOW = "apt-get install prometheus"
RULES = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]


class Prometheus(Server):
    """With the shipped configuration, but for its target and its pace."""

    account = {}

    def __init__(self, target):
        self.target = target

    def prepare(self):
        config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "2s", "evaluation_interval": "2s"}
        config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
        config["scrape_configs"][0]["static_configs"] = [{"targets": [self.target]}]
        (self.folder / "prometheus.yml").write_text(yaml.safe_dump(config))

    def command(self):
        places = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        return [need("prometheus", HOW), *places, f"--web.listen-address=127.0.0.1:{self.port}"]

    def values(self, query):
        """The numbers that a query gives; none while the server starts."""
        address = f"http://127.0.0.1:{self.port}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        try:
            with urllib.request.urlopen(address, timeout=30) as response:
                found = json.load(response)["data"]["result"]
        except urllib.error.HTTPError as error:
            assert error.code == 503, error.read()
            return []
        return [float(each["value"][1]) for each in found if each["value"][1] != "NaN"]


def filled(query):
    return query.replace("$job", "wakegate").replace("$__rate_interval", "5m").replace("$__range", "5m")


@pytest.mark.parametrize(
    "arguments",
    [
        ("check", "config", DEPLOY / "prometheus/prometheus.yml"),
        ("test", "rules", ROOT / "tests/deploy/alerts.test.yml"),
    ],
    ids=["configuration", "alerts"],
)
def test_promtool_accepts(arguments):
    assert "SUCCESS" in output(need("promtool", HOW), *arguments)


def test_every_alert_is_tested_and_has_its_advice():
    for path in ("tests/deploy/alerts.test.yml", "docs/operations.md"):
        assert set(re.findall(r"Wakegate[A-Z]\w+", (ROOT / path).read_text())) == {r["alert"] for r in RULES}


def test_every_query_of_the_alerts_and_the_dashboard_has_data_from_a_real_daemon(sqlite_install):
    promtool = need("promtool", HOW)
    with ModelServer() as model:
        model.say(0.9)
        sqlite_install.configure(
            models={"decision": model.decision_model(price={"input": 1})}, max_cost_per_day=9
        )
        gate = {"wakeGate": {"tier2Decision": {"question": "Is it time?"}}}
        sqlite_install.add("asks", gate, cron_expression="* * * * * *")
        sqlite_install.add("skips", {"wakeGate": {"tier1Expression": "false"}}, cron_expression="* * * * * *")
        sqlite_install.add("invalid", cron_expression="soon")
        daemon = sqlite_install.start()

        with Prometheus(daemon.url.removeprefix("http://")) as prometheus:
            # An alert is a measure and a threshold. It is the measure that must be there.
            measures = [re.sub(r" (>=?|==) [\d.]+$", "", rule["expr"]) for rule in RULES]
            for query in (*measures, *(target["expr"] for panel in PANELS for target in panel["targets"])):
                eventually(lambda query=query: prometheus.values(filled(query)), timeout=90)

            [funnel] = [panel["targets"] for panel in PANELS if panel["type"] == "bargauge"]
            for stage in funnel:
                eventually(lambda stage=stage: prometheus.values(filled(stage["expr"]))[0] > 0)
            assert prometheus.values(filled(f"{funnel[1]['expr']} - ({funnel[2]['expr']})"))[0] > 0
            assert eventually(lambda: prometheus.values('ALERTS{alertname="WakegateRoutinesHeld"}')) == [1]

        exposed = daemon.get("/metrics")[1]
    assert output(promtool, "check", "metrics", input=exposed) == ""
    documented = set(re.findall(r"`(wakegate_\w+)", (ROOT / "docs/operations.md").read_text()))
    names = set(re.findall(r"^# TYPE (wakegate_\w+)", exposed, re.MULTILINE))
    assert {name for name in names if not name.endswith("_created")} <= documented
