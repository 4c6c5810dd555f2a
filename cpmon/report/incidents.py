"""A summary's incidents, as the terminal and the pages list them."""

from typing import NamedTuple

from cpmon.plugin import prose
from cpmon.plugin.prose import moment
from cpmon.report.examples import Examples, tabled
from cpmon.watch.explanation import Summary, open_incidents
from cpmon.watch.incidents import KINDS, NO_TIME
from cpmon.watch.places import Places


class Entry(NamedTuple):
    id: int
    kind: str
    is_open: bool
    tone: str
    """The verdict that it gives while it is open, and then `retired`."""
    when: str
    where: str
    what: str
    advice: str
    """Empty once it has closed."""
    incident: Summary

    def examples(self, most: int | None = None) -> Examples:
        return tabled(self.incident["examples"][:most])


def entries(summary: Summary) -> list[Entry]:
    """Return the open incidents, the most urgent first, and then the closed ones, the latest first."""
    places, closed = Places(summary), (each for each in reversed(summary["incidents"]) if each["closed"])
    return [_entry(each, places) for each in (*open_incidents(summary, places), *closed)]


def verified(summary: Summary) -> dict[str, str]:
    """Return where the verdict's evidence ends, and the estimate that goes beyond it, under their headings."""
    until, estimate = summary.get("verified_until"), summary.get("estimate")
    found = {"Verified until": f"{moment(until)}, in prediction time."} if until else {}
    if estimate and summary["pending"]:
        figures = prose.coverage(estimate["coverage"], estimate["low"], estimate["high"])
        found["Estimate"] = (
            f"{figures} on the latest predictions. It cannot see a change in the outcomes alone."
        )
    return found


def _entry(incident: Summary, places: Places) -> Entry:
    is_open = not incident["closed"]
    return Entry(
        incident["id"],
        incident["kind"],
        is_open,
        KINDS[incident["kind"]] if is_open else "retired",
        _when(incident),
        places.words(incident),
        incident["what"],
        incident["advice"] if is_open else "",
        incident,
    )


def _when(incident: Summary) -> str:
    words = []
    if incident["since"]:
        words.append(f"since {moment(incident['since'])}")
    elif incident["since_row"] is not None:
        words.append(f"since row {incident['since_row']:,}")
    elif incident["raised"]:
        words.append(f"raised {moment(incident['raised'])}")
    if closed := incident["closed"]:
        words.append("closed" if closed == NO_TIME else f"closed {moment(closed)}")
    return ", ".join(words) or "open"
