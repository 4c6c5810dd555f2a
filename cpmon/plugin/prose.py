"""Figures and times in words, so that observers and the summary say them alike."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

_MEANINGS = {
    "covariate_shift": "The model is asked about other cases than it was calibrated on",
    "adversarial": "Some requests look forged or corrupted",
    "drift": "The outcomes no longer follow the model as they did",
}
REMEDIES = {
    "covariate_shift": "Check the moved inputs for a fault upstream. If there is none, calibrate on recent labels.",
    "adversarial": "Trace the largest errors to their source, and keep such rows out of calibration.",
    "drift": "Find what changed, and if the inputs and labels are sound, retrain or calibrate on recent labels.",
}
"""What to do in each regime but the stationary one."""
_FEW, _NAMED = 3, 5


def percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.1%}"


def number(value: float | None) -> str:
    """Return about four digits.

    >>> number(0.012345), number(123456.7), number(1e30), number(None)
    ('0.01235', '123,457', '1e+30', '–')
    """
    return "–" if value is None else format(value, ",.0f" if 1e3 <= abs(value) < 1e12 else ".4g")


def target(alpha: float) -> str:
    return f"{100 * (1 - alpha):g}%"


def coverage(share: float, low: float, high: float) -> str:
    return f"{percent(share)} ({percent(low)} to {percent(high)})"


def iso(seconds: float | None) -> str | None:
    """Return a time in ISO 8601, or None if there is none, or it is a count and no date."""
    known = seconds is not None and 0 <= seconds < 1e11
    return datetime.fromtimestamp(seconds or 0, UTC).isoformat() if known else None


def seconds(time: str | None) -> float:
    """Return the time that `iso` has spelt, or NaN for none."""
    return datetime.fromisoformat(time).timestamp() if time else float("nan")


def moment(time: float | str | None, row: int | None = None) -> str:
    """Return a time to the minute, or else the row, or else nothing.

    >>> moment(1.79e9), moment("2026-09-21T00:00:00+00:00"), moment(None, 1200)
    ('21 Sep 2026 14:13 UTC', '21 Sep 2026 00:00 UTC', 'row 1,200')
    """
    if text := time if isinstance(time, str) else iso(time):
        at = datetime.fromisoformat(text)
        return f"{at.day} {at:%b %Y %H:%M} UTC"
    return "" if row is None else f"row {row:,}"


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:_FEW]) + f" and {len(names) - _FEW:,} more" * (len(names) > _FEW)


def conditions(where: Sequence[Mapping[str, Any]]) -> str:
    """Return an incident's `where` in words.

    >>> conditions([{"column": "age", "above": 0, "up_to": 17.5}, {"column": "shop", "values": ["a", "b"]}])
    'age is above 0 and up to 17.5, and shop is a or b'
    """
    return ", and ".join(map(_condition, where))


def _condition(condition: Mapping[str, Any]) -> str:
    bounds = {"above": condition.get("above"), "up to": condition.get("up_to")}
    words = [f"{key} {float(bound):,.12g}" for key, bound in bounds.items() if bound is not None]
    if values := condition.get("values"):
        *first, last = [
            *map(str, values[:_NAMED]),
            *[f"{len(values) - _NAMED:,} more"] * (len(values) > _NAMED),
        ]
        words.append(f"{', '.join(first)} or {last}" if first else last)
    return f"{condition['column']} is {' and '.join(words)}" if words else str(condition["column"])


def capital(words: str) -> str:
    return words[:1].upper() + words[1:]


def sets_of(method: str) -> str:
    whose = {"logged": "the sets that the model serves", "baseline": "sets frozen at calibration (baseline)"}
    return whose.get(method, f"the sets of {method}")


def shift(change: Mapping[str, Any]) -> str:
    """Describe a change to a regime other than the stationary one."""
    named = f"{change['regime'].replace('_', ' ')}, found at row {change['row']:,}"
    return f"{_MEANINGS[change['regime']]} ({named}). {change.get('evidence', '')}".strip()
