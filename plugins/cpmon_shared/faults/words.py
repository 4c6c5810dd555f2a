"""Says what a broken input was, and what it is now."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cpmon.plugin import prose
from cpmon_shared.faults.records import FAR, NULL, PILED, RESHAPED, SENTINEL, STUCK, TINY, UNKNOWN

Names = Callable[[float], str | None]


def describe(column: Any, account: Any, kind: int, category: Names) -> str:
    """Return a sentence without its subject or its full stop. `category` gives a code's name, if that is known."""
    rows = f"{account['odd'] / account['seen']:.0%} of the rows"
    before = prose.percent(float(account["reference"]))
    if kind == NULL:
        return f"is null or infinite in {rows}, where it was in {before}"
    if column["bits"] >= 0:
        return _of_categories(column, account, kind, rows, category)
    if column["width"] > 1:
        news = {
            STUCK: "is stuck at one value, where it used to vary",
            TINY: "is far smaller than it was",
            FAR: "is far outside its usual range",
            RESHAPED: "has another scale than it had",
        }
        return news.get(kind, f"has one value in {rows}")
    # The range that follows trends has followed a reshaped input too.
    ends = ("reference_low", "reference_high") if kind in (RESHAPED, TINY, PILED) else ("low", "high")
    value, was = prose.number(account["value"]), f"it ranged from {_span(*(column[end] for end in ends))}"
    if kind == STUCK:
        return f"is stuck at {value}, where {was}"
    if kind in (SENTINEL, PILED) or account["least"] == account["most"]:
        return f"is {value} in {rows}, where {was}; that may stand for a missing value"
    now = f"ranges from {_span(account['least'], account['most'])}"
    if kind == RESHAPED:
        return f"{now}, where {was}" + "; its unit or scale may have changed" * bool(column["partner"] < 0)
    rows += " that are not 0" * bool(column["common"] == 0 and column["common_share"] > 0.05)
    return f"{now} in {rows}, where {was}; its unit or scale may have changed"


def _of_categories(column: Any, account: Any, kind: int, rows: str, category: Names) -> str:
    def quoted(*codes: float) -> str:
        names = dict.fromkeys(category(float(code)) for code in codes if np.isfinite(code))
        return " and ".join([f'"{name}"' for name in names if name is not None][:2])

    if kind == RESHAPED:
        return "has another mix of categories"
    if kind != UNKNOWN:
        value = quoted(account["value"]) or "one value"
        return f"is stuck at {value}, where it used to vary" if kind == STUCK else f"has {value} in {rows}"
    new, gone = quoted(account["least"], account["most"], account["value"]), quoted(column["gone"])
    if new and account["least"] == account["most"]:
        what = f"has the new category {new} in {rows}"
    else:
        what = f"has new categories{f', such as {new},' * bool(new)} in {rows}"
    if gone:
        return f"{what}, and {gone} no longer comes; it may have been renamed"
    return f"{what}, where {prose.percent(float(account['reference']))} of its values used to be new"


def _span(low: float, high: float) -> str:
    return f"{prose.number(float(low))} to {prose.number(float(high))}"
