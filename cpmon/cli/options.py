"""The flags that the commands which replay a log have in common."""

import json
from typing import Annotated, Any

import typer

from cpmon.errors import InputError


def _flag(text: str, panel: str, metavar: str, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False, rich_help_panel=panel)


def column(meaning: str) -> Any:
    return _flag(f"The column that holds {meaning}.", "Columns", "COLUMN")


Logs = Annotated[
    list[str], typer.Argument(metavar="LOG...", help="Files, folders or patterns.", show_default=False)
]
Labels = Annotated[list[str] | None, _flag("Labels that are logged apart, by id.", "Input", "FILE")]
Calibration = Annotated[str | None, _flag("Labelled rows to calibrate on.", "Input", "FILE")]
Warmup = Annotated[int | None, _flag("Calibrate on the log's first N rows.", "Input", "N")]
LabelDelay = Annotated[
    str | None, _flag("Reveal each label after N more predictions, or after a time such as 3d.", "Input", "N")
]
Format = Annotated[str | None, _flag("The logger that wrote the files.", "Input", "NAME", "--format")]
Read = Annotated[list[str] | None, _flag("A setting of the log format.", "Input", "KEY=VALUE")]
Score = Annotated[str | None, _flag("The score, such as cqr or aps.", "Method", "NAME")]
Set = Annotated[
    list[str] | None, _flag("An option of the method, such as gamma=0.01.", "Method", "KEY=VALUE", "--set")
]
Json = Annotated[bool, typer.Option("--json", help="Print the summary alone, as JSON.")]


def pairs(given: list[str] | None, flag: str) -> dict[str, Any]:
    """Read KEY=VALUE words. A value is JSON if it can be, and else text."""
    settings = {}
    for word in given or ():
        key, equals, text = word.partition("=")
        if not equals:
            raise InputError(f"{flag} takes KEY=VALUE, but got {word!r}")
        try:
            settings[key.strip()] = json.loads(text)
        except ValueError:
            settings[key.strip()] = text
    return settings
