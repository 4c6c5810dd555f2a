"""Where incidents are, in words, and which of them matters most."""

import math
import re
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

from cpmon.plugin.prose import conditions

Summary = Mapping[str, Any]


class Places:
    """Knows, from a summary's lists, the worst of the values that each open incident names."""

    def __init__(self, summary: Summary) -> None:
        self._ranks: dict[tuple[int, str], int] = {}
        self._rises: dict[int, int] = {}
        for rank, name, figures in _named(summary):
            for id in figures["named_by"]:
                self._ranks.setdefault((id, name), rank)
                if figures["rise"]:
                    self._rises[id] = min(rank, self._rises.get(id, rank))

    def urgency(self, incident: Summary) -> float:
        """All traffic comes first, and then the surest rise, so that no long-standing incident hides a new one."""
        return self._rises.get(incident["id"], math.inf) if incident["where"] else -1

    def words(self, incident: Summary) -> str:
        ordered = [{**each, "values": self._values(incident, each)} for each in incident["where"]]
        return conditions(ordered) or "all traffic"

    def are_told(self, incident: Summary) -> bool:
        """Whether an incident's `what` names the worst value of each condition, or else its column."""
        wanted = ([*self._values(incident, each), str(each["column"])][0] for each in incident["where"])
        return all(re.search(rf"(?<!\w){re.escape(each)}(?!\w)", incident["what"]) for each in wanted)

    def _values(self, incident: Summary, condition: Summary) -> list[str]:
        values = map(str, condition.get("values") or ())
        return sorted(values, key=lambda value: self._ranks.get((incident["id"], value), math.inf))


def _named(summary: Summary) -> Iterator[tuple[int, str, Summary]]:
    for kind in "segments", "classes":
        rows = ((name, each[summary["served"]]) for name, each in summary[kind].items())
        for rank, (name, figures) in enumerate(takewhile(lambda row: row[1].get("named_by"), rows), 1):
            yield rank, name, figures
    for part in sorted((x for x in summary.get("parts", ()) if x.get("named_by")), key=lambda x: x["rank"]):
        yield from ((part["rank"], part[key], part) for key in ("group", "model_version") if part[key])
