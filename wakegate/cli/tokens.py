"""The commands for agents' tokens."""

from typing import Annotated

import typer

from wakegate.cli.options import Config, Json

app = typer.Typer(help="Create, list and revoke agents' tokens for the API and MCP.", no_args_is_help=True)


@app.command()
def create(
    agent: Annotated[str, typer.Argument(metavar="AGENT", help="An agent of the settings.")],
    owner: Annotated[str | None, typer.Option(metavar="NAME", help="The user for whom it acts.")] = None,
    description: Annotated[str | None, typer.Option(metavar="TEXT", help="What it is for.")] = None,
    config: Config = None,
) -> None:
    """Print a new token that reaches one agent's routines for one owner."""
    from wakegate.cli import screen, session
    from wakegate.operations import tokens

    with session.opened(config, create=True, logs=False) as parts:
        secret, token = tokens.mint(parts.settings, parts.store, agent, owner, description)
    screen.say(secret)
    screen.aside(f"It cannot be shown again. To end it: wakegate token revoke {token.id}")
    if cause := token.fault or (not parts.settings.api_token and "the settings have no api_token"):
        screen.complain(f"it does not work yet: {cause}", "warning")


@app.command("list")
def list_(as_json: Json = False, config: Config = None) -> None:
    """List the tokens, without their secrets."""
    from wakegate.cli import screen, session
    from wakegate.operations import tokens

    with session.opened(config, logs=False) as parts:
        found = tokens.every(parts.settings, parts.store)
    if as_json:
        screen.json(found)
        return
    rows = (
        (t.id, t.agent, t.owner or "", f"{t.created_at:%Y-%m-%d}", t.fault or "works", t.description or "")
        for t in found.items
    )
    screen.table(("id", "agent", "owner", "created", "state", "description"), rows)


@app.command()
def revoke(
    token: Annotated[str, typer.Argument(metavar="ID", help="As `wakegate token list` shows it.")],
    config: Config = None,
) -> None:
    """End a token at once, on every replica."""
    from wakegate.cli import screen, session
    from wakegate.operations import tokens

    with session.opened(config, logs=False) as parts:
        tokens.revoke(parts.store, token)
    screen.say("Revoked.")
