"""The incidents that observers have opened, and what they mean for the verdict."""

import json
import math
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from cpmon.engine.state import Stateful
from cpmon.plugin.observers import LISTED

VERDICTS = ("failing", "at_risk", "unknown", "ok")
"""From the worst to the best."""
KINDS = {
    **dict.fromkeys(("coverage", "slice", "answers"), "failing"),
    **dict.fromkeys(("degraded", "data", "estimate"), "at_risk"),
    "blind": "unknown",
}
"""The verdict while an incident of each kind is open."""
NO_TIME = "unknown"
"""What `closed` says once an incident has ended, if the rows have no times."""
_REVISABLE: dict[str, Any] = {
    "since": None,
    "since_row": None,
    "where": [],
    "what": "",
    "advice": "",
    "examples": [],
}


def worst(verdicts: Iterable[str]) -> str:
    return min(verdicts, key=VERDICTS.index, default="unknown")


def severity_of(kind: str) -> str:
    return "critical" if KINDS[kind] == "failing" else "warning"


class Incidents(Stateful):
    """A monitor's latest incidents, oldest first. Observers reach it as `setup.incidents`. Times are in seconds."""

    state = {"listed": "listed", "opened": "_opened", "now": "now"}

    def __init__(self) -> None:
        self.listed: list[dict[str, Any]] = []
        self._opened = 0
        self.now = math.nan
        """The latest time that the monitor has seen."""

    def open(self, kind: str, what: str, *, part: int | None = None, **details: Any) -> int:
        """Open an incident on one part, or on all, and return its id. For `details`, see `revise`."""
        if kind not in KINDS:
            raise ValueError(f"{kind!r} is no kind of incident; choose from {', '.join(KINDS)}")
        self._opened += 1
        incident = {
            "id": self._opened,
            "kind": kind,
            "severity": severity_of(kind),
            "raised": _iso(self.now),
            "closed": None,
        }
        self.listed.append(incident | _REVISABLE | _checked({"what": what, **details}) | {"part": part})
        # An open incident is never dropped, since it decides the verdict.
        if len(self.listed) > LISTED and (
            past := next((x for x in self.listed if x["closed"] is not None), None)
        ):
            self.listed.remove(past)
        return self._opened

    def revise(self, id: int, **details: Any) -> None:
        """Change `what`, `advice`, `since`, `since_row`, `where` or `examples`. All must be JSON values."""
        for incident in self.listed:
            incident.update(_checked(details) if incident["id"] == id else {})

    def close(self, id: int) -> None:
        for incident in self.listed:
            if incident["id"] == id and incident["closed"] is None:
                incident["closed"] = _iso(self.now) or NO_TIME

    def forget(self, part: int) -> None:
        for incident in [each for each in self.listed if each["part"] == part]:
            self.close(incident["id"])

    def verdicts(self, part: int | None) -> list[str]:
        """Return what the open incidents that concern this part make of its verdict."""
        return [KINDS[each["kind"]] for each in self.open_on(part)]

    def open_on(self, part: int | None) -> list[dict[str, Any]]:
        return [
            _shown(each) for each in self.listed if each["closed"] is None and each["part"] in (None, part)
        ]

    def shown(self) -> list[dict[str, Any]]:
        return [_shown(each) for each in self.listed[-LISTED:]]


def _shown(incident: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in incident.items() if key != "part"}


def _checked(details: dict[str, Any]) -> dict[str, Any]:
    if unknown := details.keys() - _REVISABLE.keys():
        raise ValueError(f"an incident has no {min(unknown)!r}; it has {', '.join(_REVISABLE)}")
    return as_json(details | ({"since": _iso(details["since"])} if "since" in details else {}))


def _iso(seconds: float | None) -> str | None:
    """Return a time in ISO 8601, or None if there is none, or it is a count and no date."""
    return (
        datetime.fromtimestamp(seconds, UTC).isoformat()
        if seconds is not None and 0 <= seconds < 1e11
        else None
    )


def as_json(values: dict[str, Any]) -> dict[str, Any]:
    """Return a copy that holds JSON values only. Infinity and NaN become text."""
    return dict(json.loads(json.dumps(values, default=lambda value: value.tolist()), parse_constant=str))
