"""A summary's incidents, as the terminal and the pages list them."""

from typing import NamedTuple

from cpmon.plugin import prose
from cpmon.plugin.prose import moment
from cpmon.watch.explanation import Summary, number
from cpmon.watch.incidents import KINDS, NO_TIME

_NAMED = 5
"""A condition names this many of its values."""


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


def entries(summary: Summary) -> list[Entry]:
    """Return the open incidents, the critical ones first, and then the closed ones, the latest first."""
    listed = summary["incidents"]
    current = sorted((each for each in listed if not each["closed"]), key=lambda each: each["severity"])
    return [_entry(each) for each in (*current, *(each for each in reversed(listed) if each["closed"]))]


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


def _entry(incident: Summary) -> Entry:
    is_open = not incident["closed"]
    return Entry(
        incident["id"],
        incident["kind"],
        is_open,
        KINDS[incident["kind"]] if is_open else "retired",
        _when(incident),
        ", and ".join(map(_condition, incident["where"])) or "all traffic",
        incident["what"],
        incident["advice"] if is_open else "",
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


def _condition(condition: Summary) -> str:
    """Return a condition of `where` in words.

    >>> _condition({"column": "age", "above": 0, "up_to": 17.5}), _condition({"column": "shop", "values": "ab"})
    ('age above 0 up to 17.5', 'shop is a or b')
    """
    words = [str(condition["column"])]
    if values := condition.get("values"):
        others = [f"{len(values) - _NAMED:,} more"] * (len(values) > _NAMED)
        *first, last = [*map(str, values[:_NAMED]), *others]
        words.append(f"is {', '.join(first)} or {last}" if first else f"is {last}")
    for key in "above", "up_to":
        if (bound := condition.get(key)) is not None:
            words.append(f"{key.replace('_', ' ')} {number(float(bound))}")
    return " ".join(words)
