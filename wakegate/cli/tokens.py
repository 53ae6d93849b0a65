"""The commands for agents' and operators' tokens."""

from typing import Annotated

import typer

from wakegate.cli.options import Config, Json
lazy from wakegate.cli import session, terminal
lazy from wakegate.operations import tokens

commands = typer.Typer(
    help="Create, list and revoke the tokens of agents and operators.", no_args_is_help=True
)


@commands.command()
def create(
    agent: Annotated[str | None, typer.Argument(metavar="AGENT", help="An agent of the settings.")] = None,
    owner: Annotated[str | None, typer.Option(metavar="NAME", help="The user for whom it acts.")] = None,
    operator: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="In place of AGENT: a person, whose edits bear this name."),
    ] = None,
    description: Annotated[str | None, typer.Option(metavar="TEXT", help="What it is for.")] = None,
    config: Config = None,
) -> None:
    """Print a new token that reaches one agent's routines for one owner, or an operator's."""
    if (agent is None) == (operator is None) or (owner and not agent):
        raise typer.BadParameter("give either AGENT, with its --owner, or --operator")
    with session.opened(config, create=True, logs=False) as app:
        if agent is None:
            secret, token = tokens.mint_operator(app.store, operator or "", description)
        else:
            secret, token = tokens.mint(app.settings, app.store, agent, owner, description)
    terminal.say(secret)
    terminal.aside(f"It cannot be shown again. To end it: wakegate token revoke {token.id}")
    if cause := token.fault or (not app.settings.api_token and "the settings have no api_token"):
        terminal.print_error(f"it does not work yet: {cause}", "warning")


@commands.command("list")
def list_(as_json: Json = False, config: Config = None) -> None:
    """List the tokens, without their secrets."""
    with session.opened(config, logs=False) as app:
        found = tokens.every(app.settings, app.store)
    if as_json:
        terminal.json(found)
        return
    rows = (
        (
            t.id,
            t.agent or "",
            t.owner or "",
            t.operator or "",
            f"{t.created_at:%Y-%m-%d}",
            t.fault or "works",
            t.description or "",
        )
        for t in found.items
    )
    terminal.table(("id", "agent", "owner", "operator", "created", "state", "description"), rows)


@commands.command()
def revoke(
    token: Annotated[str, typer.Argument(metavar="ID", help="As `wakegate token list` shows it.")],
    config: Config = None,
) -> None:
    """End a token at once, on every replica."""
    with session.opened(config, logs=False) as app:
        tokens.revoke(app.store, token)
    terminal.say("Revoked.")
