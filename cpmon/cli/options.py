"""The flags that the commands which replay a log have in common."""

import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from cpmon.errors import InputError


def flag(text: str, metavar: str, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


def column(meaning: str) -> Any:
    return flag(f"The column that holds {meaning}.", "COLUMN")


def _page(path: Path | None) -> Path | None:
    """Refuse, before any work, a report that could not be written or that might replace a log."""
    if path and (path.suffix.lower() not in (".html", ".htm") or path.is_dir()):
        raise InputError(f"--report takes a file whose name ends in .html, but got {path}")
    if path and not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    return path


Set = Annotated[list[str] | None, flag("An option of the method, such as gamma=0.01.", "KEY=VALUE", "--set")]
Json = Annotated[bool, typer.Option("--json", help="Print the summary alone, as JSON.")]
Report = Annotated[
    Path | None, typer.Option(help="Write a report, as one page.", metavar="FILE.html", callback=_page)
]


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


def _inputs(
    log: Annotated[
        list[str], typer.Argument(metavar="LOG...", help="Files, folders or patterns.", show_default=False)
    ],
    labels: Annotated[list[str] | None, flag("Labels that are logged apart, by id.", "FILE")] = None,
    calibration: Annotated[str | None, flag("Labelled rows to calibrate on.", "FILE")] = None,
    warmup: Annotated[int | None, flag("Calibrate on the log's first N rows.", "N")] = None,
    label_delay: Annotated[
        str | None, flag("Reveal each label after N more predictions, or after a time such as 3d.", "N")
    ] = None,
    format: Annotated[str | None, flag("The logger that wrote the files.", "NAME")] = None,
    read: Annotated[list[str] | None, flag("A setting of the log format.", "KEY=VALUE")] = None,
    alpha: Annotated[
        list[float] | None, flag("The target miss rate, 0.1 by default. A replay takes several.", "A")
    ] = None,
    score: Annotated[str | None, flag("The score, such as cqr or aps.", "NAME")] = None,
    words: Set = None,
    by: Annotated[str | None, flag("Monitor each value of this column independently.", "COLUMN")] = None,
    segment: Annotated[str | None, flag("Report coverage for each value of this column.", "COLUMN")] = None,
    calibrate_per: Annotated[
        str | None, flag("Give each segment or class its own threshold, or pool all.", "WHAT")
    ] = None,
    max_segments: Annotated[
        int | None, flag("How many segments are kept apart, 100 by default.", "N")
    ] = None,
    max_pending: Annotated[int | None, flag("How many predictions may await a label.", "N")] = None,
    label_horizon: Annotated[
        str | None, flag("The time within which labels come, if not to be estimated.", "TIME")
    ] = None,
    seed: Annotated[int | None, flag("Seeds the scores that are randomised.", "N")] = None,
    id: Annotated[list[str] | None, column("the id, or several, as in store,day")] = None,
    prediction: Annotated[str | None, column("the model's number")] = None,
    probabilities: Annotated[
        str | None, flag("What precedes the class in probability columns.", "PREFIX")
    ] = None,
    features: Annotated[str | None, flag("The features, as in a,b,c*.", "COLUMNS")] = None,
    lower: Annotated[str | None, column("the served lower bound")] = None,
    upper: Annotated[str | None, column("the served upper bound")] = None,
    label: Annotated[str | None, column("the outcome")] = None,
    timestamp: Annotated[str | None, column("the time of the prediction")] = None,
    label_timestamp: Annotated[str | None, column("the time when the label was known")] = None,
    label_probability: Annotated[
        str | None, column("the chance that the row was picked for labelling")
    ] = None,
    model_version: Annotated[str | None, column("the version of the model that answered")] = None,
) -> dict[str, Any]:
    """Turn the shared flags into arguments of `cpmon.replay`, where None stands for the default."""
    given = dict(locals())
    del given["read"], given["words"]
    return given | {
        "id": id and ",".join(id),
        "reading": pairs(read, "--read"),
        "options": pairs([word for word in words or () if "=" in word], "--set") or None,
        "set": next((word for word in words or () if "=" not in word), None),
    }


def reads_log(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags that say what a log holds. Its first argument gets what `_inputs` returns."""
    shared = inspect.signature(_inputs).parameters
    (log, *flags), (_, *own) = shared.values(), inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(_inputs(**{name: given.pop(name) for name in shared}), **given)

    run.__signature__ = inspect.Signature([log, *own, *flags])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in (log, *own, *flags)}
    return run
