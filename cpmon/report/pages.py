"""The report and the status page. They have no script and load nothing, and the templates escape all text."""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from cpmon.monitor import Monitor
from cpmon.plugin.prose import moment
from cpmon.replays import Replay
from cpmon.report import incidents
from cpmon.report.series import Snapshot, capture
from cpmon.watch import explanation
from cpmon.watch.explanation import Summary
from cpmon.watch.incidents import VERDICTS

POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'"
DRAWN = 6
"""A report draws this many groups, versions and alphas, the worst ones."""
LISTED = {"parts": 200, "slices": 12, "spells": 100, "alarms": 100, "incidents": 100}
LISTED |= {"examples": 20, "with_examples": 10}
"""How many rows each table has at the most. With `DRAWN`, this bounds the size of a page."""
REFRESH = 30
"""Seconds after which a live page loads again."""


def html(source: Replay | Monitor) -> str:
    """Return the report on a replay or a monitor, as one page."""
    if isinstance(source, Monitor):
        return view(capture(source, DRAWN))
    # A replay knows more of its log than the monitor does.
    return view(capture(source.monitor, DRAWN)._replace(summary=source.summary))


def write(source: Replay | Monitor, path: str | os.PathLike[str]) -> None:
    """Write the report on a replay or a monitor to a file."""
    Path(path).write_text(html(source), "utf-8")


def view(snapshot: Snapshot, live: bool = False) -> str:
    """Return the page of one monitor. A live one reloads, and links to the list and to the other parts."""
    from cpmon.report import charts  # matplotlib is slow to load, and the list of monitors has no use for it

    summary, drawn = snapshot
    sections = [(series, charts.draw(series, str(place))) for place, series in enumerate(drawn)]
    anchors = {explanation.title(series.part): f"part-{place}" for place, series in enumerate(drawn)}
    caveats = explanation.caveats([spell for series in drawn for spell in series.spells()])
    return _render(
        "monitor",
        live,
        summary=summary,
        sections=sections,
        anchors=anchors,
        caveats=caveats,
    )


def overview(summaries: Iterable[Summary]) -> str:
    """Return the list of a service's monitors, worst first."""

    def rank(summary: Summary) -> tuple[int, float]:
        return VERDICTS.index(summary["verdict"]), explanation.margin(explanation.ranked(summary)[0])

    return _render("overview", True, summaries=sorted(summaries, key=rank))


def _render(name: str, live: bool, **values: Any) -> str:
    return _templates().get_template(f"{name}.html").render(live=live, **values)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("cpmon.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else explanation.printable(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(
        explanation=explanation, incidents=incidents, policy=POLICY, listed=LISTED, refresh=REFRESH
    )
    templates.filters.update(
        percent=explanation.percent, number=explanation.number, whole="{:,}".format, moment=moment
    )
    return templates
