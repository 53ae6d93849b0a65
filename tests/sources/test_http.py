"""The kind `http`, and through it what all kinds that are fetched share."""

import gzip
import threading
import tomllib

import pytest

from tests.engine.test_own_routines import agent_of, user  # noqa: F401
from tests.sources.conftest import watching
from tests.support.model_server import Chat, ModelServer
from tests.support.waiting import eventually
from tests.support.website import Answer, Website
from wakegate.model.errors import Invalid

TOKEN = "tok-5ecret-0123456789"


def items(*ids, **more):
    return [{"id": each, "state": "open"} | more for each in ids]


def page(rows, following):
    return Answer(rows, headers={"Link": f'<{following}>; rel="next"'})


def on(desk, web, first, **entity):
    web.pages["/"] = first
    return desk.declare("http", url=web.url + "/", **entity)


def test_rows_that_are_added_updated_and_removed_wake_with_their_nested_values(desk, web):
    on(desk, web, {"data": items(1, 2, 3)}, records="data").follow()
    assert desk.is_quiet()
    web.pages["/"] = {"data": [*items(4, user={"name": "ann"}), *items(2, state="shut"), *items(1)]}
    delta = desk.delta()
    assert [delta[f"{each}Count"] for each in ("added", "updated", "removed")] == [1, 1, 1]
    assert delta["sampleRecords"] == [*items(2, state="shut", user=None), *items(4, user={"name": "ann"})]
    assert delta["removedKeys"] == [3]
    assert desk.is_quiet()


def test_a_filter_watched_columns_and_an_expression_work_as_on_a_table(desk, web):
    on(desk, web, items(1, 2, user={"name": "ann"}, views=0))
    gate = {"tier1Expression": "deltas.t.sampleRecords.some(r => r.user.name === 'ann')"}
    desk.follow(gate, extraFilter="user ->> 'name' = 'ann'", watchColumns=["state"])
    web.pages["/"] = [*items(1, 2, user={"name": "ann"}, views=9), *items(3, user={"name": "bob"})]
    assert desk.is_quiet()
    web.pages["/"] = [*items(1, user={"name": "ann"}, state="shut"), *items(2, user={"name": "bob"})]
    assert "would wake" in desk("explain", "routine")
    assert desk.changed() == ([1], [2])


def test_a_quiet_fetch_writes_no_history_and_uses_the_etag(desk, web):
    def conditional(headers):
        return (
            Answer(status=304)
            if headers["If-None-Match"] == '"1"'
            else Answer(items(1), headers={"ETag": '"1"'})
        )

    on(desk, web, conditional).follow()
    before = desk.sql("SELECT * FROM entity_row"), desk.checks()
    assert desk.is_quiet()
    assert web.requests[-1][1]["If-None-Match"] == '"1"'
    assert (desk.sql("SELECT * FROM entity_row"), desk.checks()) == before


BROKEN = {
    "HTTP 500": Answer(items(1), 500),
    "HTTP 401": Answer([], 401),
    "HTTP 206": Answer(items(1), 206),
    "until now was a list": "<html><form>Sign in</form></html>",
    "the answer is one object": {"error": "try again"},
    "is not JSON": Answer(b'[{"id": 1}, {"id"', headers={"Content-Type": "application/json"}),
    "complete message body": Answer(b"[]", headers={"Content-Length": 50}),
    "page 2: HTTP 404": page(items(1), "/gone"),
    "go round in a circle": page(items(1), "/"),
    "the same key": [*items(1), *items(1, state="shut")],
    "larger than the limit of 50 MiB": Answer(b"[]", headers={"Content-Length": 2**30}),
    "the answer is larger": Answer(gzip.compress(b" " * 51 * 2**20, 1), headers={"Content-Encoding": "gzip"}),
    "more than 1,000 columns": [{f"c{n}": n for n in range(1001)}],
    "more than 5 redirects": Answer(status=302, headers={"Location": "/"}),
}


def test_a_broken_answer_is_an_error_that_loses_nothing(desk, web):
    on(desk, web, items(1, 2)).follow()
    for cause, answer in BROKEN.items():
        web.pages["/"] = answer
        assert cause in desk.error()
    assert "more than 5 redirects" in desk("doctor", status=1)
    web.pages["/"] = items(1, 2, 3)
    assert desk.changed() == ([3], [])


def test_a_server_that_hangs_is_an_error(lite, web):
    on(lite, web, items(1), timeout_seconds=1).follow()
    done = threading.Event()
    web.pages["/"] = lambda _: done.wait(30)
    assert "more than 1 s" in lite.error()
    done.set()


def test_neither_a_redirect_nor_a_next_page_takes_the_headers_to_another_origin(lite, web):
    with Website() as other:
        on(lite, web, items(1), headers={"Authorization": f"Bearer {TOKEN}"}).follow()
        for answer in (Answer(status=302, headers={"Location": other.url}), page(items(1), other.url)):
            web.pages["/"] = answer
            assert "another origin" in lite.error()
        assert other.requests == []


def test_an_item_that_shifts_between_pages_is_not_removed(lite, web):
    web.pages["/2"] = {"rows": items(3, 4)}
    on(lite, web, {"rows": items(1, 2), "more": "/2"}, records="rows", next="more").follow()

    def remove_the_first(_):
        web.pages.update({"/": {"rows": items(2, 3), "more": "/2"}, "/2": {"rows": items(4)}})
        return {"rows": items(1, 2), "more": "/2"}

    web.pages["/"] = remove_the_first
    wakes = [*lite.run_due(), *lite.run_due()]
    assert [(w["deltas"]["t"]["sampleKeys"], w["deltas"]["t"]["removedKeys"]) for w in wakes] == [([], [1])]


def test_a_change_on_a_later_page_is_seen_behind_an_unchanged_first(lite, web):
    web.pages["/2"] = items(2)
    on(lite, web, page(items(1), "/2")).follow()
    web.pages["/2"] = items(2, 3)
    assert lite.changed() == ([3], [])


def test_retry_after_is_obeyed(desk, web):
    on(desk, web, items(1)).follow()
    web.pages["/"] = Answer(status=429, headers={"Retry-After": 600})
    assert "asks to wait 600 s" in desk.error()
    asked = len(web.requests)
    assert "HTTP 429" in desk.error()
    assert len(web.requests) == asked


def test_without_removals_a_row_that_scrolls_off_and_returns_is_no_change(desk, web):
    on(desk, web, items(1, 2), removals=False).follow()
    web.pages["/"] = items(2, 3)
    assert desk.changed() == ([3], [])
    web.pages["/"] = items(1, 3)
    assert desk.is_quiet()


def test_rows_without_an_id_are_known_by_a_key_or_by_their_content(lite, web):
    on(lite, web, [{"a": 1, "b": "x", "n": 0}, {"a": 1, "b": "y", "n": 0}], key=["a", "b"]).follow()
    web.pages["/"] = [{"n": 1, "a": 1, "b": "x"}]
    assert lite.changed("n") == ([1], [[1, "y"]])
    lite.declare("http", url=web.url, key=["ib"])
    assert 'no plain value for its key "ib"' in lite.error()
    web.pages["/"] = ["plain", {"a": 1}]
    assert len(lite.declare("http", url=web.url).peek()) == 2


def test_an_entity_that_begins_empty_misses_no_first_row(desk, web):
    on(desk, web, []).follow(
        {"tier1Expression": "deltas.t.sampleRecords[0].state === 'open'"}, extraFilter="state = 'open'"
    )
    assert desk.is_quiet()
    web.pages["/"] = [*items(1), *items(2, state="shut")]
    assert desk.changed() == ([1], [])


def test_secrets_reach_no_row_log_or_error(desk, web, capsys):
    web.pages[f"/?key={TOKEN}q"] = items(1)
    desk.declare(
        "http", url=f"{web.url}/?key={TOKEN}q", headers={"Authorization": f"Bearer {TOKEN}"}
    ).follow()
    echo = items(1, seen=f"Bearer {TOKEN}", link=f"/?key={TOKEN}q", user={"password": "hunter2-hunter2"})
    web.pages[f"/?key={TOKEN}q"] = echo
    said = str(desk.delta())
    web.pages[f"/?key={TOKEN}q"] = Answer(status=302, headers={"Location": f"http://{TOKEN}.invalid/"})
    said += desk.error() + desk.all_stored() + str(capsys.readouterr()) + desk("doctor", status=1)
    assert TOKEN not in said
    assert "hunter2" not in said


def test_columns_hides_the_rest_from_the_store_and_from_filters(lite, web):
    on(lite, web, items(1, salary=91234), columns=["id", "state", "seldom"])
    assert lite.peek() == items(1, seldom=None)
    assert "91234" not in lite.all_stored()
    assert "salary" in lite.refusal("peek", "Things", "--filter", "salary > 1")
    assert 'no row has had the column "seldom"' in lite("doctor")


@pytest.mark.parametrize(
    ("watch", "cause"),
    [
        ({"extraFilter": "stat = 'open'"}, "state"),
        ({"extraFilter": "id IN (SELECT key FROM documents)"}, "documents"),
        ({"extraFilter": "wakegate_digest > 0"}, "wakegate_digest"),
        ({"gate": {"tier1Expression": "deltas.t.sampleRecords.some(r => r.stat)"}}, "stat"),
        ({"includeRecordChanges": True}, "needs a table with capture"),
    ],
)
def test_validate_names_what_the_entity_cannot_do(lite, web, watch, cause):
    on(lite, web, items(1)).add("routine", watching(**watch))
    assert cause in lite.refusal("validate")


def test_a_routine_that_is_held_for_a_column_starts_once_a_row_has_it(lite, web):
    on(lite, web, items(1)).add("routine", watching(extraFilter="due IS NOT NULL"))
    assert lite.run_once() == []
    assert lite.status()["state"] == "held"
    web.pages["/"] = [*items(1), *items(2, due="today")]
    assert [each["deltas"]["t"]["sampleKeys"] for each in [*lite.run_once(), *lite.run_due()]] == [[2]]


def test_peek_shows_columns_and_rows(desk, web):
    on(desk, web, items(1, 2, 3, title="[bold]x\x1b[2J"))
    assert [row["id"] for row in desk.peek("--filter", "id > 1", "--limit", 1)] == [2]
    shown = desk("peek", "things")
    assert "integer, key" in shown and "[bold]x" in shown and "\x1b" not in shown
    desk.configure(entities={"Things": {"table": "tickets"}})
    desk.ticket(7)
    assert desk.peek() == [{"id": 7, "status": "open", "priority": 1}]


def test_init_tells_an_api_a_feed_a_page_and_a_folder_apart(lite, web):
    web.pages["/issues"] = {"total": 2, "data": {"all items": items(1, 2)}}
    web.pages["/news.xml"] = b'<?xml version="1.0"?><rss version="2.0"><channel></channel></rss>'
    web.pages["/about"] = "<p>Hello</p>"
    (lite.folder / "drop").mkdir()
    lite.file.unlink()
    lite("init", "--watch", f"{web.url}/issues", "--watch", f"{web.url}/news.xml")
    lite("init", "--watch", f"{web.url}/about", "--watch", "drop")
    entities = tomllib.loads(lite.file.read_text())["entities"]
    assert {name: each["kind"] for name, each in entities.items()} == {
        "issues": "http",
        "news": "feed",
        "about": "http",
        "drop": "files",
    }
    assert lite.json("peek", "issues")["rows"] == items(1, 2)
    assert "HTTP 404" in lite.refusal("init", "--watch", f"{web.url}/gone")


def test_a_header_may_come_from_the_environment(lite, web):
    on(lite, web, items(1))
    lite("peek", "Things", env={"WAKEGATE_ENTITIES__THINGS__HEADERS__AUTHORIZATION": f"Bearer {TOKEN}"})
    assert web.requests[-1][1]["Authorization"] == f"Bearer {TOKEN}"


def test_replicas_and_routines_share_one_fetch_and_none_is_made_for_a_paused_routine(pg_install, web):
    install, web.pages["/"] = pg_install, items(1)
    install.configure(entities={"Things": {"kind": "http", "url": web.url, "poll_seconds": 3600}})
    replicas = [install.start(), install.start()]
    for number in range(20):
        install.add(f"r{number}", watching(trigger={"onChange": True}, extraFilter=f"id <> {number + 10}"))
    eventually(lambda: not install.sql("SELECT 1 FROM user_routine WHERE accepted_revision <> revision"))
    web.pages["/"] = items(1, 2)
    install.sql("UPDATE entity SET next_fetch_at = now()")
    install.make_due()
    assert {wake["deltas"]["t"]["sampleKeys"][0] for wake in install.receiver.wait_for(20)} == {2}
    assert len(web.requests) == sum(each.metric("wakegate_fetches_total") for each in replicas) == 2
    for each in replicas:
        each.stop()
    install.sql("UPDATE user_routine SET status = 'Paused'; UPDATE entity SET next_fetch_at = now()")
    install.command("run", "--once")
    assert (len(web.requests), len(install.receiver.wakes)) == (2, 20)


def test_a_fetch_is_taken_over_from_a_replica_that_died(pg_install, web):
    install, web.pages["/"], stuck = pg_install, items(1), threading.Event()
    entity = {"kind": "http", "url": web.url, "poll_seconds": 0.1}
    install.configure(entities={"Things": entity}, lease_seconds=1)
    install.add("routine", watching(trigger={"onChange": True}))
    install.command("run", "--once")
    web.pages["/"] = lambda _: stuck.set() or threading.Event().wait(5)
    first = install.start()
    assert stuck.wait(30)
    first.kill()
    web.pages["/"] = items(1, 2)
    install.start()
    assert install.receiver.wait_for()[0]["deltas"]["t"]["sampleKeys"] == [2]


@pytest.mark.long
@pytest.mark.timeout(400)
def test_a_hundred_thousand_rows_take_less_than_500_mb(sqlite_install, web):
    install = sqlite_install
    web.pages["/"] = rows = [
        {"id": n, "title": f"Issue {n} " * 15, "user": {"name": f"u{n}"}} for n in range(100_000)
    ]
    install.configure(entities={"Things": {"kind": "http", "url": web.url, "poll_seconds": 0.5}})
    install.add("routine", watching(trigger={"onChange": True}))
    daemon = install.start()
    eventually(lambda: install.routine()["accepted_revision"], timeout=120)
    web.pages["/"] = rows[1:]
    assert eventually(lambda: install.receiver.wakes, timeout=120)[0]["deltas"]["t"]["removedKeys"] == [0]
    with open(f"/proc/{daemon.pid}/status") as status:
        assert next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) < 500_000


def test_may_watch_binds_an_agent_and_a_db_role_is_refused(lite, web, agent_of):  # noqa: F811
    on(lite, web, items(1)).configure(entities=lite.settings["entities"] | {"Tickets": {"table": "tickets"}})
    agent = agent_of(lite, may_watch=["things"])
    [described] = agent.own.describe_entities(*agent.who)
    assert "state" in str(described) and web.url not in str(described)
    assert agent.schedule(watchedEntities=[{"entityName": "Things"}])
    with pytest.raises(Invalid, match="may_watch"):
        agent_of(lite, may_watch=["Tickets"]).schedule(watchedEntities=[{"entityName": "Things"}])
    lite.add("bound", watching(), user_id=user(lite, "ann", db_role="reader"))
    assert "db_role" in lite.refusal("validate")


def test_exposure_keeps_the_rows_from_a_model(lite, web):
    with ModelServer() as model:
        model.say(Chat('{"wake": true, "reason": "new"}'))
        lite.configure(models={"default": model.chat_model()})
        lite("apply", lite.write("prompts: [{name: judge, template: '{{ deltas }}'}]"))
        on(lite, web, items("K-1"), exposure="keys").follow({"tier3WakePromptId": "judge"})
        web.pages["/"] = items("K-1", "K-2", note="confidential")
        lite.run_due()
    assert b"K-2" in model.requests[0].raw and b"confidential" not in model.requests[0].raw
