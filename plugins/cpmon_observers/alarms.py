"""The observer that raises coverage alarms, and gives each watched method its verdict."""

from typing import Any

import numpy as np

from cpmon.plugin import (
    BASELINE,
    EXPECTED_MISSES,
    ISSUED_AT,
    LISTED,
    OWN,
    SERVED_ALREADY,
    Array,
    Assessment,
    Bools,
    Calibration,
    Floats,
    Ints,
    Issued,
    Observer,
    Ragged,
    Setup,
    Standing,
    grown,
    hookimpl,
    scan,
)
from cpmon_observers.detectors import DETECTOR, ODDS, RING, arm, tolerated_miss_rate, weigh, with_odds

RARE = 3
"""A further detector, on the own sets' misses of a rare class with its own threshold, which no pooled one shows."""


class Alarms(Observer):
    """Raises an alarm on strong evidence that a watched method covers less than its target. It always runs."""

    name = "alarms"
    every_alpha = True
    state = {"detectors": "detectors", "rings": "rings", "rare": "rare", "listed": "listed"}

    def __init__(self, setup: Setup, options: Any) -> None:
        super().__init__(setup, options)
        # Each has a row for each part.
        self.detectors = np.zeros((0, RARE + 1), DETECTOR)
        self.rings = Ragged(np.int32, RARE + 1, 2)
        self.rare = np.zeros(0, np.int64)
        """The rare class, or -1."""
        self.listed: dict[str, list[dict[str, Any]]] = {}

    @hookimpl
    def restart(self, part: int, calibration: Calibration) -> None:
        """Start all detectors afresh when rows are given, and those of its own sets again once it is calibrated."""
        self.detectors, self.rare = grown(self.detectors, part + 1), grown(self.rare, part + 1)
        alpha, rows = self.setup.alpha, calibration.rows
        sizes: dict[int, int | None] = dict.fromkeys((OWN, BASELINE), calibration.effective_size)
        # The rare class's window is taken to be as noisy as a short one.
        if rows is None:
            sizes, self.rare[part] = sizes | {SERVED_ALREADY: None, RARE: round(3 / alpha)}, -1
        elif calibration.per == "class" and len(self.setup.classes) == 2:
            sizes[RARE], self.rare[part] = round(3 / alpha), np.mean(rows.label == 1) < 0.5
        for method, size in sizes.items():
            if self.detectors[part, method]["alarm"]:
                self._flip(part, method, calibration.position)
            arm(
                self.detectors[part, method : method + 1],
                alpha,
                tolerated_miss_rate(alpha, size),
                calibration.since,
            )

    @hookimpl
    def forget(self, part: int) -> None:
        self.detectors[part] = 0
        self.listed.pop(str(part), None)

    @hookimpl
    def observe(self, issued: Issued) -> None:
        block, (parts, counts) = issued.block, issued.events_by_part()
        self.rings.reserve(parts, self.detectors["units"][parts].max(axis=1) + counts + 1, RING)
        flips = np.empty((2 * (RARE + 1) * len(block), 2), np.int64)
        events = issued.part, block.row, block.label, block.columns, issued.missed, issued.evidence
        count = _weigh_all(self.detectors, (self.rings.values, self.rings.spans), self.rare, *events, flips)
        for i, method in flips[:count].tolist():
            self._flip(int(issued.part[i]), method, int(issued.position[i]))

    @hookimpl
    def assess(self, part: int) -> Assessment:
        detectors = self.detectors[part]
        # If even the sets that are made for the rare class lose it, so do all others.
        standings = [self._standing(each, detectors[RARE]["alarm"]) for each in detectors[:RARE]]
        judged = detectors["recent"].max() * self.setup.alpha >= EXPECTED_MISSES
        listed = self.listed.get(str(part), [])
        return Assessment(
            standings, bool(judged), [each | {"method": None} if "class" in each else each for each in listed]
        )

    def _standing(self, detector: Any, rare_alarm: int) -> Standing:
        """Without an alarm it is `ok` once there are enough labels, unless these few already look bad."""
        alpha, tolerated, open_labels = self.setup.alpha, float(detector["tolerated"]), int(detector["open"])
        labels = int(detector["recent"]) + open_labels
        misses = int(detector["recent_misses"] + detector["open_misses"])
        enough = labels * alpha >= EXPECTED_MISSES or detector["dropped"]
        # The latest batch is not yet evidence, and one bad day is lost among ten.
        latest = (
            open_labels * alpha < EXPECTED_MISSES
            or detector["open_misses"] <= with_odds(tolerated, ODDS[3]) * open_labels
        )
        verdict = (
            "ok" if enough and latest and misses <= with_odds(tolerated, ODDS[1]) * labels else "unknown"
        )
        return Standing("failing" if detector["alarm"] or rare_alarm else verdict, labels, misses, tolerated)

    def _flip(self, part: int, method: int, row: int) -> None:
        """Close a detector's open alarm, or else open one."""
        listed = self.listed.setdefault(str(part), [])
        for alarm in listed:
            if alarm["method"] == method and alarm["cleared"] is None:
                alarm["cleared"] = row
                return
        rare = {"class": self.setup.classes[self.rare[part]]} if method == RARE else {}
        listed.append({"row": row, "method": method, "cleared": None} | rare)
        if len(listed) > LISTED:
            listed.remove(next(alarm for alarm in listed if alarm["cleared"] is not None))


@scan
def _weigh_all(
    detectors: Array,
    rings: tuple[Array, Ints],
    rare: Ints,
    part: Ints,
    row: Ints,
    label: Floats,
    columns: Floats,
    missed: Bools,
    evidence: Bools,
    flips: Ints,
) -> int:
    """Write the event and the detector of each alarm that rises or clears, and return how many there are."""
    count = 0
    for i in range(len(row)):
        if np.isnan(label[i]):
            continue
        number = part[i]
        ring = rings[0][rings[1][number, 0] :]
        for k in range(RARE + (label[i] == rare[number] >= 0)):
            method = OWN if k == RARE else k
            if evidence[i, method] and row[i] >= detectors[number, method]["since"]:
                for _ in range(
                    weigh(detectors[number, k], ring[:, k], missed[i, method], columns[i, ISSUED_AT])
                ):
                    flips[count, 0], flips[count, 1] = i, k
                    count += 1
    return count
