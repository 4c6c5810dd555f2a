"""`cpmon serve`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from cpmon.errors import InputError

PORT = 8750


def serve(
    config: Annotated[Path | None, typer.Option(help="A TOML file of monitors.", metavar="FILE")] = None,
    state: Annotated[Path, typer.Option(help="Where state is kept.", metavar="DIR")] = Path("cpmon-state"),
    host: Annotated[str, typer.Option(help="Any address but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 picks a free one.", min=0, max=65535, metavar="N")] = PORT,
    token_file: Annotated[
        Path | None, typer.Option(help="Holds the token, in place of CPMON_TOKEN.", metavar="FILE")
    ] = None,
    reset: Annotated[
        list[str] | None,
        typer.Option(help="Start these monitors afresh if their state cannot be resumed.", metavar="PATTERN"),
    ] = None,
) -> None:
    """Run monitors behind HTTP, with durable state and Prometheus metrics."""
    from cpmon.service import server, settings

    token = token_file.read_text("latin-1") if token_file else os.environ.get("CPMON_TOKEN")
    if token is not None and not ((token := token.strip()) and token.isascii() and token.isprintable()):
        raise InputError(f"{token_file or 'CPMON_TOKEN'} must hold the token, as one line of ASCII text")
    chosen = settings.read(config) if config else settings.Settings()
    server.serve(chosen, state, host, port, token, reset or ())
