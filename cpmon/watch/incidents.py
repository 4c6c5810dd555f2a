"""The incidents that observers have opened, and what they mean for the verdict."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from itertools import islice
from typing import Any

from cpmon.engine.state import Stateful
from cpmon.plugin.observers import LISTED
from cpmon.plugin.prose import iso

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
    "cause": "",
    "advice": "",
    "examples": [],
    "parts": None,
    "narrowed": None,
    "explains": False,
    "until": None,
}
_HIDDEN = ("parts", "topic", "holders", "marks", "narrowed", "explains", "until")


Mark = tuple[str, int]
"""A name for some traffic, and a row of it."""


def worst(verdicts: Iterable[str]) -> str:
    return min(verdicts, key=VERDICTS.index, default="unknown")


def severity_of(kind: str) -> str:
    return "critical" if KINDS[kind] == "failing" else "warning"


class Incidents(Stateful):
    """A monitor's latest incidents, oldest first. Observers reach it as `setup.incidents`. Times are in seconds.

    `parts` are the numbers of the parts that an incident concerns, or None for all. `at` is when it was found to have
    begun or ended, if that is earlier than the latest event. It is ignored where the caller keeps a clock.
    """

    state = {"listed": "listed", "opened": "_opened", "now": "now"}

    def __init__(self) -> None:
        self.listed: list[dict[str, Any]] = []
        self._opened = 0
        self.now = math.nan
        """The time of the latest event."""
        self.clock = math.nan

    def advance(self, time: float) -> None:
        self.now = self.now if math.isnan(time) else time

    def open(self, kind: str, what: str, *, at: float = math.nan, topic: str = "", **details: Any) -> int:
        """Open an incident and return its id. For `details`, see `revise`, and for `topic`, see `join`."""
        if kind not in KINDS:
            raise ValueError(f"{kind!r} is no kind of incident; choose from {', '.join(KINDS)}")
        details, self._opened = _checked({"what": what, **details}), self._opened + 1
        incident = {"id": self._opened, "kind": kind, "severity": severity_of(kind), "raised": self._when(at)}
        self.listed.append(
            incident | {"closed": None} | _REVISABLE | details | {"topic": topic, "holders": 1, "marks": {}}
        )
        # An open incident is never dropped, since it decides the verdict.
        if len(self.listed) > LISTED and (past := next((x for x in self.listed if not x["holders"]), None)):
            self.listed.remove(past)
        return self._opened

    def find(
        self,
        kind: str,
        topic: str,
        parts: Sequence[int] | None,
        since: float = math.nan,
        mark: Mark = ("", 0),
    ) -> int | None:
        """Return an open incident that is likely to be the same fault as one on these parts, which began `since`.

        It has this kind and topic, and either shares a part or was raised after that start. Without times,
        a `mark` is taken to say so. Each alpha is shown a
        batch in turn, so one that was closed at a later `mark` counts as open.
        """
        began = iso(since)
        for each in (each for each in self.listed if (each["kind"], each["topic"]) == (kind, topic)):
            overlaps = parts is None or each["parts"] is None or not set(parts).isdisjoint(each["parts"])
            same = overlaps or (began <= each["raised"] if began and each["raised"] else bool(mark[0]))
            if (same and each["holders"]) or mark[1] < each["marks"].get(mark[0], 0):
                return int(each["id"])
        return None

    def join(self, id: int) -> None:
        """Hold an incident too. It ends when all who hold it have closed it."""
        for incident in self._with(id):
            incident["holders"] += 1

    def holders(self, id: int) -> int:
        return sum(incident["holders"] for incident in self._with(id))

    def kind(self, id: int) -> str | None:
        return next((incident["kind"] for incident in self._with(id)), None)

    def revise(self, id: int, **details: Any) -> None:
        """Change `what`, `cause`, `advice`, `since`, `since_row`, `where`, `examples` or `parts`: all JSON values.

        An observer that knows better than the incident's others where it is gives such details as `narrowed`. They
        stand until that is None again. `explains` says of a `slice` incident that the other rows are healthy, and
        `until` is the time of the last prediction that has failed.
        """
        for incident in self._with(id):
            incident.update(_checked(details))

    def close(self, id: int, at: float = math.nan, mark: Mark | None = None) -> None:
        for incident in self._with(id):
            if incident["holders"]:
                incident["holders"] -= 1
                incident["closed"] = max(
                    self._when(at) or "", incident["raised"] or "", incident["closed"] or ""
                )
            if mark:
                incident["marks"][mark[0]] = max(mark[1], incident["marks"].get(mark[0], 0))

    def forget(self, part: int) -> None:
        """Another part may get this number. An incident without a topic ends with its last part."""
        for incident in self.listed:
            if incident["holders"] and part in (incident["parts"] or ()):
                incident["parts"] = [each for each in incident["parts"] if each != part]
                if not (incident["parts"] or incident["topic"]):
                    self.close(incident["id"])

    def drop_examples(self) -> None:
        for incident in self.listed:
            incident["examples"] = []

    @staticmethod
    def standing(incident: Mapping[str, Any]) -> dict[str, Any]:
        """Return one of `listed` with the details that stand."""
        return {**incident, **(incident["narrowed"] or {})}

    def open_by_part(self) -> dict[int | None, list[dict[str, Any]]]:
        """Return the open incidents of each part, and under None those that concern all."""
        found = defaultdict[int | None, list[dict[str, Any]]](list)
        for incident in (each for each in self.listed if each["holders"]):
            shown, parts = _shown(incident), self.standing(incident)["parts"]
            for part in [None] if parts is None else parts:
                found[part].append(shown)
        return found

    def shown(self) -> list[dict[str, Any]]:
        return [_shown(each) for each in self.listed[-LISTED:]]

    def _with(self, id: int) -> list[dict[str, Any]]:
        return [*islice((each for each in reversed(self.listed) if each["id"] == id), 1)]

    def _when(self, at: float) -> str | None:
        return iso(next((time for time in (self.clock, at) if not math.isnan(time)), self.now))


def verdict_of(incidents: Iterable[Mapping[str, Any]]) -> str:
    """Return the best verdict that these open incidents allow."""
    return worst(["ok", *(KINDS[each["kind"]] for each in incidents)])


def _shown(incident: dict[str, Any]) -> dict[str, Any]:
    shown = {key: value for key, value in Incidents.standing(incident).items() if key not in _HIDDEN}
    return deepcopy(shown) | {"closed": None if incident["holders"] else incident["closed"] or NO_TIME}


def _checked(details: dict[str, Any]) -> dict[str, Any]:
    if unknown := details.keys() - _REVISABLE.keys():
        raise ValueError(f"an incident has no {min(unknown)!r}; it has {', '.join(_REVISABLE)}")
    if details.get("narrowed"):
        details = details | {"narrowed": _checked(details["narrowed"])}
    return as_json(details | {key: iso(details[key]) for key in ("since", "until") if key in details})


def as_json(values: dict[str, Any]) -> dict[str, Any]:
    """Return a copy that holds JSON values only. Infinity and NaN become text."""
    return dict(json.loads(json.dumps(values, default=lambda value: value.tolist()), parse_constant=str))
