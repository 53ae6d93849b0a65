"""Run the demo, and tell what the daemon writes to its store."""

import asyncio
import secrets
import sqlite3
import tempfile
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path

from rich.console import Console
from rich.text import Text

from wakegate.cli.demo import tickets
from wakegate.daemon import logs
from wakegate.daemon.service import Daemon
from wakegate.routine.errors import Invalid
from wakegate.settings.load import load_settings
from wakegate.settings.root import Settings
from wakegate.store.database import Store
from wakegate.store.schema import migrate

CHECKS = 14
PATIENCE_SECONDS = 180
_COLOURS = {"wake": "bold green", "skip": "dim", "deferred": "yellow", "error": "red"}
_NO_MODEL = (
    "No model is set, so this shows tiers 0 and 1. For tiers 2 and 3, set WAKEGATE_MODELS__DEFAULT__MODEL "
    "(such as openai-chat:some-model), and ...__API_KEY or ...__BASE_URL."
)

console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)


def run_demo(serve: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="wakegate-demo-") as name, suppress(KeyboardInterrupt):
        asyncio.run(_demo(Path(name), serve))


async def _demo(folder: Path, serve: bool) -> None:
    # Only the models are taken from the environment: the demo must never touch a real store.
    (empty := folder / "wakegate.toml").touch()
    models = load_settings(empty).models
    queue, given = tickets.create(folder)
    logs.configure("critical")
    async with AsyncExitStack() as stack:
        stack.callback(queue.close)
        if serve:
            from wakegate.web.server import bind, serving

            listener = bind(Settings(listen="127.0.0.1:0"))
            given |= {
                "listen": f"127.0.0.1:{listener.getsockname()[1]}",
                "api_token": secrets.token_urlsafe(),
            }
        retry = {"attempts": 2, "first_delay_seconds": 1}
        settings = Settings.model_validate(given | {"models": models, "retry": retry, "drain_seconds": 2})
        store = stack.enter_context(closing(Store(settings.database_url.get_secret_value())))
        migrate(store)
        rows = stack.enter_context(closing(sqlite3.connect(folder / "wakegate.db", isolation_level=None)))
        tickets.add_routine(rows, with_model=bool(models))
        daemon = Daemon(settings, store)
        if serve:
            await stack.enter_async_context(serving(daemon, listener))
        daemon.start()
        stack.push_async_callback(daemon.stop)
        console.print(
            "One routine checks a ticket queue every second, and wakes an agent for urgent tickets.",
            style="bold",
        )
        console.print(
            f"Tiers 2 and 3 use {', '.join(each.model for each in models.values())}."
            if models
            else _NO_MODEL,
            end="\n\n",
        )
        await _play(queue, rows, with_model=bool(models))
        if serve:
            await _stay_open(queue, settings, given["api_token"])


async def _play(queue: sqlite3.Connection, rows: sqlite3.Connection, *, with_model: bool) -> None:
    events, tally = tickets.script(with_model=with_model), Counter[tuple[str, str]]()
    async for outcome, tier, reason in _checks(rows):
        tally[outcome, tier] += 1
        console.print(Text(f"check {tally.total():>2}  {outcome:<5} {tier}  {reason}", _COLOURS[outcome]))
        if outcome == "wake":
            console.print(Text(f"          agent: {await _reply(rows)}", "green"))
        if event := events.get(tally.total()):
            queue.execute(event[1])
            console.print(Text(f"        > {event[0]}", "cyan"))
        if tally.total() == CHECKS:
            break
    wakes = sum(count for (outcome, _), count in tally.items() if outcome == "wake")
    stopped = (
        f"{count} stopped at tier {tier[-1]}"
        for (outcome, tier), count in sorted(tally.items())
        if outcome == "skip"
    )
    console.print(f"\n{CHECKS} checks, {wakes} wakes: {', '.join(stopped)}.", style="bold")


async def _checks(rows: sqlite3.Connection) -> AsyncIterator[tuple[str, str, str]]:
    seen = None
    status = (
        "SELECT last_checked_at, state, last_error, last_outcome, last_tier, last_reason FROM routine_status"
    )
    while True:
        async with asyncio.timeout(PATIENCE_SECONDS):
            while (row := rows.execute(status).fetchone())[0] == seen and row[1] != "held":  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        if row[1] == "held":
            raise Invalid(f"the demo's routine is held: {row[2]}")
        seen = row[0]
        yield row[3:]


async def _reply(rows: sqlite3.Connection) -> str:
    latest = "SELECT coalesce(result_summary, error_message) FROM user_routine_run ORDER BY created_at DESC"
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not (reply := rows.execute(f"{latest} LIMIT 1").fetchone()[0]):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return str(reply)


async def _stay_open(queue: sqlite3.Connection, settings: Settings, token: str) -> None:
    from wakegate.web.console.sessions import sign_in_link

    console.print(
        f"\nThe console is open. This link signs you in for the next five minutes:\n{sign_in_link(settings)}"
    )
    console.print(f"After that, the token is {token}\nCtrl-C ends the demo.")
    for event in tickets.ordinary_day():
        await asyncio.sleep(1)
        if event:
            queue.execute(event[1])
