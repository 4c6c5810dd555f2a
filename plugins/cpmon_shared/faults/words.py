"""Says what a broken input was, and what it is now."""

from typing import Any

from cpmon.plugin import prose
from cpmon_shared.faults.records import FAR, NULL, PILED, SENTINEL, STUCK, TINY, UNKNOWN


def describe(column: Any, account: Any, kind: int) -> str:
    """Return a sentence without its subject or its full stop."""
    rows = f"{account['odd'] / account['seen']:.0%} of the rows"
    before = f"it was in {prose.percent(float(account['reference']))}"
    if kind == NULL:
        return f"is null or infinite in {rows}, where {before}"
    if kind == UNKNOWN:
        return (
            f"has new categories in {rows}, where {before.replace('was', 'had')}; they may have been renamed"
        )
    if column["bits"] >= 0 or column["width"] > 1:
        news = {STUCK: "is stuck at one value, where it used to vary", TINY: "is far smaller than it was"}
        return news.get(kind, "is far larger than it was" if kind == FAR else f"has one value in {rows}")
    value, was = prose.number(account["value"]), f"it ranged from {_span(column['low'], column['high'])}"
    if kind == STUCK:
        return f"is stuck at {value}, where {was}"
    if kind in (SENTINEL, PILED) or account["least"] == account["most"]:
        return f"is {value} in {rows}, where {was}; that may stand for a missing value"
    now = _span(account["least"], account["most"])
    return f"ranges from {now} in {rows}, where {was}; its unit or scale may have changed"


def _span(low: float, high: float) -> str:
    return f"{prose.number(float(low))} to {prose.number(float(high))}"
