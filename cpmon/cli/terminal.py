"""Draws a summary, and progress, on the terminal. Users' text is never read as markup or control codes."""

import json
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from numba.core import event
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table
from rich.text import Text

from cpmon.errors import CalibrationWarning
from cpmon.replays import Replay
from cpmon.report import incidents
from cpmon.report.examples import Examples
from cpmon.report.series import Series, capture
from cpmon.simulator import Phase
from cpmon.watch import explanation
from cpmon.watch.explanation import Summary, number, percent

SHOWN_CHANGES, SHOWN_PARTS, SHOWN_SLICES, SHOWN_OPEN, SHOWN_CLOSED = 5, 10, 5, 10, 3
SHOWN_EXAMPLES, WITH_EXAMPLES = 3, 3
"""So many examples are shown, of so many open incidents."""
WIDEST, STRIP = 120, 60
"""The most characters in a line, and in a strip."""
_STYLES = {"ok": "green", "failing": "red", "at_risk": "dark_orange", "unknown": "yellow", "retired": "dim"}


def text(words: object, style: str = "") -> Text:
    return Text(explanation.printable(words), style)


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


def show_phases(phases: Sequence[Phase]) -> None:
    table = _table(">from row", "regime", "what is simulated")
    for place, phase in enumerate(phases):
        table.add_row(f"{sum(earlier.rows for earlier in phases[:place]):,}", phase.regime, phase.what)
    _console().print(table, "")


def show(result: Replay, as_json: bool) -> None:
    """Print a replay's summary. Its length does not grow with the number of incidents, changes or groups."""
    summary = result.summary
    if as_json:
        _print_json(summary)
        return
    console = _console()
    verdict = text(
        f" {summary['verdict'].replace('_', ' ').upper()} ", f"bold reverse {_STYLES[summary['verdict']]}"
    )
    console.print(verdict, text(summary["name"], "bold"))
    console.print(text(headline := explanation.headline(summary)))
    for warning in summary.get("warnings", ()):
        console.print(text(warning, "bold red"))

    findings = explanation.findings(summary) | incidents.verified(summary) | explanation.performance(summary)
    said = " ".join([headline, *findings.values()])
    tables = [_findings(findings), _incidents(summary, said), _methods(summary), _parts(summary)]
    tables += [_slices(summary, "classes"), _slices(summary, "segments")]
    changes: list[explanation.Spell] = []
    for series in capture(result.monitor, 1).drawn:
        changes = series.spells()[1:]
        tables += [_strips(series, console.width), _changes(changes)]
    for table in tables:
        if table.row_count:
            console.print("", table)
    console.print("", text(_counts(summary)), sep="\n")
    for note in (*explanation.caveats(changes[-SHOWN_CHANGES:]), *summary["notes"]):
        console.print(text(note, "dim"))


def show_comparison(comparison: Summary, as_json: bool) -> None:
    if as_json:
        _print_json(comparison)
        return
    console, scored = _console(), comparison["task"] == "regression"
    headings = ["coverage", "worst window", "mean size", *["interval score"] * scored, "infinite", "rows/s"]
    table = _table("method", *(f">{heading}" for heading in headings))
    for row in comparison["methods"]:
        table.add_row(
            text(row["method"]),
            text(percent(row["coverage"]) + " *"[not row["holds"]], "" if row["holds"] else "red"),
            percent(row["worst_window"]),
            number(row["mean_size"]),
            *[number(row["interval_score"])] * scored,
            percent(row["infinite"]),
            number(row["rows_per_second"] and float(f"{row['rows_per_second']:.2g}")),
        )
    console.print(
        f"{comparison['predictions']:,} predictions, {comparison['labelled']:,} labelled, "
        f"against a target of {explanation.target(comparison)}. Best first; * falls short of the target.\n"
    )
    console.print(table, "")
    for warning in comparison["warnings"]:
        console.print(text(warning, "bold red"))
    skipped = (f"Skipped {name}: {reason}" for name, reason in comparison["skipped"].items())
    for note in (*skipped, *comparison["notes"]):
        console.print(text(note, "dim"))


def _console() -> Console:
    return Console(highlight=False, width=min(Console().width, WIDEST))


def _print_json(document: Mapping[str, Any]) -> None:
    for warning in document.get("warnings", ()):
        Console(stderr=True).print(text(warning, "bold red"))
    print(json.dumps(document, indent=2, allow_nan=False))


def _table(*headings: str) -> Table:
    """Return a table without rules. A heading that starts with `>` is of figures, which go to the right."""
    columns = (
        Column(text(each.removeprefix(">")), justify="right" if each[:1] == ">" else "left", overflow="fold")
        for each in headings
    )
    return Table(
        *columns,
        box=None,
        pad_edge=False,
        show_header=any(headings),
        caption_justify="left",
        caption_style="dim",
    )


def _findings(findings: Mapping[str, str]) -> Table:
    table = _table("", "")
    table.columns[0].no_wrap = True
    for heading, words in findings.items():
        table.add_row(text(heading, "bold"), text(words))
    return table


def _incidents(summary: Summary, said: str) -> Table:
    """List the incidents. An open one brings those of its words that have not been `said` above."""
    table, entries = _table("incident", ""), incidents.entries(summary)
    table.columns[0].no_wrap = True
    shown = [each for each in entries if each.is_open][:SHOWN_OPEN]
    shown += [each for each in entries if not each.is_open][:SHOWN_CLOSED]
    for place, each in enumerate(shown):
        name = text(f"{each.id} {each.kind}", _STYLES[each.tone])
        table.add_row(name, text(f"{each.when}; {each.where}", "bold" if each.is_open else "dim"))
        for words in each.what, each.advice:
            if each.is_open and words not in said:
                table.add_row("", text(words))
        if each.is_open and place < WITH_EXAMPLES and (examples := each.examples(SHOWN_EXAMPLES)).rows:
            table.add_row(text("examples", "dim"), _examples(examples))
    if len(entries) > len(shown):
        table.caption = f"and {len(entries) - len(shown):,} more; see --report or --json"
    return table


def _examples(examples: Examples) -> Table:
    table = _table()
    table.show_header = True
    for heading in examples.headings:
        table.add_column(text(heading), header_style="dim", overflow="fold")
    for row in examples.rows:
        table.add_row(*map(text, row))
    return table


def _methods(summary: Summary) -> Table:
    table = _table("method", ">coverage", ">lately", ">mean size", ">infinite", ">alarms", "state")
    for name, method in summary["methods"].items():
        table.add_row(
            text(f"{name} (served)" if name == summary["served"] else name),
            percent(method["coverage"]),
            percent(method["recent_coverage"]),
            number(method["mean_size"]),
            percent(method["infinite"]),
            f"{sum(alarm['method'] == name for alarm in summary['alarms']):,}",
            text(method["verdict"], _STYLES[method["verdict"]]),
        )
    return table


def _parts(summary: Summary) -> Table:
    """Show each group, version and alpha with its recent coverage."""
    parts = explanation.ranked(summary) if summary["parts"] else []
    headings = "lately, for", ">labelled", *(f">{name}" for name in summary["methods"]), "regime", "state"
    rows = []
    for part in parts[:SHOWN_PARTS]:
        recent = (
            percent(part["methods"].get(name, {}).get("recent_coverage")) for name in summary["methods"]
        )
        state = "retired" if part["retired"] else part["verdict"]
        cells = (
            f"{part['labelled']:,}",
            *recent,
            part["regime"],
            text(state.replace("_", " "), _STYLES[state]),
        )
        rows.append((part, [text(explanation.title(part)), *cells]))
    table = _ranking(headings, rows)
    table.caption = f"and {len(parts) - SHOWN_PARTS:,} more" if len(parts) > SHOWN_PARTS else None
    return table


def _slices(summary: Summary, kind: str) -> Table:
    """Show each method's recent coverage, and the served one's over all labels."""
    headings = f"worst {kind}, lately", ">labelled", *(f">{name}" for name in summary["methods"]), ">in all"
    rows = []
    for name, methods in explanation.worst(summary, kind)[:SHOWN_SLICES]:
        served = methods[summary["served"]]
        recent = (percent(methods[method]["recent_coverage"]) for method in summary["methods"])
        cells = f"{served['recent_labelled']:,}", *recent, percent(served["coverage"])
        rows.append((served, [text(name), *cells]))
    return _ranking(headings, rows)


def _ranking(headings: Sequence[str], rows: Sequence[tuple[Summary, list[Any]]]) -> Table:
    """Each row has its figures and its cells. A last column says why it is ranked high, if any row has a reason."""
    reasons = [explanation.trouble(figures) for figures, _ in rows]
    table = _table(*headings, *["why"] * any(reasons))
    for (_, cells), reason in zip(rows, reasons, strict=True):
        table.add_row(*cells, *[text(reason)] * any(reasons))
    return table


def _strips(series: Series, width: int) -> Table:
    """Draw a part's life as a line for the regime and one for each method's alarms, if anything happened."""
    part, spells, first, end = series.part, series.spells(), int(series.edges[0]), series.end
    cells = max(min(STRIP, width - max(map(len, part["methods"])) - 4), 10)
    edges = [first + (end - first) * cell / cells for cell in range(cells + 1)]

    def shares(spans: Sequence[tuple[int, int]]) -> list[float]:
        return [
            sum(max(min(stop, right) - max(start, left), 0) for start, stop in spans) / (right - left)
            for left, right in pairwise(edges)
        ]

    table = _table("", (origin := f"row {first:,} ") + f"{end:,}".rjust(cells - len(origin)))
    table.title = text(explanation.title(part), "bold") if "retired" in part else None
    table.title_justify = "left"
    if not (part["alarms"] or part["regime_changes"]):
        return table
    marks = {spell.regime: "." if spell.regime == "stationary" else spell.regime[0] for spell in spells}
    if marks:
        held = {name: shares([spell[:2] for spell in spells if spell.regime == name]) for name in marks}
        longest = (max((held[name][cell], mark) for name, mark in marks.items()) for cell in range(cells))
        table.add_row("regime", text("".join(mark if share else " " for share, mark in longest), "cyan"))
    for name in part["methods"]:
        line = text(
            "".join(
                ".+#"[(share > 0) + (share > 0.5)] for share in shares(explanation.alarms(part, name, end))
            )
        )
        line.highlight_regex("[+#]+", "red")
        table.add_row(text(name), line)
    key = [f"{mark} {name}" for name, mark in marks.items() if mark != "."]
    table.caption = "  ".join(["# alarm", "+ brief alarm"] * bool(part["alarms"]) + key)
    return table


def _changes(changes: Sequence[explanation.Spell]) -> Table:
    table = _table(">from row", "regime", "method", "evidence")
    for column in table.columns[:2]:
        column.no_wrap = True
    for spell in changes[-SHOWN_CHANGES:]:
        gist = spell.change.get("evidence", "").partition(". ")[0].removesuffix(".")
        table.add_row(f"{spell.start:,}", spell.regime, text(spell.method), text(gist))
    if len(changes) > SHOWN_CHANGES:
        table.caption = (
            f"The last {SHOWN_CHANGES} of {len(changes):,} changes; --report and --json have more."
        )
    return table


def _counts(summary: Summary) -> str:
    counts = ", ".join(
        f"{summary[key]:,} {key}" for key in ("predictions", "labelled", "pending", "rejected")
    )
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in summary["rejected_reasons"].items())
    return f"{counts}{f' ({reasons})' if reasons else ''}."
