"""Draws a summary, and progress, on the terminal. Users' text is never read as markup or control codes."""

import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from numba.core import event
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table
from rich.text import Text

from cpmon import story
from cpmon.errors import CalibrationWarning
from cpmon.simulator import Act
from cpmon.story import Summary, percent

SHOWN_EVENTS, SHOWN_ROWS, SHOWN_SLICES = 14, 16, 5
_STYLES = {"ok": "green", "failing": "red", "unknown": "yellow", "alarm": "red", "recovered": "green"}


def text(words: object, style: str = "") -> Text:
    return Text("".join(each if each.isprintable() else repr(each)[1:-1] for each in str(words)), style)


class _Compiling(event.Listener):  # type: ignore[misc]
    """Says once that numba is compiling, which it does on the first run only."""

    def __init__(self, console: Console) -> None:
        self._console, self._said = console, False

    def on_start(self, _: Any) -> None:
        if not self._said:
            self._console.print("Compiling for this machine, once; later runs start at once.", style="dim")
        self._said = True

    def on_end(self, _: Any) -> None:
        pass


@contextmanager
def progress() -> Iterator[Callable[[int, int], None]]:
    """Show a bar on standard error, if that is a terminal. Yields what moves it."""
    console = Console(stderr=True)
    with (
        Progress(console=console, transient=True, disable=not console.is_terminal) as bar,
        event.install_listener("numba:compile", _Compiling(console)),
        warnings.catch_warnings(action="ignore", category=CalibrationWarning),  # the summary has it
    ):
        task = bar.add_task("Replaying", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total or None)


def tell_story(acts: Sequence[Act]) -> None:
    table = Table(
        Column("from row", justify="right"), "what is simulated", box=box.SIMPLE_HEAD, pad_edge=False
    )
    for place, act in enumerate(acts):
        table.add_row(f"{sum(earlier.rows for earlier in acts[:place]):,}", f"{act.regime}: {act.what}")
    Console().print(table)


def show(summary: Summary, as_json: bool) -> None:
    if as_json:
        for warning in summary.get("warnings", ()):
            Console(stderr=True).print(text(warning, "bold red"))
        print(json.dumps(summary, indent=2, allow_nan=False))
        return
    console = Console(highlight=False)
    verdict = text(f" {summary['verdict'].upper()} ", f"bold reverse {_STYLES[summary['verdict']]}")
    console.print(verdict, text(summary["name"], "bold"))
    console.print(text(story.headline(summary)))
    for warning in summary.get("warnings", ()):
        console.print(text(warning, "bold red"))
    console.print(_methods(summary))
    if summary["parts"]:
        console.print(_parts(summary))
    for kind in ("classes", "segments"):
        if summary[kind]:
            console.print(_slices(summary, kind))
    if events := story.timeline(summary):
        console.print(_timeline(events))
    console.print(text(_counts(summary)))
    for note in summary["notes"]:
        console.print(text(note, "dim"))


def _methods(summary: Summary) -> Table:
    figures = (Column(name, justify="right") for name in ("coverage", "lately", "mean size", "infinite"))
    table = Table("method", *figures, "state", box=box.SIMPLE_HEAD, pad_edge=False)
    for name, method in summary["methods"].items():
        table.add_row(
            text(f"{name} (served)" if name == summary["served"] else name),
            percent(method["coverage"]),
            percent(method["recent_coverage"]),
            "–" if method["mean_size"] is None else f"{method['mean_size']:,.4g}",
            percent(method["infinite"]),
            text(method["verdict"], _STYLES[method["verdict"]]),
        )
    return table


def _parts(summary: Summary) -> Table:
    """Show each group, version and alpha, the failing ones first."""
    table = Table("", "labelled", *summary["methods"], "regime", "state", box=box.SIMPLE_HEAD, pad_edge=False)
    parts = sorted(summary["parts"], key=lambda part: part["verdict"] != "failing")
    for part in parts[:SHOWN_ROWS]:
        name = f"{story.name_of(part)} at {story.target(part)}".removeprefix(" at ")
        coverages = (
            percent(part["methods"].get(method, {}).get("coverage")) for method in summary["methods"]
        )
        state = text("retired", "dim") if part["retired"] else text(part["verdict"], _STYLES[part["verdict"]])
        table.add_row(text(name), f"{part['labelled']:,}", *coverages, part["regime"], state)
    table.caption = f"and {len(parts) - SHOWN_ROWS:,} more" if len(parts) > SHOWN_ROWS else None
    return table


def _slices(summary: Summary, kind: str) -> Table:
    table = Table(f"worst {kind}", "labelled", *summary["methods"], box=box.SIMPLE_HEAD, pad_edge=False)
    for name, methods in story.worst(summary, kind)[:SHOWN_SLICES]:
        coverages = (percent(methods[method]["coverage"]) for method in summary["methods"])
        table.add_row(text(name), f"{methods[summary['served']]['labelled']:,}", *coverages)
    return table


def _timeline(events: list[tuple[int, str, str]]) -> Table:
    table = Table(Column("row", justify="right"), "event", "", box=box.SIMPLE_HEAD, pad_edge=False)
    half = SHOWN_EVENTS // 2
    for place, (row, kind, detail) in enumerate(events):
        if place < half or place >= len(events) - half:
            table.add_row(f"{row:,}", text(kind, _STYLES.get(kind, "cyan")), text(detail))
        elif place == half:
            table.add_row("", "", text(f"{len(events) - SHOWN_EVENTS:,} more; --json lists them", "dim"))
    return table


def _counts(summary: Summary) -> str:
    counts = ", ".join(
        f"{summary[key]:,} {key}" for key in ("predictions", "labelled", "pending", "rejected")
    )
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in summary["rejected_reasons"].items())
    now = (
        f" The regime is {summary['regime']}, and {summary['method']} makes the sets."
        if summary["regime"]
        else ""
    )
    return f"{counts}{f' ({reasons})' if reasons else ''}.{now}"
