"""The observer that gives each segment, class and group its recent figures."""

from typing import Any

from cpmon.plugin import Issued, Observer, Setup, hookimpl, prose
from cpmon_observers.tallies import CLASSES, GROUPS, SEGMENTS, Rise, Tallies


class Recent(Observer):
    """Counts the latest labels of each segment, class and group, by which the summary ranks them. It always runs."""

    name = "recent"
    summary_keys = ("recent",)
    state = {"tallies": "tallies"}

    def __init__(self, setup: Setup, options: Any) -> None:
        super().__init__(setup, options)
        self.tallies = Tallies(setup)

    @hookimpl
    def observe(self, issued: Issued) -> None:
        self.tallies.observe(issued)

    @hookimpl
    def forget(self, part: int) -> None:
        self.tallies.forget(part)

    def report(self) -> dict[str, Any]:
        """The summary spreads `recent` over its lists. `counts` runs over codes, methods, and labels and misses."""
        found = {
            name: {
                "counts": self.tallies.recent(kind).ravel().tolist(),
                "rises": [[each.code, _described(each)] for each in self.tallies.rising(kind)],
            }
            for name, kind in (("segments", SEGMENTS), ("classes", CLASSES), ("groups", GROUPS))
        }
        return {"recent": found | {"group_names": self.tallies.groups}}


def _described(rise: Rise) -> dict[str, Any]:
    return {
        "since": prose.iso(rise.since_time),
        "since_row": rise.since_position,
        "labelled": rise.labels,
        "coverage": 1 - rise.misses / rise.labels,
        "coverage_before": 1 - rise.past_misses / rise.past_labels,
    }
