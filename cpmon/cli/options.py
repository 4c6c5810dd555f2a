"""The flags that the commands which replay a log have in common."""

import json
from typing import Annotated, Any

import typer

from cpmon.errors import InputError


def flag(text: str, metavar: str, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


def column(meaning: str) -> Any:
    return flag(f"The column that holds {meaning}.", "COLUMN")


Logs = Annotated[
    list[str], typer.Argument(metavar="LOG...", help="Files, folders or patterns.", show_default=False)
]
Labels = Annotated[list[str] | None, flag("Labels that are logged apart, by id.", "FILE")]
Calibration = Annotated[str | None, flag("Labelled rows to calibrate on.", "FILE")]
Warmup = Annotated[int | None, flag("Calibrate on the log's first N rows.", "N")]
LabelDelay = Annotated[
    str | None, flag("Reveal each label after N more predictions, or after a time such as 3d.", "N")
]
Format = Annotated[str | None, flag("The logger that wrote the files.", "NAME", "--format")]
Read = Annotated[list[str] | None, flag("A setting of the log format.", "KEY=VALUE")]
Score = Annotated[str | None, flag("The score, such as cqr or aps.", "NAME")]
Set = Annotated[list[str] | None, flag("An option of the method, such as gamma=0.01.", "KEY=VALUE", "--set")]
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
