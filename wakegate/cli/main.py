"""The `wakegate` command. Each command imports what it needs when it runs, so that --help stays quick."""

import sys
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(help="Let AI agents sleep until something matters.", pretty_exceptions_enable=False)

Config = Annotated[Path | None, typer.Option("--config", "-c", help="The settings file.")]


@app.command()
def run(config: Config = None, once: bool = False) -> None:
    """Run the daemon."""
    from wakegate.cli.running import run_daemon

    run_daemon(config, once=once)


@app.command()
def migrate(config: Config = None) -> None:
    """Create or upgrade the store's tables."""
    from wakegate.settings.load import load_settings
    from wakegate.store import schema
    from wakegate.store.database import Store

    schema.migrate(Store(load_settings(config).database_url.get_secret_value()))


def main() -> None:
    try:
        app()
    except ValueError as error:
        sys.exit(f"error: {error}")
