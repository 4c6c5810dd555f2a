"""The flags that the commands which replay a log have in common."""

import functools
import inspect
import json
from collections.abc import Callable
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import typer

from cpmon.errors import InputError


def flag(text: str, metavar: str, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


def _page(path: Path | None) -> Path | None:
    """Refuse, before any work, a report that could not be written or that might replace a log."""
    if path and (path.suffix.lower() not in (".html", ".htm") or path.is_dir()):
        raise InputError(f"--report takes a file whose name ends in .html, but got {path}")
    if path and not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    return path


_SET_HELP = "An option of the method, such as gamma=0.01."
Set = Annotated[list[str] | None, flag(_SET_HELP, "KEY=VALUE", "--set")]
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


_SHARED_FLAGS: dict[str, tuple[Any, str, str]] = {
    "labels": (list[str], "FILE", "Labels that are logged apart, by id."),
    "calibration": (str, "FILE", "Labelled rows to calibrate on."),
    "warmup": (int, "N", "Calibrate on the log's first N rows."),
    "label_delay": (str, "N", "Reveal each label after N more predictions, or after a time such as 3d."),
    "format": (str, "NAME", "The logger that wrote the files."),
    "read": (list[str], "KEY=VALUE", "A setting of the log format."),
    "alpha": (list[float], "A", "The target miss rate, 0.1 by default. A replay takes several."),
    "max_error": (float, "E", "Answer or defer each row of a classifier, with this share of answers wrong."),
    "answerer": (str, "NAME", "The plugin that decides which rows are answered."),
    "score": (str, "NAME", "The score, such as cqr or aps."),
    "set": (list[str], "KEY=VALUE", _SET_HELP),
    "by": (str, "COLUMN", "Monitor each value of this column independently."),
    "segment": (str, "COLUMN", "Report coverage for each value of this column."),
    "calibrate_per": (str, "WHAT", "Give each segment or class its own threshold, or pool all."),
    "max_segments": (int, "N", "How many segments are kept apart, 100 by default."),
    "max_pending": (int, "N", "How many predictions may await a label."),
    "label_horizon": (str, "TIME", "The time within which labels come, if not to be estimated."),
    "observers": (str, "NAMES", "Observers to run beside the default ones, as in a,b."),
    "examples": (bool, "", "Whether incidents show some of their rows, as they do by default."),
    "served": (str, "NAME", "The sets that the verdict follows: the method's name, baseline or logged."),
    "detector": (str, "NAMES", "The regime's detector, or several, as in evidence,mine."),
    "seed": (int, "N", "Seeds the scores that are randomised."),
    "id": (list[str], "COLUMN", "The column that holds the id, or several, as in store,day."),
    "prediction": (str, "COLUMN", "The column that holds the model's number."),
    "probabilities": (str, "PREFIX", "What precedes the class in probability columns, or one column of all."),
    "logits": (str, "PREFIX", "The same for logits, logit_ by default."),
    "classes": (str, "NAMES", "The classes of a list of outputs, in order, as in cat,dog,fox."),
    "features": (str, "COLUMNS", "The features, as in a,b,c*."),
    "lower": (str, "COLUMN", "The column that holds the served lower bound."),
    "upper": (str, "COLUMN", "The column that holds the served upper bound."),
    "label": (str, "COLUMN", "The column that holds the outcome."),
    "timestamp": (str, "COLUMN", "The column that holds the time of the prediction."),
    "label_timestamp": (str, "COLUMN", "The column that holds the time when the label was known."),
    "label_probability": (str, "COLUMN", "The column that holds the row's probability of being labelled."),
    "model_version": (str, "COLUMN", "The column that holds the version of the model that answered."),
}
"""The type, the placeholder and the help of each flag that says what a log holds."""
_Log = Annotated[
    list[str], typer.Argument(metavar="LOG...", help="Files, folders or patterns.", show_default=False)
]


def _replay_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """Turn the shared flags into arguments of `cpmon.replay`, where None stands for the default."""
    read, words = given.pop("read"), given["set"] or ()
    return given | {
        "log": given["log"] or None,
        "id": given["id"] and ",".join(given["id"]),
        "reading": pairs(read, "--read"),
        "options": pairs([word for word in words if "=" in word], "--set") or None,
        "set": next((word for word in words if "=" not in word), None),
    }


def reads_log(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a log and the shared flags. Its first argument gets them as those of `cpmon.replay`."""
    _, *own = inspect.signature(command).parameters.values()
    resumes = any(each.name == "state" for each in own)
    default = None if resumes else Parameter.empty
    log = Parameter("log", Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=_Log)
    flags = [
        Parameter(name, log.kind, default=None, annotation=Annotated[kind | None, flag(text, metavar)])
        for name, (kind, metavar, text) in _SHARED_FLAGS.items()
    ]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(_replay_arguments({name: given.pop(name) for name in ("log", *_SHARED_FLAGS)}), **given)

    run.__signature__ = inspect.Signature([log, *own, *flags])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in (log, *own, *flags)}
    return run
