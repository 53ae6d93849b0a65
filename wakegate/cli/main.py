"""The `wakegate` command. The commands' imports are lazy, so that --help stays quick."""

import atexit
import gc
import io
import sys
from typing import Annotated, Any
lazy from importlib.metadata import version

import typer
from typer.core import TyperGroup

from wakegate.cli import control, files, inspection, installation, tokens
from wakegate.cli.options import Config
lazy from wakegate.cli import terminal
lazy from wakegate.operations.results import in_words


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """A user's mistake is one line and exit status 1; only wakegate's own faults show a traceback."""
        try:
            return super().invoke(ctx)
        except typer.Exit, typer.Abort, typer.TyperException, BrokenPipeError:
            raise
        except Exception as error:
            if not (cause := in_words(error)):
                raise
            terminal.print_error(cause)
            raise typer.Exit(1) from None

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [(name.ljust(9), self.commands[name].get_short_help_str(90)) for name in commands]
                )


_SECTIONS: dict[str, dict[str, Any]] = {
    "Set up": {
        "demo": installation.demo,
        "init": installation.init,
        "migrate": installation.migrate,
        "run": installation.run,
        "doctor": installation.doctor_,
        "token": tokens.commands,
        "uninstall": installation.uninstall,
    },
    "Define": {
        "apply": files.apply_,
        "export": files.export_,
        "validate": files.validate,
        "delete": control.delete,
        "restore": control.restore,
        "schema": files.schema,
    },
    "Look": {
        "list": inspection.list_,
        "show": inspection.show,
        "explain": inspection.explain_,
        "peek": inspection.peek,
        "checks": inspection.checks,
        "runs": inspection.runs,
        "revisions": inspection.revisions,
    },
    "Act": {
        "wake": control.wake,
        "signal": control.signal,
        "pause": control.pause,
        "resume": control.resume,
        "retry": control.retry,
        "cancel": control.cancel,
    },
    "Tune": {
        "backtest": inspection.backtest_,
        "quality": inspection.quality,
        "label": control.label,
        "eval": inspection.evaluate,
    },
}

# Help is plain text, since importing Rich's renderer would double the time that it takes.
app = typer.Typer(
    name="wakegate",
    cls=_Commands,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for _section in _SECTIONS.values():
    for _name, _command in _section.items():
        if isinstance(_command, typer.Typer):
            app.add_typer(_command, name=_name)
        else:
            app.command(_name)(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"wakegate {version('wakegate')}")
        raise typer.Exit


@app.callback()
def _before(
    ctx: typer.Context,
    config: Config = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Let AI agents sleep until something matters."""
    if config:
        command = {"config": config}
        ctx.default_map = {
            name: dict.fromkeys(getattr(each, "commands", ()), command) | command
            for name, each in getattr(ctx.command, "commands", {}).items()
        }


def main() -> None:
    # Imports and large lists make many objects and little garbage.
    gc.set_threshold(200_000, 20, 20)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="wakegate")
