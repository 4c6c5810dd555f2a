"""The command line. Commands import what they need when they run, so that `--help` answers at once."""

import sys

import typer

from cpmon.cli import compare, demo, export, plugins, replay, serve
from cpmon.errors import CpmonError

app = typer.Typer(
    help="Conformal intervals, regime detection and coverage alerts for deployed models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo.demo)
app.command()(replay.replay)
app.command()(compare.compare)
app.command()(serve.serve)
app.add_typer(export.app, name="export")
app.add_typer(plugins.app, name="plugins")


def main() -> None:
    """Run a command. Bad input exits with 2 and one message."""
    try:
        app()
    except (CpmonError, OSError) as error:
        print(f"cpmon: {error}", file=sys.stderr)
        sys.exit(2)
